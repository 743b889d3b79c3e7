"""Every group's leases, as they follow from the log."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from liftmq.broker import journal
from liftmq.broker.lease_book import STEP, Book, Desk, Expiries, Lease, Tally, lease_from, rows_of, voided_of
from liftmq.broker.lease_clock import LeaseClock, Tickets
from liftmq.broker.offsets import Offsets
from liftmq.clock import Clock
from liftmq.protocol.names import RETRY_PREFIX, retry_topic
from liftmq.store.queues import Queue
from liftmq.store.store import Store

_ROWS_PER_CHANGE: Final = 48  # So that a change fits the smallest segment.
_BOOKS_PER_STEP: Final = 256

log = logging.getLogger(__name__)


def retry_queue_id(queue_id: int) -> int:
    """From an id in the group's retry topic to the one that receipts carry, and back."""
    return -2 - queue_id


@dataclass(frozen=True, slots=True)
class LeaseCounts:
    floor: int  # The first offset that is unfinished.
    next: int  # The first offset that the group has not looked at.
    unfinished: int  # Before `next`: those in flight, retrying, and behind another of their message group.
    in_flight: int
    retrying: int


class Leases:
    """Owns the books, and applies the journal's changes to them. No call here goes through all the leases."""

    def __init__(self, store: Store, offsets: Offsets, clock: Clock) -> None:
        self.table: dict[str, dict[str, Desk]] = {}  # By topic and group. Closed ones stay for a moment.
        self.tally = Tally()
        self.expiries = Expiries(self.tally)
        self.clock = LeaseClock(store, clock)
        self.tickets = Tickets()
        self.orphans: deque[int] = deque()  # The log offsets of copies whose topic or group is deleted.
        self._store = store
        self._offsets = offsets
        self._by_group: dict[str, dict[str, Desk]] = {}  # The same desks, by group and topic.
        self._shares: dict[str, Tally] = {}
        # Closed desks leave the tables and the tallies a few at a time, and then their books are freed.
        self._closed: deque[Desk] = deque()
        self._unlisted: deque[Desk] = deque()

    def desk(self, group: str, topic: str) -> Desk | None:
        desks = self.table.get(topic)
        desk = None if desks is None else desks.get(group)
        return None if desk is None or desk.is_closed else desk

    def book(self, group: str, topic: str, queue_id: int) -> Book | None:
        desk = self.desk(group, topic)
        return None if desk is None else desk.books.get(queue_id)

    def share_of(self, group: str) -> Tally:
        return self._shares.get(group) or Tally()

    def all(self) -> Iterator[Book]:
        """The tables may change meanwhile, so a book may have been closed."""
        for desks in list(self.table.values()):
            for desk in list(desks.values()):
                yield from list(desk.books.values())

    def books_of(self, queue: Queue, group: str | None = None) -> list[Book]:
        """A queue of a retry topic has one for each topic that the group receives."""
        if group is None:
            found = [desk.books.get(queue.queue_id) for desk in self.table.get(queue.topic, {}).values()]
        else:
            found = [self.book(group, queue.topic, queue.queue_id)]
        owner = queue.topic.removeprefix(RETRY_PREFIX)
        if owner != queue.topic and group in (None, owner):
            queue_id = retry_queue_id(queue.queue_id)
            found += [desk.books.get(queue_id) for desk in self._by_group.get(owner, {}).values()]
        return [book for book in found if book is not None and not book.desk.is_closed]

    def counts(self, group: str, queue: Queue) -> LeaseCounts | None:
        """None unless the group receives this queue on lease."""
        books = [book for book in self.books_of(queue, group) if book.is_current]
        if not books:
            return None
        self.expiries.collect(self.clock.now_ms())
        first = queue.first
        unfinished = in_flight = retrying = 0
        for book in books:
            if book.next > first:
                unfinished += len(book.leases) - book.acked
                in_flight += book.in_flight
                retrying += book.tried - book.in_flight
        floor = min(book.floor if book.leases else book.ahead for book in books)
        ahead = min(book.ahead for book in books)
        return LeaseCounts(max(floor, first), max(ahead, first), unfinished, in_flight, retrying)

    def giving(self, book: Book, offsets: list[int], ticket: int, until: int) -> journal.Change:
        desk, set_back_ms = book.desk, self.clock.set_back_ms
        until, at_ms = until - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.LeasesGiven(
            desk.group, desk.topic, book.queue_id, offsets, ticket, until, at_ms, set_back_ms
        )

    def moving(
        self, book: Book, offsets: list[int], until: int, is_returned: bool = False, is_counted: bool = True
    ) -> journal.Change:
        desk, set_back_ms = book.desk, self.clock.set_back_ms
        until, at_ms = until - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.LeasesMoved(
            desk.group, desk.topic, book.queue_id, offsets, until, is_returned, is_counted, at_ms, set_back_ms
        )

    def copying(self, book: Book, settled: list[int], copies: list[Lease]) -> journal.Change:
        set_back_ms = self.clock.set_back_ms
        rows = [(*row, each.copy) for row, each in zip(rows_of(copies, set_back_ms), copies, strict=True)]
        desk = book.desk
        return journal.LeasesSettled(desk.group, desk.topic, book.queue_id, settled, rows, set_back_ms)

    def cutting(self, book: Book) -> journal.LeasesCut:
        """One step towards what retention has left of the queue."""
        first = book.queue.first
        expired = book.leases_before(first, STEP + 1)
        until = expired[STEP].offset if len(expired) > STEP else first
        return journal.LeasesCut(book.desk.group, book.desk.topic, book.queue_id, until)

    def apply(self, change: journal.LeaseChange) -> None:
        book, clock = self.book(change.group, change.topic, change.queue_id), self.clock
        if isinstance(change, journal.LeasesGiven):
            clock.follow(change.at_ms, change.set_back_ms)
            self.tickets.follow(change.ticket)
            if book is not None:
                book.hand_out(
                    change.offsets,
                    change.ticket,
                    clock.from_record(change.until, change.at_ms, change.set_back_ms),
                )
        elif isinstance(change, journal.LeasesOpened):
            if book is None or change.is_fresh or _is_partial(book, change):
                self._open(change)
        elif book is None:  # Its opening has expired, and a restatement follows.
            return
        elif isinstance(change, journal.LeasesSettled):
            book.settle(change.offsets)
            for row in change.copies:
                clock.follow(0, change.set_back_ms)
                lease = lease_from(row[:6], change.set_back_ms)
                lease.copy = row[6]
                book.add_copy(lease)
        elif isinstance(change, journal.LeasesFound):
            if change.start == book.next:
                book.add_found(change.end, change.offsets, change.keys, change.attempts)
            else:
                log.error(
                    "a record of group %s's leases in queue %s is lost: it resumes from offset %d",
                    *(change.group, book.queue.name, book.floor),
                )
                self._close(book)
        elif isinstance(change, journal.LeasesMoved):
            clock.follow(change.at_ms, change.set_back_ms)
            until = clock.from_record(change.until, change.at_ms, change.set_back_ms)
            book.move(change.offsets, until, change.is_returned, change.is_counted)
        elif isinstance(change, journal.LeasesCut):
            book.cut(change.first)
        else:
            clock.follow(0, change.set_back_ms)
            book.restore(change.rows, change.voided, change.set_back_ms)
            self.tickets.follow(max([row[4] for row in change.rows], default=0))

    def _open(self, change: journal.LeasesOpened) -> None:
        group, topic, queue_id = change.group, change.topic, change.queue_id
        desk = self.desk(group, topic) or self._add_desk(group, topic)
        if queue_id < 0:
            queue, cursor = self._store.queues.get(retry_topic(group), retry_queue_id(queue_id)), None
        else:
            if change.is_fresh:
                self._offsets.apply(journal.OffsetSet(group, topic, queue_id, change.next))
            queue, cursor = (
                self._store.queues.get(topic, queue_id),
                self._offsets.find(group, topic, queue_id),
            )
        if queue_id in desk.books:
            self._remove(desk.books[queue_id])
        desk.books[queue_id] = Book(desk, queue_id, queue, cursor, change.next, change.after_ticket)
        desk.count_books(1)

    def _add_desk(self, group: str, topic: str) -> Desk:
        desk = Desk(group, topic, self._shares.setdefault(group, Tally()), self.tally, self.expiries)
        self.table.setdefault(topic, {})[group] = self._by_group.setdefault(group, {})[topic] = desk
        return desk

    def _remove(self, book: Book) -> None:
        desk = book.desk
        del desk.books[book.queue_id]
        desk.count(-len(book.leases) - len(book.copies))
        desk.count_books(-1)
        desk.copy_count -= len(book.copies)
        self._forget_copies(book)

    def _forget_copies(self, book: Book) -> None:
        for lease in book.copies.values():
            self.expiries.lapsed.pop(lease, None)
            if book.desk.is_deleted and self._store.read_only is None:
                self.orphans.append(lease.copy)

    def _close(self, book: Book) -> None:
        self._remove(book)
        if not book.desk.books:
            self._drop([book.desk], is_deleted=False)

    def _drop(self, desks: Iterable[Desk], is_deleted: bool) -> None:
        for desk in desks:
            if not desk.is_closed:
                desk.is_closed, desk.is_deleted = True, is_deleted
                self._closed.append(desk)
        self.free_dropped()

    def free_dropped(self) -> bool:
        """True if there is more."""
        for _ in range(min(len(self._closed), _BOOKS_PER_STEP)):
            self._unlist(self._closed.popleft())
        quota = _BOOKS_PER_STEP
        while self._unlisted and quota > 0:
            books = self._unlisted[0].books
            quota -= 1
            if books:
                book = books.popitem()[1]
                quota -= len(book.leases) // 16
                self._forget_copies(book)
            else:
                self._unlisted.popleft()
        return len(self._closed) + len(self._unlisted) > 0

    def _unlist(self, desk: Desk) -> None:
        desk.count(-desk.size)
        desk.count_books(-len(desk.books))
        self._unlisted.append(desk)
        if self.table[desk.topic][desk.group] is desk:  # Otherwise a new one has taken its place.
            del self.table[desk.topic][desk.group], self._by_group[desk.group][desk.topic]
            if not self.table[desk.topic]:
                del self.table[desk.topic]
            if not self._by_group[desk.group]:
                del self._by_group[desk.group], self._shares[desk.group]

    def apply_reset(self, change: journal.OffsetSet) -> None:
        queue = self._store.queues.find(change.topic, change.queue_id)
        for book in self.books_of(queue, change.group) if queue is not None else ():
            self._close(book)

    def drop_topic(self, topic: str) -> None:
        self._drop(self.table.get(topic, {}).values(), is_deleted=True)
        if topic.startswith(RETRY_PREFIX):
            for desk in list(self._by_group.get(topic.removeprefix(RETRY_PREFIX), {}).values()):
                for book in [each for each in desk.books.values() if each.queue_id < 0]:
                    if not book.is_closed:
                        self._close(book)

    def drop_group(self, group: str) -> None:
        self._drop(self._by_group.get(group, {}).values(), is_deleted=True)

    def clock_state(self) -> list[journal.Change]:
        """The last ticket and the lease time, which outlast the books, as a receive of nothing by nobody."""
        clock, ticket = self.clock, self.tickets.last
        if ticket == 0:
            return []
        at_ms = clock.to_calendar(clock.latest_ms)
        return [journal.LeasesGiven("", "", 0, [], ticket, 0, at_ms=at_ms, set_back_ms=clock.set_back_ms)]

    def state_of(self, group: str, topic: str, queue_id: int) -> Iterator[journal.Change]:
        """None of it undoes anything, so a restatement that a crash cuts short does no harm."""
        book, set_back_ms = self.book(group, topic, queue_id), self.clock.set_back_ms
        if book is None:
            return
        yield journal.LeasesOpened(
            group, topic, queue_id, book.next, False, count=len(book.leases), after_ticket=book.after_ticket
        )
        leases, copies = iter(book.leases.values()), iter(book.copies.values())
        while some := list(itertools.islice(leases, _ROWS_PER_CHANGE)):
            rows = rows_of(some, set_back_ms)
            yield journal.LeasesStated(group, topic, queue_id, rows, set_back_ms, voided_of(some))
        while some := list(itertools.islice(copies, _ROWS_PER_CHANGE)):
            yield self.copying(book, [], some)

    def state(self) -> list[journal.Change]:
        changes = self.clock_state()
        for book in self.all():
            changes += self.state_of(book.desk.group, book.desk.topic, book.queue_id)
        return changes


def _is_partial(book: Book, restated: journal.LeasesOpened) -> bool:
    """It was opened by a restatement that lost its end to a crash, or its start to retention."""
    return len(book.leases) < restated.count or (book.cursor is None and book.queue_id >= 0)
