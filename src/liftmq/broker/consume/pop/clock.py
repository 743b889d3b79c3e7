"""The time by which messages stay invisible, and the pop ids that are made from it."""

from typing import Final

from liftmq.broker.core.role import Role
from liftmq.clock import Clock
from liftmq.protocol.extensions.pop import POP_IDS_PER_MS

# A master's pop ids are congruent to its epoch modulo this.
_EPOCH_CLASSES: Final = 8


class PopClock:
    """The calendar plus all that the calendar has been set back, so it never runs backwards.

    A message therefore stays invisible no longer than was asked, even if it was popped while the calendar was
    ahead. The log and the wire hold calendar times. Records also say when they were written, so a restarted
    broker or a new master sees that its calendar is behind theirs.
    """

    def __init__(self, role: Role, clock: Clock) -> None:
        self.set_back_ms = 0
        self.latest_ms = 0
        self._role = role
        self._clock = clock

    def now_ms(self) -> int:
        """A slave's own calendar says nothing of its master's, so it goes by the log alone."""
        if self._role.is_active_master:
            now_ms = self._clock.now_ms() + self.set_back_ms
            if now_ms < self.latest_ms:
                self.set_back_ms += self.latest_ms - now_ms
            else:
                self.latest_ms = now_ms
        return self.latest_ms

    def to_calendar_ms(self, pop_clock_ms: int) -> int:
        return pop_clock_ms - self.set_back_ms

    def follow(self, at_ms: int, set_back_ms: int) -> None:
        """Take in a record's times. One that an older build wrote has 0 for both."""
        if set_back_ms > self.set_back_ms:
            self.set_back_ms = set_back_ms
        if at_ms > 0 and at_ms + set_back_ms > self.latest_ms:
            self.latest_ms = at_ms + set_back_ms

    def from_record_ms(self, calendar_ms: int, at_ms: int, set_back_ms: int) -> int:
        """Follow a record, and convert a time in it.

        That goes by the record's own setback, since the snapshot before it may already know of a later one.
        """
        self.follow(at_ms, set_back_ms)
        return calendar_ms + (set_back_ms if at_ms > 0 else self.set_back_ms)


class PopIds:
    """Each pop has an id of its own, which its receipt handles carry. A later pop has a higher one.

    A failover can lose the records of the last pops. The new master's ids differ from those even so, because
    the masters of neighbouring epochs draw from different residues.
    """

    def __init__(self) -> None:
        self.last = 0
        self._epoch = 0
        self._inherited = 0  # The last id that the log had when this epoch began.

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._inherited = epoch, self.last

    def next(self, now_ms: int) -> int:
        pop_id = max(now_ms * POP_IDS_PER_MS, self.last + 1)
        return pop_id + (self._epoch - pop_id) % _EPOCH_CLASSES

    def follow(self, pop_id: int) -> None:
        if pop_id > self.last:
            self.last = pop_id

    def may_have_given(self, pop_id: int) -> bool:
        """False for an id that cannot be in this log, such as one from a pop that a failover lost."""
        if pop_id > self.last:
            return False
        return self._epoch == 0 or pop_id <= self._inherited or (pop_id - self._epoch) % _EPOCH_CLASSES == 0
