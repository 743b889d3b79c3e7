"""Tells brokers which gRPC clients are in their groups, in place of those clients' own heartbeats."""

import asyncio
import itertools
from typing import Final

from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, ProducerData, Subscription
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.proxying import MAX_ANNOUNCED, AnnouncedClient
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.backend.directory import Directory

_RETRY_S: Final = 0.5
_MAX_ANNOUNCED_SIZE: Final = 1024 * 1024


class Announcer:
    """Announces a client to every broker of its topics. A broker that fails is told again later."""

    def __init__(self, clients: Clients, brokers: Brokers, directory: Directory, spawn: Spawn) -> None:
        self._clients = clients
        self._brokers = brokers
        self._directory = directory
        self._spawn = spawn
        self._told: dict[Client, set[str]] = {}  # The brokers that know each.
        self._untold: dict[str, dict[Client, None]] = {}  # By broker. Each of these has a task.

    def announce_changes(self) -> None:
        changed, self._clients.changed = self._clients.changed, set()
        for client in changed:
            topics = [*client.subscriptions, *client.sends_to] if client.is_online else []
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
                    await self._brokers.link(name).announce([self._describe(each, name) for each in batch])
                except Refusal:  # Keep only those still there. The broker times the others out.
                    for client in [*batch, *untold]:
                        untold[client] = None
                        if name not in self._told.get(client, ()):
                            del untold[client]
                    await asyncio.sleep(_RETRY_S)
        finally:
            del self._untold[name]

    def _describe(self, client: Client, broker_name: str) -> AnnouncedClient:
        heartbeat = Heartbeat(client.id)
        if broker_name in self._told.get(client, ()):
            if client.stream is not None:  # Check-backs that cannot reach it would be used up in vain.
                heartbeat.producer_data_set = [ProducerData(topic) for topic in client.sends_to]
            if client.group is not None:
                specs = client.subscriptions.items()
                wanted = [Subscription(topic, text, kind) for topic, (kind, text) in specs]
                mode = "CONSUME_PASSIVELY" if client.is_push else "CONSUME_ACTIVELY"
                heartbeat.consumer_data_set = [ConsumerData(client.group, mode, subscription_data_set=wanted)]
        return AnnouncedClient(client.key, client.connection.address, client.language, heartbeat)
