"""The table of half messages that await an outcome."""

import sys
from collections import Counter

import msgspec

from liftmq.broker.deferred.snapshot_state import HalfState


class HalfMessage(msgspec.Struct, gc=False):
    """What stays in memory of a pending half message. Its body stays in the commit log."""

    log_offset: int
    group: str
    queue_offset: int
    next_check_ms: int
    checks: int
    # A snapshot leaves out the rest. Until the record has been read, the topic is empty.
    topic: str = ""
    immunity_ms: int = 0
    # If retention has rewritten it: the offsets that the sender was given, and the record that it replaced.
    first_log_offset: int = 0
    first_queue_offset: int = 0
    previous_log_offset: int = 0

    def state(self) -> HalfState:
        return self.log_offset, self.group, self.queue_offset, self.next_check_ms, self.checks


class HalfMessageTable:
    """The pending half messages, by where they are now and by where their senders think they are."""

    def __init__(self) -> None:
        self.pending: dict[int, HalfMessage] = {}  # By log offset, oldest first.
        self.by_group: Counter[str] = Counter()
        self._copies: dict[int, HalfMessage] = {}  # Rewritten ones, by their earlier log offsets.
        self._changed: dict[int, bool] = {}  # Log offsets changed since the last snapshot. True if new.

    def find(self, log_offset: int) -> HalfMessage | None:
        return self.pending.get(log_offset) or self._copies.get(log_offset)

    def add(self, half: HalfMessage) -> None:
        if half.log_offset not in self.pending:
            self.by_group[half.group] += 1
            self._changed[half.log_offset] = True
        half.group = sys.intern(half.group)
        self.pending[half.log_offset] = half
        self.note_origins(half)

    def note_origins(self, half: HalfMessage) -> None:
        for log_offset in (half.first_log_offset, half.previous_log_offset):
            if log_offset != 0:
                self._copies[log_offset] = half

    def note_checked(self, half: HalfMessage) -> None:
        self._changed.setdefault(half.log_offset, False)

    def remove(self, half: HalfMessage) -> None:
        del self.pending[half.log_offset]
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
