"""What a broker does for gRPC proxies, in its own process or elsewhere."""

from collections.abc import Callable
from typing import Final

import msgspec

from liftmq.broker.broker import Broker
from liftmq.broker.deferred.key_lookups import recent
from liftmq.broker.deferred.timers import TIMER_TOPIC
from liftmq.broker.metadata.clients import SILENCE_LIMIT_MS
from liftmq.broker.metadata.topics import MAX_QUEUES_PER_TOPIC
from liftmq.clock import Every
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

MAX_PROXY_CLIENTS: Final = 100_000  # Of one proxy.

# Hands a guest the record of a half message to decide on. False if that cannot be done just now.
SendCheckBack = Callable[[int, bytes], bool]


class ProxyClient:
    """A gRPC client, as a member of groups."""

    protocol: Final = "gRPC"

    def __init__(self, key: int, ask: SendCheckBack) -> None:
        self.address = ""
        self.last_seen = 0
        self.groups: set[tuple[bool, str]] = set()  # Whether as a consumer, and the group.
        self._key = key
        self._ask = ask

    def ask_to_rebalance(self, group: str) -> None:
        """It shares every queue, so there is nothing to balance."""

    def check_back(self, half: Record, encoded: bytes) -> bool:
        return self._ask(self._key, encoded)


class ProxySession:
    """One for each proxy."""

    def __init__(self, broker: Broker, ask: SendCheckBack) -> None:
        self._broker = broker
        self._ask = ask
        self._guests: dict[int, ProxyClient] = {}
        self._sweep = Every(SILENCE_LIMIT_MS, broker.clock.monotonic_ms())

    def open_topic(self, opening: TopicOpening) -> TopicConfig:
        broker = self._broker
        topic = broker.topics.find(opening.topic)
        if topic is None and opening.create:
            topic = broker.sending.create_topic(opening.topic, AUTO_CREATE_TOPIC, MAX_QUEUES_PER_TOPIC)
        topic = topic or broker.topics.get(opening.topic)
        if opening.known_queues and not broker.topics.is_built_in(topic.name):
            attributes = topic.config.attributes | {KNOWN_QUEUES: opening.known_queues}
            broker.topics.update(msgspec.structs.replace(topic.config, attributes=attributes))
        return topic.config

    def open_group(self, opening: GroupOpening) -> GroupConfig:
        return self._broker.groups.get_for_pop(opening.group, opening.topic)

    def announce(self, guests: list[AnnouncedClient]) -> None:
        now = self._broker.clock.monotonic_ms()
        if self._sweep.due(now):
            for key in [key for key, peer in self._guests.items() if peer.last_seen < now - SILENCE_LIMIT_MS]:
                self._broker.clients.disconnect(self._guests.pop(key))
        for guest in guests:
            self._admit(guest, now)

    def _admit(self, guest: AnnouncedClient, now: int) -> None:
        clients, groups = self._broker.clients, self._broker.groups.table
        # A heartbeat would create a missing group, and not know whether to make it ordered.
        consumers = [each for each in guest.beat.consumer_data_set or () if each.group_name in groups]
        joined = {(True, each.group_name) for each in consumers}
        joined |= {(False, each.group_name) for each in guest.beat.producer_data_set or ()}
        peer = self._guests.pop(guest.key, None) or ProxyClient(guest.key, self._ask)
        for as_consumer, group in peer.groups - joined:
            clients.leave(peer, as_consumer, group)
        if not joined:
            return
        if len(self._guests) >= MAX_PROXY_CLIENTS:
            raise Refusal(Status.FLOW_CONTROL, f"a proxy announces at most {MAX_PROXY_CLIENTS} clients")
        self._guests[guest.key] = peer
        peer.address, peer.last_seen, peer.groups = guest.address[:64], now, joined
        beat = msgspec.structs.replace(guest.beat, consumer_data_set=consumers)
        clients.heartbeat(peer, beat, guest.language, VERSION_5)

    def close(self) -> None:
        while self._guests:
            self._broker.clients.disconnect(self._guests.popitem()[1])

    def decide(self, decision: Resolution) -> None:
        """The producer group is the topic's name. Repeating the outcome that stands is no error."""
        broker = self._broker
        broker.journal.require_writable()
        # The proxy has checked the caller's right to this topic, and to no other.
        if broker.lookup.topic_at(decision.log_offset) not in (None, decision.topic):
            raise Refusal(Status.ILLEGAL_OPERATION, f"that is no transaction of {quoted(decision.topic)}")
        outcome = SysFlag.COMMIT if decision.commit else SysFlag.ROLLBACK
        try:
            broker.transactions.end(
                decision.topic, decision.log_offset, decision.queue_offset, outcome, decision.message_id
            )
        except Refusal as refusal:
            is_over = broker.transactions.find(decision.log_offset) is None
            is_repeat = is_over and self._was_committed(decision) == decision.commit
            if refusal.status != Status.ILLEGAL_OPERATION or not is_repeat:
                raise

    def _was_committed(self, decision: Resolution) -> bool:
        for holder in (decision.topic, TIMER_TOPIC):
            for record in recent(self._broker.store, holder, decision.message_id):
                properties = record.properties()
                is_its_topic = properties.get(Property.REAL_TOPIC, record.topic) == decision.topic
                # A delayed one has lost the commit bit once it is delivered, or copied by retention.
                was_half = record.source != 0 and Property.TRANSACTION_ID in properties
                if (record.sys_flag & SysFlag.COMMIT or was_half) and is_its_topic:
                    return True
        return False
