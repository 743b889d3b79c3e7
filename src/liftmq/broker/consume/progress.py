"""How far a group has got in its topics, for operators. Nothing here changes anything."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from liftmq.broker.core.jobs import Job
from liftmq.broker.metadata.clients import Clients
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.broker.metadata.topics import Topics
from liftmq.protocol.names import retry_topic
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store


@dataclass(frozen=True, slots=True)
class PopCounts:
    """A group that pops finishes messages out of turn, so one offset cannot say how far it has got."""

    first_unfinished: int
    next_offset: int  # The first offset that the group has not looked at.
    unfinished: int  # Before that: those in flight, retrying, and behind another of their message group.
    in_flight: int
    retrying: int


@dataclass(frozen=True, slots=True)
class QueueLag:
    """How far a group has got in one queue."""

    queue: ConsumeQueue
    committed: int  # The start of the queue, for a group that has no consumer offset in it.
    pulled: int
    pops: PopCounts | None
    last_stored_ms: int | None  # When the message before `committed` was stored.
    oldest_stored_ms: int | None  # When the message at `committed` was stored.

    @property
    def lag(self) -> int:
        """How many messages the group has yet to finish, or to pass over."""
        if self.pops is None:
            return max(self.queue.visible - max(self.committed, self.queue.first), 0)
        return max(self.queue.visible - self.pops.next_offset, 0) + self.pops.unfinished


@dataclass
class Progress:
    """Finds which groups read which topics, and their lag."""

    _store: Store
    _topics: Topics
    _offsets: ConsumerOffsets
    _clients: Clients
    _pop_counts: Callable[[str, ConsumeQueue], PopCounts | None]

    def scan_groups(self, topic: str) -> Iterator[str | None]:
        """The groups that have an offset in the topic or subscribe to it, with None for each other one."""
        for group in list(self._offsets.table.get(topic, ())):
            yield group if self._offsets.has_offset(group, topic) else None
        for group in list(self._clients.consumers):
            yield group if self._clients.subscription(group, topic) else None

    def topics_of(self, group: str) -> Job[list[str]]:
        """Those that it has an offset in, or is to get one in. Broadcasting members keep their own."""
        found = set()
        for topic in self._offsets.topics_of(group):
            if self._offsets.has_offset(group, topic):
                found.add(topic)
            yield
        if not self._clients.is_broadcasting(group):
            for member in list(self._clients.consumers.get(group, {}).values()):
                found.update(member.subscriptions)
                yield
            retries = self._store.queues.of_topic(retry_topic(group))
            if any(queue.end > queue.first for queue in retries):  # Pops leave no consumer offset there.
                found.add(retry_topic(group))
        return sorted(found)

    def each_queue(self, group: str, topic_name: str) -> Iterator[QueueLag]:
        """Gives nothing for a topic that is not here, since tools ask every broker of the group."""
        stored_ms = self._store.store_time_ms
        for queue in readable_queues(self._topics, topic_name):
            cursor = self._offsets.find(group, topic_name, queue.queue_id)
            committed = cursor.committed if cursor and cursor.committed >= 0 else queue.first
            pulled = max(cursor.pulled, committed) if cursor and not cursor.is_reset else committed
            pops = self._pop_counts(group, queue)
            if pops is not None:
                committed, pulled = pops.first_unfinished, pops.next_offset
            last_ms = stored_ms(queue, committed - 1) if committed > queue.first else None
            yield QueueLag(queue, committed, pulled, pops, last_ms, stored_ms(queue, committed))


def readable_queues(topics: Topics, topic_name: str) -> Iterator[ConsumeQueue]:
    """For work that spans turns: they end early if the topic is deleted between two of them."""
    topic, queue_id = topics.find(topic_name), 0
    while topic is not None and topic is topics.find(topic_name) and queue_id < topic.read_count:
        yield topic.queue(queue_id)
        queue_id += 1
