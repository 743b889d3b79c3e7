"""What the trials share."""

import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from harness.servers.processes import Liftmq
from harness.wire.link import Link

from .. import admin, machine
from ..model import BenchError, Server

ROUNDS = 5


@contextmanager
def running(settings=None, kind=Liftmq):
    """A broker on a temporary store."""
    with tempfile.TemporaryDirectory(prefix="liftmq-bench-") as folder:
        process = kind(folder, settings).start()
        try:
            yield process
        finally:
            process.kill()


def target(process):
    return Server("liftmq", int(process.broker_address.rpartition(":")[2]), process.address, (process.pid,))


def settle(*processes):
    os.sync()
    machine.wait_for_quiet(*([each.pid] for each in processes))


def restart_after_kill(process):
    """Seconds until it is ready."""
    process.kill()
    start = time.monotonic()
    process.start()
    return time.monotonic() - start


class PeakMemory:
    """Samples a broker's anonymous memory, across restarts."""

    def __init__(self, process):
        self._process = process
        self._peak = 0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._ended.set()
        self._thread.join()

    def __str__(self):
        return megabytes(self._peak)

    def _watch(self):
        while not self._ended.wait(0.05):
            try:
                self._peak = max(self._peak, machine.anonymous_bytes([self._process.pid]))
            except (FileNotFoundError, ProcessLookupError):
                continue


def compare_sends(contenders, seconds):
    """Interleaved rounds of two `label: (process, load)`. The ratio is the second's rate over the first's."""
    rates, cpu = {label: [] for label in contenders}, {label: [] for label in contenders}
    acknowledged, refused = Counter(), Counter()
    for process, load in contenders.values():
        admin.create_topic(target(process), "rate", load.queues)
    for number in range(ROUNDS + 1):
        for label in contenders if number % 2 else reversed(contenders):
            process, load = contenders[label]
            settle(*(each for each, _ in contenders.values()))
            before = machine.cpu_seconds([process.pid])
            outcome = load.run(target(process), "rate", seconds)
            machine.wait_for_quiet([process.pid])
            acknowledged[label] += outcome.messages
            refused[label] += sum(outcome.failures.values())
            if number > 0:
                rates[label].append(outcome.rate)
                cpu[label].append((machine.cpu_seconds([process.pid]) - before) / outcome.messages * 1e6)
    for label, (process, load) in contenders.items():
        with Link(process.broker_address) as link:
            stored = sum(link.bounds("rate", queue)[1] for queue in range(load.queues))
        if stored != acknowledged[label]:
            raise BenchError(f"{acknowledged[label]} sends were acknowledged, and {stored} are stored")
        text = (
            f"{spread([rate / 1000 for rate in rates[label]], 'k/s')}, {statistics.median(cpu[label]):.2f} µs"
        )
        yield (
            f"Sends and CPU time, {label}",
            text + (f", {refused[label]:,} refused" if refused[label] else ""),
        )
    yield "Ratio of the rates", spread([b / a for a, b in zip(*rates.values(), strict=True)], "x", 2)


def spread(values, unit, digits=0):
    """The median, then the lowest and the highest."""
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle} {unit} ({low}-{high})"


def p99(values):
    return sorted(values)[len(values) * 99 // 100]


def milliseconds(seconds):
    return f"{statistics.median(seconds) * 1000:.2f}, {p99(seconds) * 1000:.2f} ms"


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def mappings(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("\n")


def files_of(process):
    return [Path(folder, name) for folder, _, names in os.walk(process.data) for name in names]


def disk_bytes(process):
    total = 0
    for path in files_of(process):
        try:
            total += 512 * path.stat().st_blocks
        except FileNotFoundError:
            continue
    return total
