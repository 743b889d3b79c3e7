"""How a group's members share queues. All must agree, whatever their language."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def allocate(queues: Sequence[T], members: Sequence[str], me: str) -> Sequence[T]:
    """The Java client's default: runs of sorted queues to sorted members, the longer runs first."""
    index = sorted(members).index(me)
    size, extra = divmod(len(queues), len(members))
    start = index * size + min(index, extra)
    return queues[start : start + size + (index < extra)]
