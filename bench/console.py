"""`make bench-console`: a broker's throughput with and without an open console, in alternate rounds.

The page's requests are made from here. A browser would take its time from the cores that are being measured.
"""

import argparse
import http.client
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from statistics import median

from harness.servers.processes import LOOPBACK, free_port
from liftmq import Admin
from liftmq.version import build_kind

from . import admin, machine
from .loads import Sends
from .model import BenchError, Server
from .servers import liftmq_server

TOPIC = "bench"
LOADS = {
    "10 B sends, 4 x 128 in flight": Sends(body_size=10, connections=4, in_flight=128),
    "64 senders, one 128 B send in flight each": Sends(body_size=128, connections=64, in_flight=1),
}
# Four tabs at once: the overview, both lists, and following the topic that is under load.
TABS = (
    ("overview",),
    ("topics",),
    ("groups",),
    (f"topics/{TOPIC}", f"topics/{TOPIC}/messages"),
)


def look(port: int, paths: tuple[str, ...]) -> float:
    """Returns the seconds that it took."""
    started = time.monotonic()
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=30)) as link:
        for path in paths:
            link.request("GET", f"/api/{path}")
            response = link.getresponse()
            body = response.read()
            if response.status != 200:
                raise BenchError(f"the console answered {path} with {response.status}: {body!r}")
    return time.monotonic() - started


@contextmanager
def open_console(port: int, waits: list[float]) -> Iterator[None]:
    """Each tab asks every 2 s. The page itself would slow down when answers are slow."""
    closed = threading.Event()
    failures: list[Exception] = []

    def keep_looking(paths: tuple[str, ...], delay: float) -> None:
        try:
            while not closed.wait(delay):
                waits.append(wait := look(port, paths))
                delay = max(2 - wait, 0)
        except (BenchError, OSError) as error:
            failures.append(error)

    tabs = [threading.Thread(target=keep_looking, args=(each, n / 4)) for n, each in enumerate(TABS)]
    for tab in tabs:
        tab.start()
    try:
        yield
    finally:
        closed.set()
        for tab in tabs:
            tab.join()
    if failures:
        raise BenchError(f"a tab failed: {failures[0]}")


def measure(title: str, load: Sends, options: argparse.Namespace) -> str:
    port = free_port()
    with liftmq_server({"consolePort": port}) as server:
        furnish(server, load, options.topics)
        look(port, TABS[0])  # The first visit imports the server.
        load.run(server, TOPIC, min(options.seconds, 1))
        rates: dict[bool, list[float]] = {False: [], True: []}
        waits: list[float] = []
        for number in range(options.rounds):
            for is_open in (False, True) if number % 2 else (True, False):
                os.sync()
                machine.wait_for_quiet(server.pids)
                with open_console(port, waits) if is_open else nullcontext():
                    rates[is_open].append(load.run(server, TOPIC, options.seconds).rate)
    ratios = [ours / plain for ours, plain in zip(rates[True], rates[False], strict=True)]
    figures = [f"{median(rates[is_open]) / 1000:,.0f} k" for is_open in (False, True)]
    spread = f"{median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return f"| {title} | {' | '.join(figures)} | {spread} | {median(waits) * 1000:.0f} ms |"


def furnish(server: Server, load: Sends, topics: int) -> None:
    """Idle topics, and a group that falls behind in the busy one."""
    for number in range(topics):
        admin.create_topic(server, f"idle-{number:05}", 4)
    with Admin(server.namesrv_address, timeout=30) as tools:
        tools.create_topic(TOPIC, load.queues)
        tools.create_group("behind")
        tools.reset_offsets("behind", TOPIC, "earliest")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.console", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="pairs of rounds (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=2, help="length of a round (default: %(default)s)")
    parser.add_argument("--topics", type=int, default=10_000, help="idle topics (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the server.
    print(f"{machine.describe()}. `liftmq serve`, {build_kind()}, with {options.topics:,} idle topics.")
    print(f"Medians of {options.rounds} pairs of rounds of {options.seconds:g} s, and the range.\n")
    print("| Workload | Closed, messages/s | Four tabs open | Ratio | A page's wait |")
    print("|---|---:|---:|---:|---:|")
    try:
        for title, load in LOADS.items():
            print(measure(title, load, options), flush=True)
    except (BenchError, OSError) as error:
        raise SystemExit(f"bench: {error}") from None


if __name__ == "__main__":
    main()
