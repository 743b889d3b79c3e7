"""What recent pops were given, so that a consumer whose answer was lost can ask for the same again."""

from collections import OrderedDict
from typing import Final, NamedTuple

from liftmq.protocol.extensions.pop import PopRequest

MAX_ATTEMPT_IDS: Final = 10_000


class Attempt(NamedTuple):
    """What one pop was given."""

    pop_id: int
    offsets: dict[int, list[int]]  # By queue id.


class AttemptIds:
    """Kept in memory only. When it is full, a group that has at least an even share loses its oldest."""

    def __init__(self) -> None:
        self._by_group: OrderedDict[str, OrderedDict[tuple[str, str], Attempt]] = OrderedDict()
        self._count = 0

    def find(self, request: PopRequest) -> Attempt | None:
        attempts = self._by_group.get(request.group)
        return None if attempts is None else attempts.get((request.topic, request.attempt_id))

    def add(self, request: PopRequest, attempt: Attempt) -> None:
        if self._count >= MAX_ATTEMPT_IDS:
            self._evict(request.group)
        attempts = self._by_group.get(request.group)
        if attempts is None:
            attempts = self._by_group[request.group] = OrderedDict()
        if attempts.pop((request.topic, request.attempt_id), None) is None:
            self._count += 1
        attempts[request.topic, request.attempt_id] = attempt

    def _evict(self, group: str) -> None:
        groups = self._by_group
        while len(groups.get(group, ())) * len(groups) < self._count:
            group = next(iter(groups))
            groups.move_to_end(group)
        groups[group].popitem(last=False)
        self._count -= 1
        if not groups[group]:
            del groups[group]
