"""Where a group stands in its topics, and moving it."""

from collections.abc import Iterator
from dataclasses import dataclass

from liftmq.broker.consume.pop.state import PopCounts, PopState
from liftmq.broker.consume.pulls import Pulls
from liftmq.broker.core.jobs import Job
from liftmq.broker.metadata.clients import Clients
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.broker.metadata.topics import Topics
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.names import retry_topic
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store


@dataclass(frozen=True, slots=True)
class QueueProgress:
    queue: ConsumeQueue
    committed: int  # The start of the queue, for a group that has no offset in it.
    pulled: int
    last_stored: int | None  # When the message before `committed` was stored.
    leases: PopCounts | None = None  # If the group receives on lease, and so finishes messages out of turn.
    oldest_stored: int | None = None  # When the message at `committed` was stored.

    @property
    def lag(self) -> int:
        """How many messages the group has yet to finish, or to pass over."""
        if self.leases is None:
            return max(self.queue.visible - max(self.committed, self.queue.first), 0)
        return max(self.queue.visible - self.leases.next, 0) + self.leases.unfinished


class Progress:
    def __init__(
        self,
        store: Store,
        topics: Topics,
        groups: Groups,
        offsets: ConsumerOffsets,
        clients: Clients,
        pulls: Pulls,
        leases: PopState,
    ) -> None:
        self._store = store
        self._topics = topics
        self._groups = groups
        self._offsets = offsets
        self._clients = clients
        self._pulls = pulls
        self._notices = pulls.notices
        self._leases = leases

    def scan_groups(self, topic: str) -> Iterator[str | None]:
        """Those that have an offset in it, or are subscribed to it now, and None for each other."""
        for group in list(self._offsets.table.get(topic, ())):
            yield group if self._has_offset(group, topic) else None
        for group in list(self._clients.consumers):
            yield group if self._clients.subscription(group, topic) else None

    def topics_of(self, group: str) -> Job[list[str]]:
        """Those that it has an offset in, or is to get one in. Broadcasting members keep their own."""
        found = set()
        for topic in self._offsets.topics_of(group):
            if self._has_offset(group, topic):
                found.add(topic)
            yield
        if not self.is_broadcasting(group):
            for member in list(self._clients.consumers.get(group, {}).values()):
                found.update(member.subscriptions)
                yield
            retries = self._store.queues.of_topic(retry_topic(group))
            if any(queue.end > queue.first for queue in retries):  # Leases leave no offset in it.
                found.add(retry_topic(group))
        return sorted(found)

    def _has_offset(self, group: str, topic: str) -> bool:
        cursors = self._offsets.table.get(topic, {}).get(group, {})
        return any(cursor.committed >= 0 for cursor in cursors.values())

    def is_broadcasting(self, group: str) -> bool:
        return self._clients.is_broadcasting(group)

    def of_queues(self, group: str, topic_name: str) -> list[QueueProgress]:
        return list(self.each_queue(group, topic_name))

    def each_queue(self, group: str, topic_name: str) -> Iterator[QueueProgress]:
        """None for a topic that is not here: tools ask every broker of the group."""
        for queue in self._readable_queues(topic_name):
            cursor = self._offsets.find(group, topic_name, queue.queue_id)
            committed = cursor.committed if cursor and cursor.committed >= 0 else queue.first
            pulled = max(cursor.pulled, committed) if cursor and not cursor.is_reset else committed
            leases = self._leases.counts(group, queue)
            if leases is not None:
                committed, pulled = leases.first_unfinished, leases.next
            stored = self._store.store_time_ms(queue, committed - 1) if committed > queue.first else None
            yield QueueProgress(
                queue, committed, pulled, stored, leases, self._store.store_time_ms(queue, committed)
            )

    def _readable_queues(self, topic_name: str) -> Iterator[ConsumeQueue]:
        """They end early if the topic is deleted between two of them."""
        topic, queue_id = self._topics.find(topic_name), 0
        while topic is not None and topic is self._topics.find(topic_name) and queue_id < topic.read_count:
            yield topic.queue(queue_id)
            queue_id += 1

    def reset(
        self, group: str, topic_name: str, time: int, queue_id: int | None, offset: int | None, force: bool
    ) -> Job[dict[int, int]]:
        """Returns the offsets by queue id. A negative time is the end. Only `force` moves forwards."""
        self._groups.existing(group)
        topic = self._topics.get(topic_name)
        is_broadcasting = self.is_broadcasting(group)
        targets: dict[int, int] = {}
        for queue in self._readable_queues(topic_name) if queue_id is None else [topic.queue(queue_id)]:
            self._groups.existing(group)
            try:
                target = self._target(group, queue, time, offset, force)
                target = target if is_broadcasting else self._pulls.reset(group, queue, target)
            except (Refusal, OSError) as error:
                if is_broadcasting or not targets or queue.is_dropped:
                    raise
                raise _broken_off(queue, error) from None
            targets[queue.queue_id] = target
            yield
        if self._topics.find(topic_name) is not topic:
            raise Refusal(Status.TOPIC_NOT_EXIST, f"the topic {topic_name} was deleted during the reset")
        if is_broadcasting:
            yield from self._notices.tell_broadcasters(group, topic_name, targets)
        else:
            self._notices.send_due()
        return targets

    def _target(self, group: str, queue: ConsumeQueue, time: int, offset: int | None, force: bool) -> int:
        if offset is None:
            target = queue.visible if time < 0 else self._store.offset_at_time(queue, time)
        elif queue.first <= offset <= queue.visible:
            target = offset
        else:
            raise Refusal(
                Status.INVALID_PARAMETER,
                f"the offset {offset} is outside the queue, from {queue.first} to {queue.visible}",
            )
        cursor = self._offsets.find(group, queue.topic, queue.queue_id)
        return min(target, cursor.committed) if not force and cursor and cursor.committed >= 0 else target


def _broken_off(queue: ConsumeQueue, error: Refusal | OSError) -> Refusal:
    """A plain refusal would say that nothing has moved."""
    cause = error.remark if isinstance(error, Refusal) else f"cannot read the store: {error}"
    return Refusal(
        error.status if isinstance(error, Refusal) else Status.SYSTEM_ERROR,
        f"the reset broke off at queue {queue.name}. The queues before it have moved, "
        f"which may or may not last, so repeat it: {cause}",
    )
