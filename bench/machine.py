"""What Linux says about this machine and its processes."""

import os
import platform
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

_TICKS = os.sysconf("SC_CLK_TCK")
_PARENT, _USER_TIME, _SYSTEM_TIME, _START_TIME = 4, 14, 15, 22  # field numbers in proc_pid_stat(5)

_QUIET_WINDOW_S = 0.1
_QUIET_SHARE_OF_A_CORE = 0.15
_QUIET_PATIENCE_S = 20


def cpu_seconds(pids: Iterable[int]) -> float:
    # The id that clock_getcpuclockid(3) gives. That clock is far finer than the ticks in /proc.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def with_descendants(pid: int) -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            parents[int(stat.parent.name)] = _stat_field(stat.read_text(), _PARENT)
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def jit_seconds(pids: Iterable[int]) -> float:
    """The CPU time of a JVM's compiler threads; zero for any other process."""
    total = 0.0
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # Threads come and go.
                stat = (thread / "stat").read_text()
                if " CompilerThre" in stat:
                    total += _stat_seconds(stat, _USER_TIME, _SYSTEM_TIME)
    return total


def age_seconds(pid: int) -> float:
    started = _stat_seconds(Path(f"/proc/{pid}/stat").read_text(), _START_TIME)
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started


def wait_for_quiet(*servers: Sequence[int]) -> bool:
    """Wait until each group of processes is nearly idle; False if that does not happen."""
    deadline = time.monotonic() + _QUIET_PATIENCE_S
    while time.monotonic() < deadline:
        before = [cpu_seconds(pids) for pids in servers]
        time.sleep(_QUIET_WINDOW_S)
        busiest = max(cpu_seconds(pids) - used for pids, used in zip(servers, before, strict=True))
        if busiest <= _QUIET_WINDOW_S * _QUIET_SHARE_OF_A_CORE:
            return True
    return False


def anonymous_bytes(pids: Iterable[int]) -> int:
    return sum(_bytes(f"/proc/{pid}/status", "RssAnon") for pid in pids)


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{_bytes('/proc/meminfo', 'MemTotal') / 2**30:.0f} GiB, Linux {platform.release()}"
    )


def _stat_seconds(stat: str, *numbers: int) -> float:
    return sum(_stat_field(stat, number) for number in numbers) / _TICKS


def _stat_field(stat: str, number: int) -> int:
    # The second field is the command's name in parentheses, and may hold spaces.
    return int(stat.rpartition(")")[2].split()[number - 3])


def _bytes(path: str, key: str) -> int:
    # A process that has exited has no memory lines.
    line = re.search(rf"^{key}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(line[1]) * 1024 if line else 0
