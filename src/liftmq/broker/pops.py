"""Receiving on lease, which RocketMQ calls pop: any number of consumers share a queue, message by message."""

from typing import Final, NamedTuple

from liftmq.broker.filters import Filter, filter_for
from liftmq.broker.groups import Groups
from liftmq.broker.journal import Change, Journal, LeasesCut, LeasesFound, LeasesMoved, LeasesOpened
from liftmq.broker.lease_book import OUT, Book, Desk
from liftmq.broker.lease_outcomes import LeaseOutcomes
from liftmq.broker.lease_picking import MAX_LEASES, MAX_LEASES_PER_DESK, Picking, stored
from liftmq.broker.leases import Leases, retry_queue_id
from liftmq.broker.offsets import Offsets
from liftmq.broker.pull import MAX_BYTES
from liftmq.broker.pulls import Pulls
from liftmq.broker.topics import Topic, Topics
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.leases import (
    ALL_QUEUES,
    EARLIEST_IF_YOUNG,
    MAX_INVISIBLE,
    MAX_RECEIVED,
    TICKETS_PER_MILLI,
    Ask,
    Delivery,
    Received,
)
from liftmq.protocol.names import retry_topic
from liftmq.store.queues import Queue
from liftmq.store.store import Store

MAX_ATTEMPT_IDS: Final = 10_000
MAX_ATTEMPT_ID: Final = 128


class Look(NamedTuple):
    received: Received
    has_unexamined: bool = False  # It stopped short, so another look could find more.
    is_cold: bool = False  # More is being loaded from the disk, and its queue is woken then.


