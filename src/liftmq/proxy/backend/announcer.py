"""Tells brokers which gRPC clients are in their groups, and passes their check-backs on."""

import asyncio
import itertools
from typing import Final

from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, ProducerData, Subscription
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.proxying import MAX_ANNOUNCED, AnnouncedClient
from liftmq.protocol.message.record import Record
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.backend.directory import Directory
from liftmq.proxy.codec.bodies import Body, large_body, small_body
from liftmq.proxy.codec.encoder import MessageEncoder
from liftmq.proxy.codec.failures import OK
from liftmq.proxy.handlers.deliveries import MAX_UNPACKED
from liftmq.proxy.handlers.pending import transaction_id

_RETRY_SECONDS: Final = 0.5
_MAX_ANNOUNCED_SIZE: Final = 1024 * 1024
_MAX_WAITING_SIZE: Final = 16 * 1024 * 1024


class Announcer:
    def __init__(self, clients: Clients, brokers: Brokers, directory: Directory, spawn: Spawn) -> None:
        self._clients = clients
        self._brokers = brokers
        self._directory = directory
        self._spawn = spawn
        self._unpacking = asyncio.Lock()  # One large half at a time, which bounds memory.
        self._waiting_size = 0  # Of the large halves, as stored.
        self._told: dict[Client, set[str]] = {}  # The brokers that know each.
        self._untold: dict[str, dict[Client, None]] = {}  # By broker. Each of these has a task.

    def repeat_all(self) -> None:
        self._clients.changed.update(each for each in self._clients.by_key.values() if each.size)

    def announce_changes(self) -> None:
        changed, self._clients.changed = self._clients.changed, set()
        for client in changed:
            topics = [*client.wishes, *client.sends_to] if client.is_online else []
            found = filter(None, map(self._directory.topics.latest, topics))
            names = {name for topic in found for name in topic.queues}
            if any(map(self._directory.topics.is_awaited, topics)):
                self._clients.changed.add(client)
            for name in names | self._told.pop(client, set()):
                if name not in self._untold:
                    self._untold[name] = {}
                    self._spawn(self._tell(name))
                self._untold[name][client] = None
            if names:
                self._told[client] = names

    async def _tell(self, name: str) -> None:
        untold = self._untold[name]
        try:
            while untold:
                batch: list[Client] = []
                size = 0
                for client in itertools.islice(untold, MAX_ANNOUNCED):
                    if size < _MAX_ANNOUNCED_SIZE:
                        batch.append(client)
                        size += client.size
                for client in batch:
                    del untold[client]
                try:
                    await self._brokers.link(name).announce([self._guest(each, name) for each in batch])
                except Refusal:  # A broker forgets those who have left by itself.
                    for client in [*batch, *untold]:
                        untold[client] = None
                        if name not in self._told.get(client, ()):
                            del untold[client]
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._untold[name]

    def _guest(self, client: Client, broker_name: str) -> AnnouncedClient:
        beat = Heartbeat(client.id)
        if broker_name in self._told.get(client, ()):
            if client.stream is not None:  # Without one it cannot be asked, which would use up checks.
                beat.producer_data_set = [ProducerData(topic) for topic in client.sends_to]
            if client.group is not None:
                wishes = [Subscription(topic, text, kind) for topic, (kind, text) in client.wishes.items()]
                manner = "CONSUME_PASSIVELY" if client.is_push else "CONSUME_ACTIVELY"
                beat.consumer_data_set = [ConsumerData(client.group, manner, subscription_data_set=wishes)]
        return AnnouncedClient(client.key, client.connection.address, client.language, beat)

    def pass_check(self, broker_name: str, guest: int, encoded: bytes) -> bool:
        client, half = self._clients.by_key.get(guest), Record(encoded)
        if client is None or client.stream is None or client.stream.connection.is_congested:
            return False
        if not client.may_publish(half.topic):
            return False
        body = small_body(half, client.max_reply)
        if body is not None:
            _write_check(client, broker_name, half, body)
        elif self._waiting_size >= _MAX_WAITING_SIZE:
            return False
        else:
            self._waiting_size += half.size
            self._spawn(self._pass_large_check(client, broker_name, half))
        return True

    async def _pass_large_check(self, client: Client, broker_name: str, half: Record) -> None:
        """It waits for the others: a broker in another process has counted the check already."""
        try:
            async with self._unpacking:
                if client.stream is None or client.stream.connection.is_congested:
                    return
                body = await asyncio.to_thread(large_body, half, client.max_reply, MAX_UNPACKED)
        finally:
            self._waiting_size -= half.size
        _write_check(client, broker_name, half, body)


def _write_check(client: Client, broker_name: str, half: Record, body: Body) -> None:
    signal = wire.Signal(status=OK)
    signal.check.transaction_id = transaction_id(broker_name, half.log_offset, half.queue_offset)
    head = MessageEncoder(wire.Name(name=half.topic)).message_head(half, body)
    signal.check.message.ParseFromString(b"".join([head, *body.pieces]))
    if client.stream is not None:
        client.stream.write([signal.SerializeToString()])
