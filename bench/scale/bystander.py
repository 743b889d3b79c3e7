"""A client in a process of its own that keeps asking a cheap question, and notes its longest wait."""

import multiprocessing
import time
from contextlib import contextmanager
from pathlib import Path

from harness.wire.link import Link
from liftmq.protocol.codes import Request

_PAUSE_S = 0.001


@contextmanager
def watching(process):
    """Gives a function for the worst since its last call: the loop's CPU time in a wait, and a wait."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_keep_asking, args=(process.broker_address, process.pid, theirs))
    child.start()
    theirs.close()

    def worst():
        ours.send(None)
        return ours.recv()

    try:
        worst()
        yield worst
    finally:
        child.kill()
        child.join()


def _keep_asking(address, pid, pipe):
    loop_thread = Path(f"/proc/{pid}/task/{pid}/schedstat")

    def cpu_seconds():
        return int(loop_thread.read_text().split()[0]) / 1e9

    with Link(address, timeout_s=120) as link:
        worst_cpu = worst_wait = 0
        while True:
            cpu, start = cpu_seconds(), time.perf_counter()
            link.call(Request.GET_MAX_OFFSET, topic="TBW102", queueId=0)
            worst_wait = max(worst_wait, time.perf_counter() - start)
            worst_cpu = max(worst_cpu, cpu_seconds() - cpu)
            if pipe.poll(_PAUSE_S):
                pipe.recv()
                pipe.send((worst_cpu, worst_wait))
                worst_cpu = worst_wait = 0
