"""Receiving on lease, which RocketMQ calls pop: any number of consumers share a queue, message by message."""

import itertools
from typing import Final, NamedTuple

from liftmq.broker.consume.pop.acks import PopAcks
from liftmq.broker.consume.pop.attempt_ids import Attempt, AttemptIds
from liftmq.broker.consume.pop.opening import QueueOpener
from liftmq.broker.consume.pop.picker import Picker, stored, too_many_leases
from liftmq.broker.consume.pop.queues import IN_FLIGHT, STEP, PopQueue, PopTopic
from liftmq.broker.consume.pop.state import PopState, retry_queue_id
from liftmq.broker.consume.pull import MAX_BYTES
from liftmq.broker.consume.pulls import Pulls
from liftmq.broker.core.journal import Change, Journal, MessagesFound
from liftmq.broker.filter.filters import Filter, filter_for
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.broker.metadata.topics import Topic, Topics
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import (
    ALL_QUEUES,
    MAX_INVISIBLE_MS,
    MAX_POPPED,
    PoppedMessage,
    PopRequest,
    PopResult,
)
from liftmq.protocol.names import retry_topic
from liftmq.store.store import Store

MAX_ATTEMPT_ID: Final = 128
# Reading the clock costs more than passing a queue that has nothing.
_IDLE_PER_STEP: Final = 256
# With a short filter, this many queues are read however late in a turn it is, so batches stay whole.
_UNTIMED_QUEUES: Final = 8
_SHORT_FILTER: Final = 128


