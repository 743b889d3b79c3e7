"""Where each broker's master is, and the link to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Final, TypeVar

from liftmq.broker.broker import Broker
from liftmq.client.errors import ClientError
from liftmq.config.network import is_wildcard
from liftmq.config.settings import LOOPBACK, ProxySettings
from liftmq.net.channel import Channel, ChannelPool, Credentials
from liftmq.net.dialing import unverified_tls_context
from liftmq.net.routes import NameServers
from liftmq.protocol.bodies.routes import BrokerData, TopicRoute
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import MAX_FRAME
from liftmq.proxy.backend.cache import Cache, Spawn
from liftmq.proxy.backend.links import QUICK_TIMEOUT, Link, LocalLink, RemoteLink
from liftmq.proxy.codec.failures import Unreachable
from liftmq.proxy.grpc.http2 import Call

T = TypeVar("T")

PAUSE: Final = 0.1  # Between tries at a broker that has no master, in seconds.
_MAX_PATIENCE: Final = 5.0


def patience(call: Call) -> float:
    """How long a call may wait for a master, and still be told in time that there is none."""
    return min((call.timeout or 3.0) * 2 / 3, _MAX_PATIENCE)


class Brokers:
    def __init__(self, settings: ProxySettings, own: Broker | None, spawn: Spawn) -> None:
        # A broker has another master, or has forgotten what this proxy told it.
        self.on_change: Callable[[], None] = lambda: None
        # A master has come or gone.
        self.on_listing_change: Callable[[], None] = lambda: None
        # Given a broker's name, a guest's key and a half message.
        self.on_check: Callable[[str, int, bytes], bool] = lambda name, guest, half: False
        credentials = Credentials(settings.cluster_access_key, settings.cluster_secret_key)
        self._pool = ChannelPool(
            # A proxy that checks nobody must not lend its clients an admin's rights.
            credentials=credentials if credentials.access_key and settings.acl_enable else None,
            tls=unverified_tls_context() if settings.tls_mode == "enforcing" else None,
            on_request=self._answer,
            on_close=self._lost,
            max_frame=MAX_FRAME + settings.max_message_size,
        )
        self._name_servers = NameServers(list(settings.namesrv_addr), self._pool)
        self._remote: dict[str, RemoteLink] = {}
        self._listing: Cache[None, set[str]] = Cache(self._list, spawn)
        self._spawn = spawn
        self._doubted_at = 0.0
        self.own = None if own is None else self._link_to_own(own)

    def _link_to_own(self, broker: Broker) -> LocalLink:
        name, host = broker.settings.broker_name, broker.settings.bind_address
        address = f"{LOOPBACK if is_wildcard(host) else host}:{broker.settings.listen_port}"
        over_remoting = RemoteLink(name, address, self._pool, self._doubt)
        return LocalLink(broker, lambda guest, half: self.on_check(name, guest, half), over_remoting)

    async def close(self) -> None:
        if self.own is not None:
            self.own.close()
        await self._pool.close()

    def local(self, name: str) -> LocalLink | None:
        """None unless that broker's master is in this process."""
        own = self.own
        return own if own is not None and own.name == name and own.is_master else None

    def link(self, name: str) -> Link:
        link = self.local(name) or self._remote.get(name)
        if link is None:
            self._doubt()
            raise Unreachable(f"the broker {quoted(name)} has no master")
        return link

    async def insist(self, name: str, call: Call, request: Callable[[Link], Awaitable[T]]) -> T:
        """For what only this broker can do. Follows it through a failover while the call has time."""
        deadline = None
        while True:
            link: Link | None = None
            try:
                link = self.link(name)
                return await request(link)
            except Refusal as refusal:
                deadline = deadline or time.monotonic() + patience(call)
                if refusal.status != Status.SERVICE_NOT_AVAILABLE or time.monotonic() >= deadline:
                    raise
                if not await self.relocate(name, link):
                    if not isinstance(refusal, Unreachable):
                        raise
                    await asyncio.sleep(PAUSE)

    async def relocate(self, name: str, tried: Link | None) -> bool:
        """After a broker was lost or refused with code 14. True if another server is now its master."""
        await self.look_around()
        try:
            return self.link(name) is not tried
        except Unreachable:
            return False

    def keep_watch(self) -> None:
        """A master that freezes breaks no connection, so only the name servers tell of its successor."""
        if self._remote.keys() - {self.own and self.own.name} or (self.own and not self.own.is_master):
            self._doubt()

    async def look_around(self) -> None:
        await self._listing.get(None, max_age=0)

    async def route(self, topic: str) -> TopicRoute | None:
        if not self._name_servers.addresses:
            return None
        try:
            route = await self._name_servers.route(topic, QUICK_TIMEOUT)
        except ClientError as error:
            raise Unreachable(str(error)) from None
        if route is not None:
            self._learn(route.broker_datas)
        return route

    async def _list(self, key: None, previous: set[str] | None) -> set[str]:
        """The brokers that have a master."""
        try:
            brokers = (await self._name_servers.cluster(QUICK_TIMEOUT)).broker_addr_table.values()
        except ClientError:
            return previous or set()
        self._learn(brokers)
        mastered = {each.broker_name for each in brokers if each.master}
        if mastered != previous:
            self.on_listing_change()
        return mastered

    def _learn(self, brokers: Iterable[BrokerData]) -> None:
        """A broker that is not listed keeps its address: a name server that restarts knows none at first."""
        for broker in brokers:
            name, master = broker.broker_name, broker.master
            known = self._remote.get(name)
            if master is not None and (known is None or known.address != master):
                self._remote[name] = RemoteLink(name, master, self._pool, self._doubt)
                self.on_change()
                # What still waits for the former master would wait in vain if that is frozen.
                channel = known and self._pool.connected(known.address)
                if channel and self._name_at(channel.address) is None:
                    channel.abort(f"{name} has a new master")

    def _doubt(self) -> None:
        now = time.monotonic()
        if now - self._doubted_at >= PAUSE:
            self._doubted_at = now
            self._spawn(self.look_around())

    def _name_at(self, address: str) -> str | None:
        return next((name for name, link in self._remote.items() if link.address == address), None)

    def _lost(self, channel: Channel) -> None:
        if self._name_at(channel.address) is not None:
            self._doubt()
            self.on_change()

    def _answer(self, channel: Channel, request: Command) -> None:
        name = self._name_at(channel.address)
        if request.code != Request.ASK_GUEST or name is None:
            raise Refusal(Status.REQUEST_CODE_NOT_SUPPORTED, f"request {request.code} is not supported")
        self.on_check(name, request.int64("guest"), request.body)
