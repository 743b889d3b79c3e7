"""Opens a group's books, and decides where in each queue it starts."""

from typing import Final

from liftmq.broker.consume.pop.queues import PopQueue
from liftmq.broker.consume.pop.state import PopState, retry_queue_id
from liftmq.broker.core.journal import Change, Journal, PopQueueOpened
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.broker.metadata.topics import Topic
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import EARLIEST, EARLIEST_IF_YOUNG, PopRequest
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

MAX_BOOKS: Final = 1_000_000
_OPENED_PER_STEP: Final = 1024


class QueueOpener:
    def __init__(self, store: Store, offsets: ConsumerOffsets, leases: PopState, journal: Journal) -> None:
        self._store = store
        self._offsets = offsets
        self._leases = leases
        self._journal = journal

    def open_some(self, ask: PopRequest, topic: Topic) -> bool:
        """Of all the topic's queues. True once each has been opened.

        A new group starts them all as of the moment of its first ask, however many turns that takes. A queue
        that appears after the group has met the topic is read from its first message.
        """
        pop_topic = self._leases.pop_topic(ask.group, ask.topic)
        queue_id, arrival = (0, None) if pop_topic is None else (pop_topic.opened, pop_topic.arrival)
        if arrival is None and not self._has_met(ask):
            arrival = (ask.start, self._store.high_watermark)
        end = min(queue_id + _OPENED_PER_STEP, topic.read_count)
        changes: list[Change] = []
        while queue_id < end:
            if pop_topic is None or queue_id not in pop_topic.pop_queues:
                self._require_room(ask, len(changes))
                start = self._start(ask, topic.queue(queue_id), *(arrival or (EARLIEST, 0)))
                changes.append(self._opened(ask, queue_id, start))
            queue_id += 1
            if self._store.budget.is_spent():
                break
        self._journal.record(*changes)
        pop_topic = self._leases.pop_topic(ask.group, ask.topic)
        assert pop_topic is not None
        is_done = queue_id >= topic.read_count
        pop_topic.opened, pop_topic.arrival = queue_id, None if is_done else arrival
        return is_done

    def open(self, ask: PopRequest, queue_id: int, topic: Topic, is_added: bool) -> PopQueue:
        """One queue of the topic, or with a negative id, of the retry topic."""
        if self._leases.pop_queue(ask.group, ask.topic, queue_id) is None:
            self._require_room(ask, 0)
        queue = topic.queue(retry_queue_id(queue_id) if queue_id < 0 else queue_id)
        start = self._start(ask, queue, EARLIEST if is_added else ask.start, self._store.high_watermark)
        self._journal.record(self._opened(ask, queue_id, start))
        pop_queue = self._leases.pop_queue(ask.group, ask.topic, queue_id)
        assert pop_queue is not None
        return pop_queue

    def _opened(self, ask: PopRequest, queue_id: int, start: int) -> Change:
        after_ticket = self._leases.pop_ids.last
        return PopQueueOpened(ask.group, ask.topic, queue_id, start, is_fresh=True, after_pop_id=after_ticket)

    def _require_room(self, ask: PopRequest, pending: int) -> None:
        own, total = self._leases.share_of(ask.group).pop_queues, self._leases.usage.pop_queues
        if own + pending >= MAX_BOOKS // 2 or total + pending >= MAX_BOOKS:
            raise Refusal(
                Status.ILLEGAL_OPERATION,
                f"a group receives at most {MAX_BOOKS // 2} queues on lease, and all groups {MAX_BOOKS}",
            )

    def _has_met(self, ask: PopRequest) -> bool:
        cursors = self._offsets.table.get(ask.topic, {}).get(ask.group, {})
        return any(each.committed >= 0 for each in cursors.values())

    def _start(self, ask: PopRequest, queue: ConsumeQueue, setting: int, high_watermark: int) -> int:
        """`stable` is where the log's visible part ended when the group asked."""
        committed = self._offsets.cursor(ask.group, queue.topic, queue.queue_id).committed
        if committed >= 0:
            return min(max(committed, queue.first), queue.visible)
        if self._offsets.has_outlived(ask.group, queue.topic):
            return queue.first
        if setting >= 0:
            return self._store.offset_at_time(queue, setting)
        if setting == EARLIEST_IF_YOUNG and self._offsets.starting_point(ask.group, queue, True) is not None:
            return queue.first
        has_grown = high_watermark < self._store.high_watermark and queue.visible > queue.first
        if has_grown and queue.entry(queue.visible - 1)[0] >= high_watermark:
            return queue.offset_after(high_watermark)
        return queue.visible
