"""Many queues written in turn, against four, with 1,024 open files allowed."""

from pathlib import Path

from harness.servers.processes import Liftmq, ServerProcess

from ..loads import Sends
from . import tools

_OPEN_FILES = 1024
_ROUND_S = 5  # Several checkpoints long, so that a round pays for its own.


class _UnderLimit(ServerProcess):
    def start(self, timeout_s=120):
        # The hard limit too, which the broker cannot raise.
        self.command = ["sh", "-c", f'ulimit -n {_OPEN_FILES} && exec "$@"', "sh", *self.command]
        return super().start(timeout_s)


class _Limited(Liftmq, _UnderLimit):
    pass


def figures(size):
    with tools.running(kind=_Limited) as few, tools.running(kind=_Limited) as many:
        with tools.PeakMemory(many) as peak:
            contenders = {
                "4 queues": (few, Sends(10, connections=4, in_flight=128)),
                "all queues": (many, Sends(10, connections=4, in_flight=128, queues=size)),
            }
            yield from tools.compare_sends(contenders, _ROUND_S)
        yield "Peak anonymous memory", str(peak)
        yield f"Descriptors, of {_OPEN_FILES:,}", str(tools.descriptors(many))
        allowed = int(Path("/proc/sys/vm/max_map_count").read_text())
        yield f"Mappings, of {allowed:,}", str(tools.mappings(many))
        yield "Ready after a kill", f"{tools.restart_after_kill(many):.1f} s"
