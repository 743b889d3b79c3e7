"""What a broker does for a gRPC proxy, in its own process or elsewhere, beside sends, pops and acks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import msgspec

from liftmq.broker.core.journal import Journal
from liftmq.broker.deferred.key_lookups import recent
from liftmq.broker.deferred.timers import TIMER_TOPIC
from liftmq.broker.deferred.transactions import Transactions
from liftmq.broker.insight.lookup import Lookup
from liftmq.broker.metadata.clients import SILENCE_LIMIT_MS, Clients
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.topics import MAX_QUEUES_PER_TOPIC, Topics
from liftmq.broker.produce.sending import Sending
from liftmq.clock import Clock, Every
from liftmq.protocol.bodies.common import GroupConfig, TopicConfig
from liftmq.protocol.codes import VERSION_5, Status, SysFlag
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.extensions.proxying import (
    KNOWN_QUEUES,
    AnnouncedClient,
    GroupOpening,
    Resolution,
    TopicOpening,
)
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import AUTO_CREATE_TOPIC
from liftmq.store.store import Store

MAX_PROXY_CLIENTS: Final = 100_000  # Of one proxy.

# Given a client's key and a half message's record. False if the client cannot be asked just now.
SendCheckBack = Callable[[int, bytes], bool]


class ProxyClient:
    """A gRPC client, as a member of groups."""

    protocol: Final = "gRPC"

    def __init__(self, key: int, send: SendCheckBack) -> None:
        self.address = ""
        self.last_seen_ms = 0
        self.groups: set[tuple[bool, str]] = set()  # Whether as a consumer, and the group.
        self._key = key
        self._send = send

    def ask_to_rebalance(self, group: str) -> None:
        """It shares every queue, so there is nothing to balance."""

    def check_back(self, half: Record, encoded: bytes) -> bool:
        return self._send(self._key, encoded)


@dataclass(eq=False)
class ProxySession:
    """One for each proxy. It owns that proxy's clients, which leave their groups when it is closed."""

    send_check_back: SendCheckBack
    store: Store
    journal: Journal
    topics: Topics
    groups: Groups
    clients: Clients
    sending: Sending
    transactions: Transactions
    lookup: Lookup
    clock: Clock

    def __post_init__(self) -> None:
        self._peers: dict[int, ProxyClient] = {}  # By the proxy's key for each.
        self._sweep = Every(SILENCE_LIMIT_MS, self.clock.monotonic_ms())

    def open_topic(self, opening: TopicOpening) -> TopicConfig:
        topic = self.topics.find(opening.topic)
        if topic is None and opening.create:
            topic = self.sending.create_topic(opening.topic, AUTO_CREATE_TOPIC, MAX_QUEUES_PER_TOPIC)
        topic = topic or self.topics.get(opening.topic)
        if opening.known_queues and not self.topics.is_built_in(topic.name):
            attributes = topic.config.attributes | {KNOWN_QUEUES: opening.known_queues}
            self.topics.update(msgspec.structs.replace(topic.config, attributes=attributes))
        return topic.config

    def open_group(self, opening: GroupOpening) -> GroupConfig:
        return self.groups.get_for_pop(opening.group, opening.topic)

    def announce(self, announced: list[AnnouncedClient]) -> None:
        now_ms = self.clock.monotonic_ms()
        if self._sweep.due(now_ms):
            oldest_ms = now_ms - SILENCE_LIMIT_MS
            for key in [key for key, peer in self._peers.items() if peer.last_seen_ms < oldest_ms]:
                self.clients.disconnect(self._peers.pop(key))
        for client in announced:
            self._admit(client, now_ms)

    def _admit(self, client: AnnouncedClient, now_ms: int) -> None:
        clients, groups = self.clients, self.groups.table
        # A heartbeat would create a missing group, and not know whether to make it ordered.
        consumers = [each for each in client.heartbeat.consumer_data_set or () if each.group_name in groups]
        joined = {(True, each.group_name) for each in consumers}
        joined |= {(False, each.group_name) for each in client.heartbeat.producer_data_set or ()}
        peer = self._peers.pop(client.key, None) or ProxyClient(client.key, self.send_check_back)
        for as_consumer, group in peer.groups - joined:
            clients.leave(peer, as_consumer, group)
        if not joined:
            return
        if len(self._peers) >= MAX_PROXY_CLIENTS:
            raise Refusal(Status.FLOW_CONTROL, f"a proxy announces at most {MAX_PROXY_CLIENTS} clients")
        self._peers[client.key] = peer
        peer.address, peer.last_seen_ms, peer.groups = client.address[:64], now_ms, joined
        heartbeat = msgspec.structs.replace(client.heartbeat, consumer_data_set=consumers)
        clients.heartbeat(peer, heartbeat, client.language, VERSION_5)

    def close(self) -> None:
        while self._peers:
            self.clients.disconnect(self._peers.popitem()[1])

    def resolve(self, resolution: Resolution) -> None:
        """The producer group is the topic's name. Repeating the resolution that stands is no error."""
        self.journal.require_writable()
        topic, log_offset = resolution.topic, resolution.log_offset
        # The proxy has checked the caller's right to this topic, and to no other.
        if self.lookup.topic_at(log_offset) not in (None, topic):
            raise Refusal(Status.ILLEGAL_OPERATION, f"that is no transaction of {quoted(topic)}")
        outcome = SysFlag.COMMIT if resolution.commit else SysFlag.ROLLBACK
        try:
            self.transactions.end(topic, log_offset, resolution.queue_offset, outcome, resolution.message_id)
        except Refusal as refusal:
            is_over = self.transactions.find(log_offset) is None
            is_repeat = is_over and self._was_committed(resolution) == resolution.commit
            if refusal.status != Status.ILLEGAL_OPERATION or not is_repeat:
                raise

    def _was_committed(self, resolution: Resolution) -> bool:
        for holder in (resolution.topic, TIMER_TOPIC):
            for record in recent(self.store, holder, resolution.message_id):
                properties = record.properties()
                is_its_topic = properties.get(Property.REAL_TOPIC, record.topic) == resolution.topic
                # A delayed one has lost the commit bit once it is delivered, or copied by retention.
                was_half = record.source != 0 and Property.TRANSACTION_ID in properties
                if (record.sys_flag & SysFlag.COMMIT or was_half) and is_its_topic:
                    return True
        return False
