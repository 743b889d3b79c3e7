"""Receiving on lease, which RocketMQ calls pop: any number of consumers share a queue, message by message."""

import itertools
from typing import Final, NamedTuple

from liftmq.broker.attempt_ids import Attempt, AttemptIds
from liftmq.broker.filters import Filter, filter_for
from liftmq.broker.groups import Groups
from liftmq.broker.journal import Change, Journal, LeasesFound
from liftmq.broker.lease_book import OUT, STEP, Book, Desk
from liftmq.broker.lease_opening import Opening
from liftmq.broker.lease_outcomes import LeaseOutcomes
from liftmq.broker.lease_picking import Picking, stored, too_many_leases
from liftmq.broker.leases import Leases, retry_queue_id
from liftmq.broker.offsets import Offsets
from liftmq.broker.pull import MAX_BYTES
from liftmq.broker.pulls import Pulls
from liftmq.broker.topics import Topic, Topics
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.leases import ALL_QUEUES, MAX_INVISIBLE, MAX_RECEIVED, Ask, Delivery, Received
from liftmq.protocol.names import retry_topic
from liftmq.store.store import Store

MAX_ATTEMPT_ID: Final = 128
# Reading the clock costs more than passing a queue that has nothing.
_IDLE_PER_STEP: Final = 256
# With a short filter, this many queues are read however late in a turn it is, so batches stay whole.
_UNTIMED_QUEUES: Final = 8
_SHORT_FILTER: Final = 128


class Look(NamedTuple):
    received: Received
    is_unfinished: bool = False  # It stopped short, so finding nothing does not mean that there is nothing.
    is_cold: bool = False  # More is being loaded from the disk, and its queue is woken then.


