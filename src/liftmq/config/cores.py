"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(membership: Path = _MEMBERSHIP, cgroups: Path = _CGROUPS) -> int:
    """Those in its affinity mask, or fewer under a cgroup's quota. Part of a core does not count."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(membership, cgroups)]))


def _quotas(membership: Path, cgroups: Path) -> Iterator[int]:
    """Of its cgroup and all above it. In a container the top one is its own, whatever the path says."""
    for line in _text(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2.
            top, files = cgroups, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = cgroups / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for folder in (own, *own.parents):
            match " ".join(_text(top / folder / name) for name in files).split():
                case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                    yield int(quota) // int(period)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