class Pops:
    def __init__(
        self,
        settings: BrokerSettings,
        store: Store,
        topics: Topics,
        groups: Groups,
        offsets: Offsets,
        pulls: Pulls,
        leases: Leases,
        outcomes: LeaseOutcomes,
        journal: Journal,
        clock: Clock,
    ) -> None:
        self._allow_sql = settings.enable_property_filter
        self._store = store
        self._topics = topics
        self._groups = groups
        self._offsets = offsets
        self._pulls = pulls
        self._leases = leases
        self._outcomes = outcomes
        self._journal = journal
        self._clock = clock
        self._skipping: dict[Book, None] = {}  # Those that are ahead of the log.
        # By group, topic and attempt id: the ticket, and the offsets in each queue.
        self._attempts: dict[tuple[str, str, str], tuple[int, dict[int, list[int]]]] = {}

    def filter_of(self, ask: Ask) -> Filter:
        """Refuses an ask that is out of bounds."""
        if not 0 <= ask.max_count <= MAX_RECEIVED:
            raise Refusal(Status.INVALID_PARAMETER, f"a receive takes at most {MAX_RECEIVED} messages")
        if not 0 < ask.invisible <= MAX_INVISIBLE:
            raise Refusal(Status.INVALID_PARAMETER, "the invisible time is from 1 ms to 12 hours")
        if len(ask.attempt_id) > MAX_ATTEMPT_ID:
            raise Refusal(Status.INVALID_PARAMETER, f"an attempt id has at most {MAX_ATTEMPT_ID} characters")
        return filter_for(ask.expression_type, ask.expression, self._allow_sql)

    def look(self, ask: Ask, wanted: Filter) -> Look:
        """What there is now. `PopWaits.receive` also waits."""
        self._journal.require_writable()
        queue_id = 0 if ask.queue_id == ALL_QUEUES else ask.queue_id
        config = self._groups.get_for_leases(ask.group, ask.topic)
        self._pulls.readable_queue(ask.group, ask.topic, queue_id)
        books = self._books(ask, self._topics.get(ask.topic))
        if len(books) == 0:
            return Look(Received([]))
        desk, now = books[0].desk, self._clock.now()
        repeated = self._repeat(ask, desk, now) if ask.attempt_id else None
        if repeated is not None:
            return Look(repeated)
        is_ordered = ask.ordered or config.consume_message_orderly
        picking = Picking(
            self._store,
            wanted,
            is_ordered,
            ask.max_count,
            min(ask.max_bytes, MAX_BYTES) if ask.max_bytes > 0 else MAX_BYTES,
            config.retry_max_times if ask.max_retries < 0 else ask.max_retries,
        )
        desk.collect(now)
        desk.turn = (desk.turn + 1) % len(books)
        for book in books[desk.turn :] + books[: desk.turn]:
            if len(book.due) > 0:
                picking.pick_due(book, now)
            if book.ahead < book.queue.visible and not picking.is_full:
                limit = self._pulls.hold_back.limit(ask.group, book.queue, book.ahead, is_ordered)
                if book.ahead < limit:
                    picking.pick_new(book, limit)
                if book.ahead > book.next:
                    self._skipping[book] = None
            if picking.is_full or picking.has_news:
                break
        received = self._lease(ask, picking, now)
        has_buried = self._outcomes.give_up(picking.spent)
        if picking.is_at_limit and len(picking.deliveries) == 0 and not has_buried:
            raise Refusal(
                Status.FLOW_CONTROL,
                f"too many messages are unacknowledged: a group has at most {MAX_LEASES_PER_DESK} "
                f"in a topic, and a broker {MAX_LEASES}",
            )
        return Look(received, picking.has_unexamined or has_buried, picking.is_cold)

    def _lease(self, ask: Ask, picking: Picking, now: int) -> Received:
        if ask.max_count == 0 or len(picking.deliveries) == 0:
            self._journal.record(*picking.found)
            return Received([], has_more=len(picking.deliveries) > 0 or picking.has_news)
        ticket = max(now * TICKETS_PER_MILLI, self._leases.tally.last_ticket + 1)
        until = now + ask.invisible
        self._journal.record(*picking.found, *picking.given(ticket, until))
        picking.count_delivered()
        if ask.attempt_id:
            if len(self._attempts) >= MAX_ATTEMPT_IDS:
                del self._attempts[next(iter(self._attempts))]
            self._attempts[ask.group, ask.topic, ask.attempt_id] = (ticket, picking.offsets())
        return Received(picking.deliveries, ticket, until)

    def _repeat(self, ask: Ask, desk: Desk, now: int) -> Received | None:
        """The consumer never got the answer to this attempt."""
        ticket, by_queue = self._attempts.get((ask.group, ask.topic, ask.attempt_id), (0, {}))
        until = now + ask.invisible
        deliveries: list[Delivery] = []
        changes: list[Change] = []
        for queue_id, offsets in by_queue.items():
            book = desk.books.get(queue_id)
            if book is None:
                continue
            held: list[int] = []
            for offset in offsets:
                lease = book.leases.get(offset)
                if lease is not None and lease.ticket == ticket and lease.state == OUT:
                    record = stored(self._store, book, offset)
                    if record is not None:
                        deliveries.append(Delivery(queue_id, offset, lease.attempts, record))
                        held.append(offset)
            if len(held) > 0:
                changes.append(LeasesMoved(ask.group, ask.topic, queue_id, held, until))
        if len(deliveries) == 0:
            return None
        if ask.max_count == 0:
            return Received([], has_more=True)
        self._journal.record(*changes)
        return Received(deliveries, ticket, until)

    def _books(self, ask: Ask, topic: Topic) -> list[Book]:
        """Each is opened first if it has to be, and cut to what retention has left."""
        ids = list(range(topic.read_count)) if ask.queue_id == ALL_QUEUES else [ask.queue_id]
        retries = self._topics.find(retry_topic(ask.group)) if ask.with_retry_topic else None
        if retries is not None and retries is not topic:
            ids += [retry_queue_id(each) for each in range(retries.read_count)]
        desk = self._leases.desk(ask.group, ask.topic)
        changes: list[Change] = []
        for queue_id in ids:
            book = None if desk is None else desk.books.get(queue_id)
            if book is None or not book.is_current:
                if retries is not None and queue_id < 0:
                    start = self._start(ask, retries.queue(retry_queue_id(queue_id)), is_retry=True)
                else:
                    start = self._start(ask, topic.queue(queue_id), is_retry=False)
                changes.append(LeasesOpened(ask.group, ask.topic, queue_id, start, is_fresh=True))
            elif book.floor < book.queue.first:
                changes.append(LeasesCut(ask.group, ask.topic, queue_id, book.queue.first))
        if len(changes) > 0:
            self._journal.record(*changes)
            desk = self._leases.desk(ask.group, ask.topic)
        return [] if desk is None else [desk.books[queue_id] for queue_id in ids]

    def _start(self, ask: Ask, queue: Queue, is_retry: bool) -> int:
        """A queue that appears after the group has met the topic is read from its first message."""
        committed = self._offsets.cursor(ask.group, queue.topic, queue.queue_id).committed
        if committed >= 0:
            return min(max(committed, queue.first), queue.visible)
        cursors = self._offsets.table[queue.topic][ask.group].values()
        if is_retry or (ask.queue_id == ALL_QUEUES and any(each.committed >= 0 for each in cursors)):
            return queue.first
        if ask.start == EARLIEST_IF_YOUNG:
            return queue.visible if self._offsets.starting_point(ask.group, queue, True) is None else 0
        return queue.visible if ask.start < 0 else self._store.offset_at_time(queue, ask.start)

    def save_skipped(self) -> None:
        """What filters rule out reaches the log now and then, and not once for each message."""
        self._journal.record(
            *[
                LeasesFound(
                    book.desk.group, book.desk.topic, book.queue_id, book.next, book.ahead, [], [], []
                )
                for book in self._skipping
                if book.ahead > book.next and book.desk.books.get(book.queue_id) is book
            ]
        )
        self._skipping.clear()
