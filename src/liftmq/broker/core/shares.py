"""Keeps one topic or group from using up a bound that all of them share."""

from typing import Final

_DAY_MS: Final = 86_400_000
_DELETED: Final = ""


def has_room(own: int, total: int, bound: int) -> bool:
    """Each may hold as many as are still free. So one alone gets half, and leaves room for the next."""
    return own < bound - total


def bound_for(count: int, bound: int) -> int:
    """Under this bound, room for one means room for `count`. Each adds to its owner's and to the total."""
    return bound - 2 * (count - 1)


def day_end_ms(due_ms: int) -> int:
    """The last due time that `TimerShares` counts together with this one."""
    return due_ms - due_ms % _DAY_MS + _DAY_MS - 1


class TimerShares:
    """How many of the timer schedule's keys each topic has, by the day on which they are due.

    A key does not name its topic, so one that goes without a delivery, as a recalled one does, counts until
    its day is over. That can matter only once the schedule is half full.
    """

    def __init__(self, days: dict[int, dict[str, int]]) -> None:
        self._days = days
        self._first_day = 0

    def add(self, topic: str, due_ms: int, count: int = 1) -> None:
        counts = self._days.setdefault(due_ms // _DAY_MS, {})
        counts[topic] = counts.get(topic, 0) + count

    def remove(self, topic: str, due_ms: int, count: int = 1) -> None:
        counts = self._days.get(due_ms // _DAY_MS)
        if counts is not None and topic in counts:
            counts[topic] -= count
            if counts[topic] <= 0:
                del counts[topic]

    def remove_deleted(self, due_ms: int) -> None:
        self.remove(_DELETED, due_ms)

    def drop_topic(self, topic: str) -> None:
        """Its keys stay in the schedule until their time, and count against nobody."""
        for counts in self._days.values():
            if topic in counts:
                counts[_DELETED] = counts.get(_DELETED, 0) + counts.pop(topic)

    def forget_before(self, due_ms: int) -> None:
        if due_ms // _DAY_MS != self._first_day:
            self._first_day = due_ms // _DAY_MS
            self._days = {day: counts for day, counts in self._days.items() if day >= self._first_day}

    def has_room(self, topic: str, key_count: int, bound: int) -> bool:
        if has_room(key_count, key_count, bound):
            return True
        total = max(key_count - self._count(_DELETED), 0)
        return has_room(min(self._count(topic), total), total, bound)

    def _count(self, topic: str) -> int:
        return sum(counts.get(topic, 0) for counts in self._days.values())

    def state(self) -> dict[int, dict[str, int]]:
        return {day: dict(counts) for day, counts in self._days.items()}