class Look(NamedTuple):
    received: PopResult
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
        offsets: ConsumerOffsets,
        pulls: Pulls,
        leases: PopState,
        outcomes: PopAcks,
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
        self._opening = QueueOpener(store, offsets, leases, journal)
        self._attempts = AttemptIds()
        self._skipping: dict[PopQueue, None] = {}  # Those that are ahead of the log.

    def filter_of(self, ask: PopRequest) -> Filter:
        """Refuses an ask that is out of bounds."""
        if not 0 <= ask.max_count <= MAX_POPPED:
            raise Refusal(Status.INVALID_PARAMETER, f"a receive takes at most {MAX_POPPED} messages")
        if not 0 < ask.invisible_ms <= MAX_INVISIBLE_MS:
            raise Refusal(Status.INVALID_PARAMETER, "the invisible time is from 1 ms to 12 hours")
        if len(ask.attempt_id) > MAX_ATTEMPT_ID:
            raise Refusal(Status.INVALID_PARAMETER, f"an attempt id has at most {MAX_ATTEMPT_ID} characters")
        return filter_for(ask.expression_type, ask.expression, self._allow_sql)

    def look(self, ask: PopRequest, wanted: Filter, scan: Scan) -> Look:
        """What there is now, as far as the turn's time allows. `PopWaits.receive` also goes on, and waits."""
        self._journal.require_writable()
        config = self._groups.get_for_pop(ask.group, ask.topic)
        self._pulls.readable_queue(ask.group, ask.topic, 0 if ask.queue_id == ALL_QUEUES else ask.queue_id)
        topic = self._topics.get(ask.topic)
        pop_topic = self._leases.pop_topic(ask.group, ask.topic)
        if ask.queue_id == ALL_QUEUES and (0 if pop_topic is None else pop_topic.opened) < topic.read_count:
            if not self._opening.open_some(ask, topic):
                return Look(PopResult([]), is_unfinished=True)
            pop_topic = self._leases.pop_topic(ask.group, ask.topic)
        now = self._leases.clock.now_ms()
        repeated = self._repeat(ask, pop_topic, now) if ask.attempt_id and pop_topic is not None else None
        if repeated is not None:
            return Look(repeated)
        has_more_expired = self._outcomes.expire(now)
        picking = Picker(
            self._store,
            wanted,
            ask.ordered or config.consume_message_orderly,
            ask.max_count,
            min(ask.max_bytes, MAX_BYTES) if ask.max_bytes > 0 else MAX_BYTES,
            config.retry_max_times if ask.max_retries < 0 else ask.max_retries,
        )
        self._go_round(
            ask, topic, pop_topic, scan, picking, _UNTIMED_QUEUES if wanted.size <= _SHORT_FILTER else 0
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
        self,
        ask: PopRequest,
        topic: Topic,
        pop_topic: PopTopic | None,
        scan: Scan,
        picking: Picker,
        untimed: int,
    ) -> None:
        """The topic's queues and then the retry topic's, each receive beginning one further on."""
        is_all = ask.queue_id == ALL_QUEUES
        own_count = topic.read_count if is_all else 1
        retries = self._topics.find(retry_topic(ask.group)) if ask.with_retry_topic else None
        count = own_count + (0 if retries is None or retries is topic else retries.read_count)
        if scan.left == 0 or scan.count != count:
            if pop_topic is not None:
                pop_topic.turn += 1
            scan.begin(count, 0 if pop_topic is None else pop_topic.turn)
        pop_queues, budget = {} if pop_topic is None else pop_topic.pop_queues, self._store.budget
        while scan.left > 0:
            index = (scan.position - scan.left) % count
            queue_id = retry_queue_id(index - own_count) if index >= own_count else index
            if not is_all and queue_id >= 0:
                queue_id = ask.queue_id
            scan.left -= 1
            pop_queue = pop_queues.get(queue_id)
            if pop_queue is None or not pop_queue.is_current:
                source = retries if retries is not None and queue_id < 0 else topic
                pop_queue = self._opening.open(ask, queue_id, source, is_added=is_all or queue_id < 0)
            elif len(pop_queue.due) == 0 and pop_queue.scanned_offset >= pop_queue.queue.visible:
                if scan.left % _IDLE_PER_STEP == 0 and budget.is_spent():
                    return
                continue
            self._pick(pop_queue, picking)
            untimed = 0 if picking.has_unexamined else untimed - 1
            if picking.is_full or picking.has_news or (untimed <= 0 and budget.is_spent()):
                return

    def _pick(self, pop_queue: PopQueue, picking: Picker) -> None:
        queue = pop_queue.queue
        if pop_queue.first_unfinished < queue.first:
            self._journal.record(self._leases.cutting(pop_queue))
            if pop_queue.first_unfinished < queue.first:
                picking.has_unexamined = True
                return
        if len(pop_queue.due) > 0:
            picking.pick_due(pop_queue)
        if pop_queue.scanned_offset < queue.visible and not picking.is_full:
            limit = self._pulls.barrier.limit(
                pop_queue.pop_topic.group, queue, pop_queue.scanned_offset, picking.is_ordered
            )
            if pop_queue.scanned_offset < limit:
                picking.pick_new(pop_queue, limit)
            if pop_queue.scanned_offset > pop_queue.next:
                self._skipping[pop_queue] = None

    def _lease(self, ask: PopRequest, picking: Picker, now: int) -> PopResult:
        if ask.is_probe or len(picking.deliveries) == 0:
            self._journal.record(*picking.found)
            return PopResult([], has_more=len(picking.deliveries) > 0 or picking.has_news)
        leases = self._leases
        ticket, until = leases.pop_ids.next(now), now + ask.invisible_ms
        given = [
            leases.giving(pop_queue, offsets, ticket, until) for pop_queue, offsets in picking.chosen.items()
        ]
        self._journal.record(*picking.found, *given)
        picking.count_delivered()
        if ask.attempt_id:
            by_queue = {pop_queue.queue_id: offsets for pop_queue, offsets in picking.chosen.items()}
            self._attempts.add(ask, Attempt(ticket, by_queue))
        return PopResult(picking.deliveries, ticket, leases.clock.to_calendar(until))

    def _repeat(self, ask: PopRequest, pop_topic: PopTopic, now: int) -> PopResult | None:
        """The consumer never got the answer to this attempt, and its leases still last."""
        attempt = self._attempts.find(ask)
        if attempt is None:
            return None
        until = now + ask.invisible_ms
        deliveries: list[PoppedMessage] = []
        changes: list[Change] = []
        for queue_id, offsets in attempt.offsets.items():
            pop_queue = pop_topic.pop_queues.get(queue_id)
            if pop_queue is None or not pop_queue.is_current:
                continue
            held: list[int] = []
            for offset in offsets:
                lease = pop_queue.leases.get(offset)
                if (
                    lease
                    and lease.ticket == attempt.ticket
                    and lease.state == IN_FLIGHT
                    and lease.until > now
                ):
                    record = stored(self._store, pop_queue, offset)
                    if record is not None:
                        deliveries.append(PoppedMessage(queue_id, offset, lease.attempts, record))
                        held.append(offset)
            if len(held) > 0:
                changes.append(self._leases.moving(pop_queue, held, until))
        if len(deliveries) == 0:
            return None
        if ask.is_probe:
            return PopResult([], has_more=True)
        self._journal.record(*changes)
        return PopResult(deliveries, attempt.ticket, self._leases.clock.to_calendar(until))

    def tidy(self) -> bool:
        return self._outcomes.tidy()

    def save_skipped(self) -> bool:
        """What filters rule out reaches the log now and then, not for each message. True if there is more."""
        pop_queues = list(itertools.islice(self._skipping, STEP))
        self._journal.record(
            *[
                MessagesFound(
                    pop_queue.pop_topic.group,
                    pop_queue.pop_topic.topic,
                    pop_queue.queue_id,
                    pop_queue.next,
                    pop_queue.scanned_offset,
                    [],
                    [],
                    [],
                )
                for pop_queue in pop_queues
                if pop_queue.scanned_offset > pop_queue.next and not pop_queue.is_closed
            ]
        )
        for pop_queue in pop_queues:
            del self._skipping[pop_queue]
        return len(self._skipping) > 0
