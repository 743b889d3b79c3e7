"""Leased messages that retention has reached. Each is parked as a timer that is due when its lease ends.

Until then its lease goes on in `Book.copies`, and its holder's word cancels or moves the timer. Afterwards it
comes through the group's retry topic, or is a dead letter if that would break its order.
"""

from typing import Final

from liftmq.broker.drafts import giving_up_on
from liftmq.broker.journal import Journal
from liftmq.broker.lease_book import OUT, UNORDERED, Book, Lease
from liftmq.broker.leases import Leases
from liftmq.broker.retries import Retries
from liftmq.protocol.record import Record
from liftmq.store.store import Store

_CANCELLED_PER_STEP: Final = 250


class LeaseCopies:
    """Each step stores the new before it ends the old, so a crash in between repeats and cannot lose."""

    def __init__(self, store: Store, leases: Leases, retries: Retries, journal: Journal) -> None:
        self._store = store
        self._leases = leases
        self._retries = retries
        self._journal = journal

    def parked(self, lease: Lease) -> Record | None:
        """None once its timer has fired."""
        return self._retries.carried(lease.copy)

    def park(
        self, book: Book, lease: Lease, record: Record, state: int, attempts: int, until: int, limit: int
    ) -> None:
        """Put a copy with these terms in place of the lease. `record` is its message, or its former copy."""
        desk, clock = book.desk, self._leases.clock
        now, is_dead = clock.now_ms(), lease.key != UNORDERED or attempts > limit
        kept: list[Lease] = []
        with giving_up_on(self._store, record):
            if is_dead and (state != OUT or until <= now):  # No holder is left to finish it.
                self._retries.bury(desk.group, record, attempts)
            else:
                due = clock.to_calendar(max(until, now + 1))
                copy = Lease(lease.offset, lease.key, attempts)
                copy.state, copy.ticket, copy.until = state, lease.ticket, until
                copy.copy = self._retries.carry(desk.group, desk.topic, record, attempts, due, is_dead)
                kept.append(copy)
        self._journal.record(self._leases.copying(book, [lease.offset], kept))
        if lease.copy != 0:
            self._retries.uncarry(record)

    def end(self, book: Book, lease: Lease, parked: Record | None) -> None:
        """With `parked`, the copy is cancelled too."""
        if parked is not None:
            self._retries.uncarry(parked)
        self._journal.record(self._leases.copying(book, [lease.offset], []))

    def cancel_orphans(self) -> bool:
        """A copy goes with its topic or group, as its message would have. True if there are more."""
        orphans = self._leases.orphans
        for _ in range(min(len(orphans), _CANCELLED_PER_STEP)):
            if (parked := self._retries.carried(orphans[0])) is not None:
                self._retries.uncarry(parked)
            orphans.popleft()
            if self._store.budget.is_spent():
                break
        return len(orphans) > 0
