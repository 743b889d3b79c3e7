"""The time by which leases run out, and the tickets that are made from it."""

from typing import Final

from liftmq.clock import Clock
from liftmq.protocol.extensions.pop import POP_IDS_PER_MS
from liftmq.store.store import Store

# A master's tickets are congruent to its epoch modulo this.
_EPOCH_CLASSES: Final = 8


class PopClock:
    """Lease time is the calendar plus all that the calendar has been set back, so it never runs backwards.

    A lease therefore lasts no longer than was asked, even if it was taken while the calendar was ahead.
    The log and the wire hold calendar times. Records also say when they were written, so a restarted broker
    or a new master sees that its calendar is behind theirs.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self.set_back_ms = 0
        self.latest_ms = 0
        self._store = store
        self._clock = clock

    def now_ms(self) -> int:
        """A slave's own calendar says nothing of its master's leases, so it goes by the log."""
        if self._store.write_refusal is None:
            now_ms = self._clock.now_ms() + self.set_back_ms
            if now_ms < self.latest_ms:
                self.set_back_ms += self.latest_ms - now_ms
            else:
                self.latest_ms = now_ms
        return self.latest_ms

    def to_calendar(self, lease_ms: int) -> int:
        return lease_ms - self.set_back_ms

    def follow(self, at_ms: int, set_back_ms: int) -> None:
        """Take in a record's times. One that an older build wrote has 0 for both."""
        if set_back_ms > self.set_back_ms:
            self.set_back_ms = set_back_ms
        if at_ms > 0 and at_ms + set_back_ms > self.latest_ms:
            self.latest_ms = at_ms + set_back_ms

    def from_record(self, calendar_ms: int, at_ms: int, set_back_ms: int) -> int:
        """By the record's own setback: the snapshot before it may have been finished after a later one."""
        return calendar_ms + (set_back_ms if at_ms > 0 else self.set_back_ms)


class PopIds:
    """Each receive has a ticket of its own, and a later receive has a higher one.

    A failover can lose the records of the last tickets. The new master's differ from those even so.
    """

    def __init__(self) -> None:
        self.last = 0
        self._epoch = 0
        self._inherited = 0

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._inherited = epoch, self.last

    def next(self, now_ms: int) -> int:
        ticket = max(now_ms * POP_IDS_PER_MS, self.last + 1)
        return ticket + (self._epoch - ticket) % _EPOCH_CLASSES

    def follow(self, ticket: int) -> None:
        if ticket > self.last:
            self.last = ticket

    def may_have_given(self, ticket: int) -> bool:
        if ticket > self.last:
            return False
        return self._epoch == 0 or ticket <= self._inherited or (ticket - self._epoch) % _EPOCH_CLASSES == 0