class Scan:
    """How far one receive has got in a round of its queues, which may take several turns."""

    __slots__ = ("count", "has_unexamined", "is_at_limit", "is_cold", "left", "position")

    def __init__(self) -> None:
        self.begin(0, 0)

    def begin(self, count: int, position: int) -> None:
        self.count = self.left = count
        self.position = position
        self.has_unexamined = self.is_at_limit = self.is_cold = False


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
        self._pulls = pulls
        self._leases = leases
        self._outcomes = outcomes
        self._journal = journal
        self._opening = Opening(store, offsets, leases, journal)
        self._attempts = AttemptIds()
        self._skipping: dict[Book, None] = {}  # Those that are ahead of the log.

    def filter_of(self, ask: Ask) -> Filter:
        """Refuses an ask that is out of bounds."""
        if not 0 <= ask.max_count <= MAX_RECEIVED:
            raise Refusal(Status.INVALID_PARAMETER, f"a receive takes at most {MAX_RECEIVED} messages")
        if not 0 < ask.invisible <= MAX_INVISIBLE:
            raise Refusal(Status.INVALID_PARAMETER, "the invisible time is from 1 ms to 12 hours")
        if len(ask.attempt_id) > MAX_ATTEMPT_ID:
            raise Refusal(Status.INVALID_PARAMETER, f"an attempt id has at most {MAX_ATTEMPT_ID} characters")
        return filter_for(ask.expression_type, ask.expression, self._allow_sql)

    def look(self, ask: Ask, wanted: Filter, scan: Scan) -> Look:
        """What there is now, as far as the turn's time allows. `PopWaits.receive` also goes on, and waits."""
        self._journal.require_writable()
        config = self._groups.get_for_leases(ask.group, ask.topic)
        self._pulls.readable_queue(ask.group, ask.topic, 0 if ask.queue_id == ALL_QUEUES else ask.queue_id)
        topic = self._topics.get(ask.topic)
        desk = self._leases.desk(ask.group, ask.topic)
        if ask.queue_id == ALL_QUEUES and (0 if desk is None else desk.opened) < topic.read_count:
            if not self._opening.open_some(ask, topic):
                return Look(Received([]), is_unfinished=True)
            desk = self._leases.desk(ask.group, ask.topic)
        now = self._leases.clock.now_ms()
        repeated = self._repeat(ask, desk, now) if ask.attempt_id and desk is not None else None
        if repeated is not None:
            return Look(repeated)
        has_more_expired = self._outcomes.expire(now)
        picking = Picking(
            self._store,
            wanted,
            ask.ordered or config.consume_message_orderly,
            ask.max_count,
            min(ask.max_bytes, MAX_BYTES) if ask.max_bytes > 0 else MAX_BYTES,
            config.retry_max_times if ask.max_retries < 0 else ask.max_retries,
        )
        self._go_round(
            ask, topic, desk, scan, picking, _UNTIMED_QUEUES if wanted.size <= _SHORT_FILTER else 0
        )
        received = self._lease(ask, picking, now)
        self._outcomes.preserve_given(ask.group, ask.topic, received.deliveries)
        has_buried = self._outcomes.give_up(picking.spent, may_fail=len(received.deliveries) == 0)
        scan.has_unexamined |= picking.has_unexamined or has_buried or has_more_expired
        scan.is_at_limit |= picking.is_at_limit
        scan.is_cold |= picking.is_cold
        is_unfinished = scan.left > 0 or scan.has_unexamined
        if scan.is_at_limit and len(picking.deliveries) == 0 and not is_unfinished:
            raise too_many_leases()
        return Look(received, is_unfinished, scan.is_cold)

    def _go_round(
        self, ask: Ask, topic: Topic, desk: Desk | None, scan: Scan, picking: Picking, untimed: int
    ) -> None:
        """The topic's queues and then the retry topic's, each receive beginning one further on."""
        is_all = ask.queue_id == ALL_QUEUES
        own_count = topic.read_count if is_all else 1
        retries = self._topics.find(retry_topic(ask.group)) if ask.with_retry_topic else None
        count = own_count + (0 if retries is None or retries is topic else retries.read_count)
        if scan.left == 0 or scan.count != count:
            if desk is not None:
                desk.turn += 1
            scan.begin(count, 0 if desk is None else desk.turn)
        books, budget = {} if desk is None else desk.books, self._store.budget
        while scan.left > 0:
            index = (scan.position - scan.left) % count
            queue_id = retry_queue_id(index - own_count) if index >= own_count else index
            if not is_all and queue_id >= 0:
                queue_id = ask.queue_id
            scan.left -= 1
            book = books.get(queue_id)
            if book is None or not book.is_current:
                source = retries if retries is not None and queue_id < 0 else topic
                book = self._opening.open(ask, queue_id, source, is_added=is_all or queue_id < 0)
            elif len(book.due) == 0 and book.ahead >= book.queue.visible:
                if scan.left % _IDLE_PER_STEP == 0 and budget.is_spent():
                    return
                continue
            self._pick(book, picking)
            untimed = 0 if picking.has_unexamined else untimed - 1
            if picking.is_full or picking.has_news or (untimed <= 0 and budget.is_spent()):
                return

    def _pick(self, book: Book, picking: Picking) -> None:
        queue = book.queue
        if book.floor < queue.first:
            self._journal.record(self._leases.cutting(book))
            if book.floor < queue.first:
                picking.has_unexamined = True
                return
        if len(book.due) > 0:
            picking.pick_due(book)
        if book.ahead < queue.visible and not picking.is_full:
            limit = self._pulls.hold_back.limit(book.desk.group, queue, book.ahead, picking.is_ordered)
            if book.ahead < limit:
                picking.pick_new(book, limit)
            if book.ahead > book.next:
                self._skipping[book] = None

    def _lease(self, ask: Ask, picking: Picking, now: int) -> Received:
        if ask.max_count == 0 or len(picking.deliveries) == 0:
            self._journal.record(*picking.found)
            return Received([], has_more=len(picking.deliveries) > 0 or picking.has_news)
        leases = self._leases
        ticket, until = leases.tickets.next(now), now + ask.invisible
        given = [leases.giving(book, offsets, ticket, until) for book, offsets in picking.chosen.items()]
        self._journal.record(*picking.found, *given)
        picking.count_delivered()
        if ask.attempt_id:
            by_queue = {book.queue_id: offsets for book, offsets in picking.chosen.items()}
            self._attempts.add(ask, Attempt(ticket, by_queue))
        return Received(picking.deliveries, ticket, leases.clock.to_calendar(until))

    def _repeat(self, ask: Ask, desk: Desk, now: int) -> Received | None:
        """The consumer never got the answer to this attempt, and its leases still last."""
        attempt = self._attempts.find(ask)
        if attempt is None:
            return None
        until = now + ask.invisible
        deliveries: list[Delivery] = []
        changes: list[Change] = []
        for queue_id, offsets in attempt.offsets.items():
            book = desk.books.get(queue_id)
            if book is None or not book.is_current:
                continue
            held: list[int] = []
            for offset in offsets:
                lease = book.leases.get(offset)
                if lease and lease.ticket == attempt.ticket and lease.state == OUT and lease.until > now:
                    record = stored(self._store, book, offset)
                    if record is not None:
                        deliveries.append(Delivery(queue_id, offset, lease.attempts, record))
                        held.append(offset)
            if len(held) > 0:
                changes.append(self._leases.moving(book, held, until))
        if len(deliveries) == 0:
            return None
        if ask.max_count == 0:
            return Received([], has_more=True)
        self._journal.record(*changes)
        return Received(deliveries, attempt.ticket, self._leases.clock.to_calendar(until))

    def tidy(self) -> bool:
        return self._outcomes.tidy()

    def save_skipped(self) -> bool:
        """What filters rule out reaches the log now and then, not for each message. True if there is more."""
        books = list(itertools.islice(self._skipping, STEP))
        self._journal.record(
            *[
                LeasesFound(
                    book.desk.group, book.desk.topic, book.queue_id, book.next, book.ahead, [], [], []
                )
                for book in books
                if book.ahead > book.next and not book.is_closed
            ]
        )
        for book in books:
            del self._skipping[book]
        return len(self._skipping) > 0
