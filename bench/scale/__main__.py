"""Runs each trial at a tenth of its size and at full size, and prints a Markdown table for it."""

import argparse
import signal
import sys

from liftmq.version import is_compiled

from .. import machine
from ..model import BenchError
from . import backlog, connections, mixed, pauses, queues, timers

# A trial takes its size, and yields the label and the text of each figure.
TRIALS = {
    "backlog": (backlog.figures, 100_000_000, "messages"),
    "queues": (queues.figures, 10_000, "queues"),
    "connections": (connections.figures, 5_000, "connections"),
    "timers": (timers.figures, 10_000_000, "timers"),
    "pauses": (pauses.figures, 100, "% of the bounds"),
    "mixed": (mixed.figures, 1200, "s"),
}


def main():
    parser = argparse.ArgumentParser("python -m bench.scale", description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)}; by default all but mixed")
    parser.add_argument("--only", choices=["tenth", "full"], help="one size")
    parser.add_argument("--minutes", type=float, default=20, help="the full length of mixed")
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - set(TRIALS):
        parser.error(f"there is no trial named {', '.join(sorted(unknown))}")
    if not is_compiled():
        sys.exit("this Python's liftmq is not compiled")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stores are removed.
    print(machine.describe())
    for name in arguments.trials or [name for name in TRIALS if name != "mixed"]:
        figures, full, unit = TRIALS[name]
        if name == "mixed":
            full = round(60 * arguments.minutes)
        sizes = {"tenth": [full // 10], "full": [full], None: [full // 10, full]}[arguments.only]
        rows = {}
        for size in sizes:
            for label, text in figures(size):
                print(f"{name} {size:,}: {label}: {text}", file=sys.stderr)
                rows.setdefault(label, {})[size] = text
        print(f"\n| {name} | " + " | ".join(f"{size:,} {unit}" for size in sizes) + " |")
        print("|---|" + "---:|" * len(sizes))
        for label, cells in rows.items():
            print(f"| {label} | " + " | ".join(cells.get(size, "") for size in sizes) + " |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
