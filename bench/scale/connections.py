"""Many connections, each with a pull held on a queue of its own."""

import resource
import time
from contextlib import ExitStack

from harness.inprocess.rig import bodies, pull_request, send_request
from harness.wire.link import Link, succeeded

from .. import machine
from ..model import BenchError
from . import tools

_HOLD_MS = 60_000
_IDLE_S = 3


def figures(size):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < size + 1024:
        raise BenchError(f"{size:,} connections need a hard limit on open files of {size + 1024:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with tools.running() as process, Link(process.broker_address) as sender, ExitStack() as stack:
        sender.create_topic("held", size)
        start = time.monotonic()
        links = [stack.enter_context(Link(process.broker_address)) for _ in range(size)]
        pulls = [
            link.post(pull_request("held", 0, queue, hold_ms=_HOLD_MS)) for queue, link in enumerate(links)
        ]
        for link in links:  # Requests are handled in order, so after this the pull is held.
            link.bounds("held")
        yield "Connected and held in", f"{time.monotonic() - start:.1f} s"
        before = machine.cpu_seconds([process.pid])
        time.sleep(_IDLE_S)
        share = (machine.cpu_seconds([process.pid]) - before) / _IDLE_S
        yield "CPU while all wait", f"{share:.1%} of a core"
        waits = []
        for queue, link in enumerate(links):
            start = time.perf_counter()
            opaque = sender.post(send_request("held", b"one", queue))
            _require(link.wait_for(pulls[queue]), b"one")
            waits.append(time.perf_counter() - start)
            succeeded(sender.wait_for(opaque))
            pulls[queue] = link.post(pull_request("held", 1, queue, hold_ms=_HOLD_MS))
        yield "From a send to its held pull's answer: median, p99", tools.milliseconds(waits)
        start = time.monotonic()
        sender.ask_all([send_request("held", b"all", queue) for queue in range(size)])
        for link, pull in zip(links, pulls, strict=True):
            _require(link.wait_for(pull), b"all")
        yield "A message to each at once, all delivered in", f"{(time.monotonic() - start) * 1000:.0f} ms"
        yield "Anonymous memory", tools.megabytes(machine.anonymous_bytes([process.pid]))


def _require(reply, body):
    if bodies(reply) != [body]:
        raise BenchError(f"a held pull got {reply}")
