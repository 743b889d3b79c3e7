"""The table of half messages that await an outcome."""

import sys

from mypy_extensions import mypyc_attr

from liftmq.broker.deferred.snapshot_state import HalfState
from liftmq.store.store import INTERNAL_PREFIX

HALF_TOPIC = INTERNAL_PREFIX + "halves"


@mypyc_attr(acyclic=True)
class HalfMessage:
    """What stays in memory of a pending half message. Its body stays in the commit log."""

    def __init__(
        self,
        log_offset: int,
        group: str,
        queue_offset: int,
        next_check_ms: int,
        checks: int,
        topic: str = "",
        immunity_ms: int = 0,
    ) -> None:
        self.log_offset = log_offset
        self.group = group
        self.queue_offset = queue_offset
        self.next_check_ms = next_check_ms
        self.checks = checks
        # A snapshot leaves out the rest. Until the record has been read, the topic is empty.
        self.topic = topic
        self.immunity_ms = immunity_ms
        # If retention has rewritten it: the offsets that the sender was given, and the record it replaced.
        self.first_log_offset = 0
        self.first_queue_offset = 0
        self.previous_log_offset = 0

    def state(self) -> HalfState:
        return self.log_offset, self.group, self.queue_offset, self.next_check_ms, self.checks


class HalfMessageTable:
    """The pending half messages, by where they are now and by where their senders think they are."""

    def __init__(self) -> None:
        self.pending: dict[int, HalfMessage] = {}  # By log offset, oldest first.
        self.by_group: dict[str, int] = {}
        self._copies: dict[int, HalfMessage] = {}  # Rewritten ones, by their earlier log offsets.
        self._changed: dict[int, bool] = {}  # Log offsets changed since the last snapshot. True if new.
        self._last_group = ""  # Already interned.

    def find(self, log_offset: int) -> HalfMessage | None:
        return self.pending.get(log_offset) or self._copies.get(log_offset)

    def add(self, half: HalfMessage) -> None:
        if half.log_offset not in self.pending:
            self.by_group[half.group] = self.by_group.get(half.group, 0) + 1
            self._changed[half.log_offset] = True
        if half.group is not self._last_group:
            half.group = self._last_group = sys.intern(half.group)
        self.pending[half.log_offset] = half
        self.note_origins(half)

    def note_origins(self, half: HalfMessage) -> None:
        if half.first_log_offset != 0:
            self._copies[half.first_log_offset] = half
        if half.previous_log_offset != 0:
            self._copies[half.previous_log_offset] = half

    def note_checked(self, half: HalfMessage) -> None:
        self._changed.setdefault(half.log_offset, False)

    def remove(self, half: HalfMessage) -> None:
        del self.pending[half.log_offset]
        if len(self._copies) > 0:
            self._copies.pop(half.first_log_offset, None)
            self._copies.pop(half.previous_log_offset, None)
        self.by_group[half.group] -= 1
        if self.by_group[half.group] == 0:
            del self.by_group[half.group]
        if not self._changed.pop(half.log_offset, False):
            self._changed[half.log_offset] = False

    def take_changed(self) -> dict[int, bool]:
        changed, self._changed = self._changed, {}
        return changed
