"""Leased messages that retention has reached. Each is parked as a timer that is due when its lease ends.

Until then its lease goes on in `PopQueue.copies`, and its holder's word cancels or moves the timer.
Afterwards it comes through the group's retry topic, or is a dead letter if that would break its order.
"""

from typing import Final

from liftmq.broker.consume.pop.queues import IN_FLIGHT, UNORDERED, PopQueue, TrackedMessage
from liftmq.broker.consume.pop.state import PopState
from liftmq.broker.core.journal import Journal
from liftmq.broker.deferred.parsed_message import skipping_unstorable
from liftmq.broker.deferred.retries import Retries
from liftmq.protocol.message.record import Record
from liftmq.store.store import Store

_CANCELLED_PER_STEP: Final = 250


class LeaseCopies:
    """Each step stores the new before it ends the old, so a crash in between repeats and cannot lose."""

    def __init__(self, store: Store, leases: PopState, retries: Retries, journal: Journal) -> None:
        self._store = store
        self._leases = leases
        self._retries = retries
        self._journal = journal

    def parked(self, lease: TrackedMessage) -> Record | None:
        """None once its timer has fired."""
        return self._retries.pending_copy(lease.copy)

    def park(
        self,
        pop_queue: PopQueue,
        lease: TrackedMessage,
        record: Record,
        state: int,
        attempts: int,
        until: int,
        limit: int,
    ) -> None:
        """Put a copy with these terms in place of the lease. `record` is its message, or its former copy."""
        pop_topic, clock = pop_queue.pop_topic, self._leases.clock
        now, is_dead = clock.now_ms(), lease.key != UNORDERED or attempts > limit
        kept: list[TrackedMessage] = []
        with skipping_unstorable(self._store, record):
            if is_dead and (state != IN_FLIGHT or until <= now):  # No holder is left to finish it.
                self._retries.dead_letter(pop_topic.group, record, attempts)
            else:
                due = clock.to_calendar(max(until, now + 1))
                copy = TrackedMessage(lease.offset, lease.key, attempts)
                copy.state, copy.ticket, copy.until = state, lease.ticket, until
                copy.copy = self._retries.copy_to_timer(
                    pop_topic.group, pop_topic.topic, record, attempts, due, is_dead
                )
                kept.append(copy)
        self._journal.record(self._leases.copying(pop_queue, [lease.offset], kept))
        if lease.copy != 0:
            self._retries.cancel_copy(record)

    def end(self, pop_queue: PopQueue, lease: TrackedMessage, parked: Record | None) -> None:
        """With `parked`, the copy is cancelled too."""
        if parked is not None:
            self._retries.cancel_copy(parked)
        self._journal.record(self._leases.copying(pop_queue, [lease.offset], []))

    def cancel_orphans(self) -> bool:
        """A copy goes with its topic or group, as its message would have. True if there are more."""
        orphans = self._leases.orphans
        for _ in range(min(len(orphans), _CANCELLED_PER_STEP)):
            if (parked := self._retries.pending_copy(orphans[0])) is not None:
                self._retries.cancel_copy(parked)
            orphans.popleft()
            if self._store.budget.is_spent():
                break
        return len(orphans) > 0
