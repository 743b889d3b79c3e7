"""How a lease ends or moves: by its holder's word, by time, at the limit of attempts, or by retention."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Final

from liftmq.broker.consume.pop.picker import stored
from liftmq.broker.consume.pop.queues import (
    ACKED,
    IN_FLIGHT,
    RETURNED,
    STEP,
    UNORDERED,
    WAITING,
    PopQueue,
    TrackedMessage,
)
from liftmq.broker.consume.pop.retention import LeaseCopies
from liftmq.broker.consume.pop.state import PopState
from liftmq.broker.core.jobs import Job
from liftmq.broker.core.journal import Change, Journal, MessagesFinished
from liftmq.broker.deferred.parsed_message import skipping_unstorable
from liftmq.broker.deferred.retries import Retries
from liftmq.broker.metadata.groups import Groups
from liftmq.clock import Clock
from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import (
    MAX_INVISIBLE_MS,
    MAX_POPPED,
    AckRequest,
    PoppedMessage,
    ReceiptHandle,
)
from liftmq.protocol.message.record import Record
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

_CARRIED_BYTES_PER_STEP: Final = 2 * 1024 * 1024


class PopAcks:
    def __init__(
        self, store: Store, groups: Groups, leases: PopState, retries: Retries, journal: Journal, clock: Clock
    ) -> None:
        # Called with a group and a topic in which a waiting receive may now find something.
        self.on_freed: Callable[[str, str], None] | None = None
        self._store = store
        self._groups = groups
        self._leases = leases
        self._retries = retries
        self._journal = journal
        self._clock = clock
        self._copies = LeaseCopies(store, leases, retries, journal)
        self._expiring_before = 0  # The log offset up to which retention last asked for copies.
        self._preserving: tuple[int, Iterator[bool]] | None = None

    def settle(self, settlement: AckRequest) -> list[bool]:
        """Says of each receipt whether it still held. An ack or a burial may be repeated."""
        results, left = self._settle_in_place(settlement)
        for index in left:
            results[index] = self._settle_by_copying(settlement, settlement.handles[index])
        return results

    def may_take_long(self, settlement: AckRequest) -> bool:
        """Whether it could copy several messages, and so should go through `settle_in_steps`."""
        if len(settlement.handles) < 2:
            return False
        pop_topic = self._leases.pop_topic(settlement.group, settlement.topic)
        return settlement.action in ("retry", "bury") or (pop_topic is not None and pop_topic.copy_count > 0)

    def settle_in_steps(self, settlement: AckRequest) -> Job[list[bool]]:
        results, left = self._settle_in_place(settlement)
        for index in left:
            yield
            results[index] = self._settle_by_copying(settlement, settlement.handles[index])
        return results

    def _settle_in_place(self, settlement: AckRequest) -> tuple[list[bool], list[int]]:
        """Also returns the indexes of the receipts that it leaves, because their messages must be read."""
        self._journal.require_writable()
        if len(settlement.handles) > MAX_POPPED:
            raise Refusal(Status.INVALID_PARAMETER, f"a request settles at most {MAX_POPPED} messages")
        if not 0 <= settlement.delay_ms <= MAX_INVISIBLE_MS:
            raise Refusal(Status.INVALID_PARAMETER, "the invisible time is from 0 to 12 hours")
        pop_topic, now = (
            self._leases.pop_topic(settlement.group, settlement.topic),
            self._leases.clock.now_ms(),
        )
        action = settlement.action
        limit = self._limit(settlement) if action == "retry" else 0
        results = [False] * len(settlement.handles)
        left: list[int] = []
        held: dict[PopQueue, list[int]] = {}
        for index, receipt in enumerate(settlement.handles):
            pop_queue = None if pop_topic is None else pop_topic.pop_queues.get(receipt.queue_id)
            if pop_queue is None:
                continue
            lease = pop_queue.leases.get(receipt.offset) or pop_queue.copies.get(receipt.offset)
            if not self._holds(pop_queue, lease, receipt, action, now):
                continue
            if lease is not None and (lease.copy != 0 or _is_buried_by(action, lease, limit)):
                left.append(index)
            else:
                held.setdefault(pop_queue, []).append(receipt.offset)
                results[index] = True
        until = now + settlement.delay_ms
        self._journal.record(
            *[self._change(action, pop_queue, offsets, until) for pop_queue, offsets in held.items()]
        )
        for pop_queue in held:
            if (
                action != "ack"
                or len(pop_queue.due) > 0
                or pop_queue.scanned_offset < pop_queue.queue.visible
            ):
                self._free(pop_queue)
        return results, left

    def _holds(
        self, pop_queue: PopQueue, lease: TrackedMessage | None, receipt: ReceiptHandle, action: str, now: int
    ) -> bool:
        if lease is None or (lease.state == ACKED and lease.ticket == receipt.pop_id):
            return (action == "ack" or action == "bury") and self._is_repeat(pop_queue, receipt)
        if lease.ticket != receipt.pop_id or lease.state == WAITING:
            return False
        if receipt.expires_ms != 0 and lease.until <= now:
            return False
        return lease.state == IN_FLIGHT or action != "renew"

    def _is_repeat(self, pop_queue: PopQueue, receipt: ReceiptHandle) -> bool:
        """Whether this book gave the receipt, and has finished its message and not left it to a timer."""
        if receipt.expires_ms != 0 and receipt.expires_ms <= self._clock.now_ms():
            return False
        if receipt.pop_id <= pop_queue.after_ticket or not self._leases.pop_ids.may_have_given(
            receipt.pop_id
        ):
            return False
        return max(pop_queue.copied_before, pop_queue.queue.first) <= receipt.offset < pop_queue.next

    def _change(self, action: str, pop_queue: PopQueue, offsets: list[int], until: int) -> Change:
        if action == "ack" or action == "bury":  # Also a repeat, so that its answer waits for the first.
            return MessagesFinished(
                pop_queue.pop_topic.group, pop_queue.pop_topic.topic, pop_queue.queue_id, offsets
            )
        return self._leases.moving(pop_queue, offsets, until, action != "renew", action != "release")

    def _settle_by_copying(self, settlement: AckRequest, receipt: ReceiptHandle) -> bool:
        self._journal.require_writable()
        pop_queue, action = (
            self._leases.pop_queue(settlement.group, settlement.topic, receipt.queue_id),
            settlement.action,
        )
        if pop_queue is None:
            return False
        lease = pop_queue.leases.get(receipt.offset) or pop_queue.copies.get(receipt.offset)
        now = self._leases.clock.now_ms()
        if not self._holds(pop_queue, lease, receipt, action, now):
            return False
        if lease is None or lease.state == ACKED:
            return True
        if lease.copy == 0:
            self._bury(pop_queue, lease)
        elif (parked := self._copies.parked(lease)) is None:
            return False
        elif action == "ack":
            self._copies.end(pop_queue, lease, parked)
        else:
            state, until = IN_FLIGHT if action == "renew" else RETURNED, now + settlement.delay_ms
            attempts = lease.attempts - (action == "release" and lease.state == IN_FLIGHT)
            limit = -1 if action == "bury" else self._limit(settlement)
            self._copies.park(pop_queue, lease, parked, state, attempts, until, limit)
        self._free(pop_queue)
        return True

    def _free(self, pop_queue: PopQueue) -> None:
        if self.on_freed is not None:
            self.on_freed(pop_queue.pop_topic.group, pop_queue.pop_topic.topic)

    def _limit(self, settlement: AckRequest) -> int:
        return self._limit_of(settlement.group) if settlement.max_retries < 0 else settlement.max_retries

    def _limit_of(self, group: str) -> int:
        """Leases, like offsets, can outlive their group."""
        return (self._groups.table.get(group) or GroupConfig(group)).retry_max_times

    def _bury(self, pop_queue: PopQueue, lease: TrackedMessage) -> None:
        """The dead letter comes first, so a crash in between repeats it and cannot lose it."""
        data = stored(self._store, pop_queue, lease.offset)
        if data is not None:
            record = Record(data)
            with skipping_unstorable(self._store, record):
                self._retries.dead_letter(pop_queue.pop_topic.group, record, lease.attempts)
        self._journal.record(
            MessagesFinished(
                pop_queue.pop_topic.group, pop_queue.pop_topic.topic, pop_queue.queue_id, [lease.offset]
            )
        )

    def give_up(self, spent: list[tuple[PopQueue, TrackedMessage]], may_fail: bool) -> bool:
        """True if any is gone. One that cannot be made a dead letter just now stays.

        A receive that has leased messages must deliver them, so it passes False for `may_fail`.
        """
        for done, (pop_queue, lease) in enumerate(spent):
            behind = [] if lease.key == UNORDERED else pop_queue.handed_out_of(lease.key)[1:]
            try:
                self._bury(pop_queue, lease)
                if len(behind) > 0:  # They never had their turn.
                    offsets, now = [each.offset for each in behind], self._leases.clock.now_ms()
                    self._journal.record(self._leases.moving(pop_queue, offsets, now, True, is_counted=False))
            except Refusal:
                return done > 0
            except OSError:
                if may_fail:
                    raise
                return done > 0
            if self._store.budget.is_spent():
                break
        return len(spent) > 0

    def expire(self, now: int) -> bool:
        """End some of the leases that have run out. True if there are more."""
        expiries = self._leases.expiries
        has_more = expiries.collect(now)
        if len(expiries.lapsed) == 0:
            return has_more
        by_book: dict[PopQueue, list[int]] = {}
        for lease, pop_queue in list(itertools.islice(expiries.lapsed.items(), MAX_POPPED)):
            if pop_queue.is_closed:
                del expiries.lapsed[lease]
            else:
                by_book.setdefault(pop_queue, []).append(lease.offset)
        try:  # Their timers take over.
            self._journal.record(
                *[self._leases.copying(pop_queue, each, []) for pop_queue, each in by_book.items()]
            )
        except Refusal:  # They may be another group's, and must fail no receive.
            return has_more
        for pop_queue in by_book:
            self._free(pop_queue)
        return has_more or len(expiries.lapsed) > 0

    def tidy(self) -> bool:
        """A step of what time and deletions have left to do. True if there is more."""
        has_more = self._leases.free_dropped()
        has_more |= self.expire(self._leases.clock.now_ms())
        with contextlib.suppress(Refusal, OSError):  # Wake-ups must not wait for it.
            has_more |= self._copies.cancel_orphans()
        return has_more

    def rewrite_pending(self, before: int) -> bool:
        """Copy on some of the unacknowledged messages stored before this log offset. True once all are."""
        self._expiring_before = before
        preserving, self._preserving = self._preserving, None  # After a failure it starts again.
        if preserving is None or preserving[0] != before:
            preserving = (before, self._preserve_all(before))
        store, count = self._store, 0
        log_limit = store.log.end + _CARRIED_BYTES_PER_STEP
        with contextlib.suppress(Refusal):  # On a full disk, only retention can make room.
            for has_copied in preserving[1]:
                count += 4 if has_copied else 1
                if count >= STEP or store.log.end > log_limit or store.budget.is_spent():
                    self._preserving = preserving
                    return False
        return True

    def preserve_given(self, group: str, topic: str, deliveries: list[PoppedMessage]) -> None:
        """For a receive that comes after `preserve` has been by, and before the segments go."""
        if self._expiring_before <= self._store.log.start:
            return
        with contextlib.suppress(Refusal, OSError):  # The leases are in the log, so the receive stands.
            for queue_id, offset, _, data in deliveries:
                pop_queue, record = self._leases.pop_queue(group, topic, queue_id), Record(data)
                lease = None if pop_queue is None else pop_queue.leases.get(offset)
                if pop_queue is not None and lease is not None and record.log_offset < self._expiring_before:
                    self._park(pop_queue, lease, record)

    def _park(self, pop_queue: PopQueue, lease: TrackedMessage, record: Record) -> None:
        limit = self._limit_of(pop_queue.pop_topic.group)
        self._copies.park(pop_queue, lease, record, lease.state, lease.attempts, lease.until, limit)

    def _preserve_all(self, before: int) -> Iterator[bool]:
        for pop_queue in self._leases.all():
            yield False
            if len(pop_queue.leases) + len(pop_queue.copies) == 0 or not self._is_kept(pop_queue):
                continue
            kept_from = pop_queue.queue.offset_after(before)
            for lease in list(pop_queue.copies.values()):
                yield lease.copy < before and self._carry(pop_queue, lease)
            for lease in list(pop_queue.leases.values()):
                if lease.offset >= kept_from:
                    break
                yield lease.state in (IN_FLIGHT, RETURNED) and self._carry(pop_queue, lease)

    def _is_kept(self, pop_queue: PopQueue) -> bool:
        return (
            not pop_queue.is_closed
            and pop_queue.is_current
            and pop_queue.pop_topic.group in self._groups.table
        )

    def _carry(self, pop_queue: PopQueue, lease: TrackedMessage) -> bool:
        present = pop_queue.leases.get(lease.offset) or pop_queue.copies.get(lease.offset)
        if present is not lease or not self._is_kept(pop_queue):
            return False
        if lease.copy != 0:
            record = self._copies.parked(lease)
        else:
            data = stored(self._store, pop_queue, lease.offset)
            record = None if data is None else Record(data)
        if record is None:
            self._copies.end(pop_queue, lease, None)
        else:
            self._park(pop_queue, lease, record)
        self._free(pop_queue)
        return True

    def overtake(self, queue: ConsumeQueue) -> Iterator[None]:
        """Run it before `Offsets` reports, which would also count what was acknowledged past the offset."""
        for pop_queue in self._leases.pop_queues_of(queue):
            yield
            first, cursor = queue.first, pop_queue.cursor
            if pop_queue.is_closed or pop_queue.first_unfinished >= first:
                continue
            is_current = pop_queue.is_current
            start = max(pop_queue.first_unfinished, 0 if cursor is None else cursor.missed_before)
            missed = max(first - max(pop_queue.scanned_offset, start), 0)
            leases = list(pop_queue.leases.values())
            for at in range(0, len(leases), STEP):
                expired = [each for each in leases[at : at + STEP] if each.offset < first]
                if len(expired) == 0 or pop_queue.is_closed:
                    break
                missed += sum([each.offset >= start and each.state != ACKED for each in expired])
                # So that a group which has gone takes up no room for good.
                with contextlib.suppress(Refusal):  # Its next receive does the same.
                    self._journal.record(self._leases.cutting(pop_queue))
                self._free(pop_queue)
                yield
            if cursor is not None and is_current:
                cursor.report_missed(queue, missed)


def _is_buried_by(action: str, lease: TrackedMessage, limit: int) -> bool:
    return lease.state != ACKED and (action == "bury" or (action == "retry" and lease.attempts > limit))
