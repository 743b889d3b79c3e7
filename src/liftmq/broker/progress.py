"""Where a group stands in its topics, and moving it."""

from collections.abc import Iterable
from dataclasses import dataclass

from liftmq.broker.clients import Clients
from liftmq.broker.groups import Groups
from liftmq.broker.leases import LeaseCounts, Leases
from liftmq.broker.offsets import Cursor, Offsets
from liftmq.broker.pulls import Pulls
from liftmq.broker.topics import Topics
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.names import retry_topic
from liftmq.store.queues import Queue
from liftmq.store.store import Store


@dataclass(frozen=True, slots=True)
class Standing:
    queue: Queue
    committed: int  # The start of the queue, for a group that has no offset in it.
    pulled: int
    last_stored: int | None  # When the message before `committed` was stored.
    leases: LeaseCounts | None = None  # If the group receives on lease, and so finishes messages out of turn.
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
        offsets: Offsets,
        clients: Clients,
        pulls: Pulls,
        leases: Leases,
    ) -> None:
        self._store = store
        self._topics = topics
        self._groups = groups
        self._offsets = offsets
        self._clients = clients
        self._pulls = pulls
        self._leases = leases

    def groups_of(self, topic: str) -> list[str]:
        """Those that have an offset in it, or are subscribed to it now."""
        groups = self._offsets.table.get(topic, {})
        found = {group for group, cursors in groups.items() if _any_committed(cursors.values())}
        found.update(group for group in self._clients.consumers if self._clients.subscription(group, topic))
        return sorted(found)

    def topics_of(self, group: str) -> list[str]:
        """Those that it has an offset in, or is to get one in. Broadcasting members keep their own."""
        table = self._offsets.table
        topics = self._offsets.topics_of(group)
        found = {topic for topic in topics if _any_committed(table[topic][group].values())}
        if not self.is_broadcasting(group):
            for member in self._clients.consumers.get(group, {}).values():
                found.update(member.subscriptions)
            retries = self._store.queues.of_topic(retry_topic(group))
            if any(queue.end > queue.first for queue in retries):  # Leases leave no offset in it.
                found.add(retry_topic(group))
        return sorted(found)

    def is_broadcasting(self, group: str) -> bool:
        return self._clients.is_broadcasting(group)

    def standings(self, group: str, topic_name: str) -> list[Standing]:
        """None for a topic that is not here: tools ask every broker of the group."""
        topic = self._topics.find(topic_name)
        standings = []
        for queue in topic.queues()[: topic.read_count] if topic else ():
            cursor = self._offsets.find(group, topic_name, queue.queue_id)
            committed = cursor.committed if cursor and cursor.committed >= 0 else queue.first
            pulled = max(cursor.pulled, committed) if cursor and not cursor.is_reset else committed
            leases = self._leases.counts(group, queue)
            if leases is not None:
                committed, pulled = leases.floor, leases.next
            stored = self._store.store_time(queue, committed - 1) if committed > queue.first else None
            standings.append(
                Standing(queue, committed, pulled, stored, leases, self._store.store_time(queue, committed))
            )
        return standings

    def targets(
        self, group: str, topic_name: str, time: int, queue_id: int | None, offset: int | None, force: bool
    ) -> dict[Queue, int]:
        """Where a reset leads. A negative time is the end, and only `force` skips what is unconsumed."""
        self._groups.existing(group)
        topic = self._topics.get(topic_name)
        targets = {}
        for queue in topic.queues()[: topic.read_count] if queue_id is None else [topic.queue(queue_id)]:
            if offset is None:
                target = queue.visible if time < 0 else self._store.offset_at_time(queue, time)
            elif queue.first <= offset <= queue.visible:
                target = offset
            else:
                raise Refusal(
                    Status.INVALID_PARAMETER,
                    f"the offset {offset} is outside the queue, from {queue.first} to {queue.visible}",
                )
            cursor = self._offsets.find(group, topic_name, queue.queue_id)
            if not force and cursor and cursor.committed >= 0:
                target = min(target, cursor.committed)
            targets[queue] = target
        return targets

    def reset(self, group: str, targets: dict[Queue, int]) -> dict[Queue, int]:
        return {queue: self._pulls.reset(group, queue, offset) for queue, offset in targets.items()}


def _any_committed(cursors: Iterable[Cursor]) -> bool:
    return any(cursor.committed >= 0 for cursor in cursors)
