"""How a lease ends or moves: by its holder's word, by time, at the limit of attempts, or by retention."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Final

from liftmq.broker.drafts import giving_up_on
from liftmq.broker.groups import Groups
from liftmq.broker.jobs import Job
from liftmq.broker.journal import Change, Journal, LeasesSettled
from liftmq.broker.lease_book import ACKED, OUT, RETURNED, STEP, UNORDERED, WAITING, Book, Lease
from liftmq.broker.lease_copies import LeaseCopies
from liftmq.broker.lease_picking import stored
from liftmq.broker.leases import Leases
from liftmq.broker.retries import Retries
from liftmq.clock import Clock
from liftmq.protocol.bodies import GroupConfig
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.leases import MAX_INVISIBLE, MAX_RECEIVED, Delivery, Receipt, Settlement
from liftmq.protocol.record import Record
from liftmq.store.queues import Queue
from liftmq.store.store import Store

_CARRIED_BYTES_PER_STEP: Final = 2 * 1024 * 1024


class LeaseOutcomes:
    def __init__(
        self, store: Store, groups: Groups, leases: Leases, retries: Retries, journal: Journal, clock: Clock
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

    def settle(self, settlement: Settlement) -> list[bool]:
        """Says of each receipt whether it still held. An ack or a burial may be repeated."""
        results, left = self._settle_in_place(settlement)
        for index in left:
            results[index] = self._settle_by_copying(settlement, settlement.receipts[index])
        return results

    def may_take_long(self, settlement: Settlement) -> bool:
        """Whether it could copy several messages, and so should go through `settle_in_steps`."""
        if len(settlement.receipts) < 2:
            return False
        desk = self._leases.desk(settlement.group, settlement.topic)
        return settlement.action in ("retry", "bury") or (desk is not None and desk.copy_count > 0)

    def settle_in_steps(self, settlement: Settlement) -> Job[list[bool]]:
        results, left = self._settle_in_place(settlement)
        for index in left:
            yield
            results[index] = self._settle_by_copying(settlement, settlement.receipts[index])
        return results

    def _settle_in_place(self, settlement: Settlement) -> tuple[list[bool], list[int]]:
        """Also returns the indexes of the receipts that it leaves, because their messages must be read."""
        self._journal.require_writable()
        if len(settlement.receipts) > MAX_RECEIVED:
            raise Refusal(Status.INVALID_PARAMETER, f"a request settles at most {MAX_RECEIVED} messages")
        if not 0 <= settlement.delay <= MAX_INVISIBLE:
            raise Refusal(Status.INVALID_PARAMETER, "the invisible time is from 0 to 12 hours")
        desk, now = self._leases.desk(settlement.group, settlement.topic), self._leases.clock.now_ms()
        action = settlement.action
        limit = self._limit(settlement) if action == "retry" else 0
        results = [False] * len(settlement.receipts)
        left: list[int] = []
        held: dict[Book, list[int]] = {}
        for index, receipt in enumerate(settlement.receipts):
            book = None if desk is None else desk.books.get(receipt.queue_id)
            if book is None:
                continue
            lease = book.leases.get(receipt.offset) or book.copies.get(receipt.offset)
            if not self._holds(book, lease, receipt, action, now):
                continue
            if lease is not None and (lease.copy != 0 or _is_buried_by(action, lease, limit)):
                left.append(index)
            else:
                held.setdefault(book, []).append(receipt.offset)
                results[index] = True
        until = now + settlement.delay
        self._journal.record(*[self._change(action, book, offsets, until) for book, offsets in held.items()])
        for book in held:
            if action != "ack" or len(book.due) > 0 or book.ahead < book.queue.visible:
                self._free(book)
        return results, left

    def _holds(self, book: Book, lease: Lease | None, receipt: Receipt, action: str, now: int) -> bool:
        if lease is None or (lease.state == ACKED and lease.ticket == receipt.ticket):
            return (action == "ack" or action == "bury") and self._is_repeat(book, receipt)
        if lease.ticket != receipt.ticket or lease.state == WAITING:
            return False
        if receipt.expires != 0 and lease.until <= now:
            return False
        return lease.state == OUT or action != "renew"

    def _is_repeat(self, book: Book, receipt: Receipt) -> bool:
        """Whether this book gave the receipt, and has finished its message and not left it to a timer."""
        if receipt.expires != 0 and receipt.expires <= self._clock.now():
            return False
        if receipt.ticket <= book.after_ticket or not self._leases.tickets.may_have_given(receipt.ticket):
            return False
        return max(book.copied_before, book.queue.first) <= receipt.offset < book.next

    def _change(self, action: str, book: Book, offsets: list[int], until: int) -> Change:
        if action == "ack" or action == "bury":  # Also a repeat, so that its answer waits for the first.
            return LeasesSettled(book.desk.group, book.desk.topic, book.queue_id, offsets)
        return self._leases.moving(book, offsets, until, action != "renew", action != "release")

    def _settle_by_copying(self, settlement: Settlement, receipt: Receipt) -> bool:
        self._journal.require_writable()
        book, action = (
            self._leases.book(settlement.group, settlement.topic, receipt.queue_id),
            settlement.action,
        )
        if book is None:
            return False
        lease = book.leases.get(receipt.offset) or book.copies.get(receipt.offset)
        now = self._leases.clock.now_ms()
        if not self._holds(book, lease, receipt, action, now):
            return False
        if lease is None or lease.state == ACKED:
            return True
        if lease.copy == 0:
            self._bury(book, lease)
        elif (parked := self._copies.parked(lease)) is None:
            return False
        elif action == "ack":
            self._copies.end(book, lease, parked)
        else:
            state, until = OUT if action == "renew" else RETURNED, now + settlement.delay
            attempts = lease.attempts - (action == "release" and lease.state == OUT)
            limit = -1 if action == "bury" else self._limit(settlement)
            self._copies.park(book, lease, parked, state, attempts, until, limit)
        self._free(book)
        return True

    def _free(self, book: Book) -> None:
        if self.on_freed is not None:
            self.on_freed(book.desk.group, book.desk.topic)

    def _limit(self, settlement: Settlement) -> int:
        return self._limit_of(settlement.group) if settlement.max_retries < 0 else settlement.max_retries

    def _limit_of(self, group: str) -> int:
        """Leases, like offsets, can outlive their group."""
        return (self._groups.table.get(group) or GroupConfig(group)).retry_max_times

    def _bury(self, book: Book, lease: Lease) -> None:
        """The dead letter comes first, so a crash in between repeats it and cannot lose it."""
        data = stored(self._store, book, lease.offset)
        if data is not None:
            record = Record(data)
            with giving_up_on(self._store, record):
                self._retries.bury(book.desk.group, record, lease.attempts)
        self._journal.record(LeasesSettled(book.desk.group, book.desk.topic, book.queue_id, [lease.offset]))

    def give_up(self, spent: list[tuple[Book, Lease]], may_fail: bool) -> bool:
        """True if any is gone. One that cannot be made a dead letter just now stays.

        A receive that has leased messages must deliver them, so it passes False for `may_fail`.
        """
        for done, (book, lease) in enumerate(spent):
            behind = [] if lease.key == UNORDERED else book.handed_out_of(lease.key)[1:]
            try:
                self._bury(book, lease)
                if len(behind) > 0:  # They never had their turn.
                    offsets, now = [each.offset for each in behind], self._leases.clock.now_ms()
                    self._journal.record(self._leases.moving(book, offsets, now, True, is_counted=False))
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
        by_book: dict[Book, list[int]] = {}
        for lease, book in list(itertools.islice(expiries.lapsed.items(), MAX_RECEIVED)):
            if book.is_closed:
                del expiries.lapsed[lease]
            else:
                by_book.setdefault(book, []).append(lease.offset)
        try:  # Their timers take over.
            self._journal.record(*[self._leases.copying(book, each, []) for book, each in by_book.items()])
        except Refusal:  # They may be another group's, and must fail no receive.
            return has_more
        for book in by_book:
            self._free(book)
        return has_more or len(expiries.lapsed) > 0

    def tidy(self) -> bool:
        """A step of what time and deletions have left to do. True if there is more."""
        has_more = self._leases.free_dropped()
        has_more |= self.expire(self._leases.clock.now_ms())
        with contextlib.suppress(Refusal, OSError):  # Wake-ups must not wait for it.
            has_more |= self._copies.cancel_orphans()
        return has_more

    def preserve(self, before: int) -> bool:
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

    def preserve_given(self, group: str, topic: str, deliveries: list[Delivery]) -> None:
        """For a receive that comes after `preserve` has been by, and before the segments go."""
        if self._expiring_before <= self._store.log.start:
            return
        with contextlib.suppress(Refusal, OSError):  # The leases are in the log, so the receive stands.
            for queue_id, offset, _, data in deliveries:
                book, record = self._leases.book(group, topic, queue_id), Record(data)
                lease = None if book is None else book.leases.get(offset)
                if book is not None and lease is not None and record.log_offset < self._expiring_before:
                    self._park(book, lease, record)

    def _park(self, book: Book, lease: Lease, record: Record) -> None:
        limit = self._limit_of(book.desk.group)
        self._copies.park(book, lease, record, lease.state, lease.attempts, lease.until, limit)

    def _preserve_all(self, before: int) -> Iterator[bool]:
        for book in self._leases.all():
            yield False
            if len(book.leases) + len(book.copies) == 0 or not self._is_kept(book):
                continue
            kept_from = book.queue.offset_after(before)
            for lease in list(book.copies.values()):
                yield lease.copy < before and self._carry(book, lease)
            for lease in list(book.leases.values()):
                if lease.offset >= kept_from:
                    break
                yield lease.state in (OUT, RETURNED) and self._carry(book, lease)

    def _is_kept(self, book: Book) -> bool:
        return not book.is_closed and book.is_current and book.desk.group in self._groups.table

    def _carry(self, book: Book, lease: Lease) -> bool:
        present = book.leases.get(lease.offset) or book.copies.get(lease.offset)
        if present is not lease or not self._is_kept(book):
            return False
        if lease.copy != 0:
            record = self._copies.parked(lease)
        else:
            data = stored(self._store, book, lease.offset)
            record = None if data is None else Record(data)
        if record is None:
            self._copies.end(book, lease, None)
        else:
            self._park(book, lease, record)
        self._free(book)
        return True

    def overtake(self, queue: Queue) -> Iterator[None]:
        """Run it before `Offsets` reports, which would also count what was acknowledged past the offset."""
        for book in self._leases.books_of(queue):
            yield
            first, cursor = queue.first, book.cursor
            if book.is_closed or book.floor >= first:
                continue
            is_current = book.is_current
            start = max(book.floor, 0 if cursor is None else cursor.missed_before)
            missed = max(first - max(book.ahead, start), 0)
            leases = list(book.leases.values())
            for at in range(0, len(leases), STEP):
                expired = [each for each in leases[at : at + STEP] if each.offset < first]
                if len(expired) == 0 or book.is_closed:
                    break
                missed += sum([each.offset >= start and each.state != ACKED for each in expired])
                # So that a group which has gone takes up no room for good.
                with contextlib.suppress(Refusal):  # Its next receive does the same.
                    self._journal.record(self._leases.cutting(book))
                self._free(book)
                yield
            if cursor is not None and is_current:
                cursor.report_missed(queue, missed)


def _is_buried_by(action: str, lease: Lease, limit: int) -> bool:
    return lease.state != ACKED and (action == "bury" or (action == "retry" and lease.attempts > limit))
