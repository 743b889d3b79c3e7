"""When each half message is due for its next check-back."""

import heapq
from collections.abc import Mapping
from typing import Final

from liftmq.broker.deferred.half_messages import HalfMessage

_OFFSET_BITS: Final = 64
_OFFSET_MASK: Final = (1 << _OFFSET_BITS) - 1
_TAKEN_AT_ONCE: Final = 1000


class CheckSchedule:
    """Heaps of log offsets, each packed into one integer with its time.

    Resolving a half message does not remove its entry, so a reader must look each one up. `Transactions`
    rebuilds the schedule when most entries are stale.
    """

    def __init__(self) -> None:
        self.size = 0
        self._by_calendar: list[int] = []
        self._by_duration: list[int] = []  # By the monotonic clock, for waits that began in the future.
        self._unaskable: dict[str, list[int]] = {}  # Due, in groups with no producer online.

    def clear(self) -> None:
        self.size = 0
        self._by_calendar, self._by_duration, self._unaskable = [], [], {}

    def add(self, half: HalfMessage) -> None:
        heapq.heappush(self._by_calendar, half.next_check_ms << _OFFSET_BITS | half.log_offset)
        self.size += 1

    def add_deadline(self, half: HalfMessage, monotonic_ms: int) -> None:
        heapq.heappush(self._by_duration, monotonic_ms << _OFFSET_BITS | half.log_offset)

    def first_due(self, now_ms: int) -> int | None:
        """The log offset of the first entry, if it is due. It stays until `remove_first`."""
        if not self._by_calendar or self._by_calendar[0] >> _OFFSET_BITS > now_ms:
            return None
        return self._by_calendar[0] & _OFFSET_MASK

    def remove_first(self) -> None:
        heapq.heappop(self._by_calendar)
        self.size -= 1

    def take_past_deadline(self, monotonic_ms: int) -> int | None:
        if not self._by_duration or self._by_duration[0] >> _OFFSET_BITS > monotonic_ms:
            return None
        return heapq.heappop(self._by_duration) & _OFFSET_MASK

    def await_producer(self, half: HalfMessage) -> None:
        self._unaskable.setdefault(half.group, []).append(half.log_offset)
        self.size += 1

    def take_askable(self, producers: Mapping[str, object]) -> list[int]:
        """Some of the due entries whose group has a producer online again."""
        taken: list[int] = []
        for group in self._unaskable.keys() & producers.keys():
            waiting = self._unaskable[group]
            taken += waiting[:_TAKEN_AT_ONCE]
            del waiting[:_TAKEN_AT_ONCE]
            if not waiting:
                del self._unaskable[group]
            if len(taken) >= _TAKEN_AT_ONCE:
                break
        self.size -= len(taken)
        return taken
