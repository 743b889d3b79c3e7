"""One client's presence in a cluster: its id, its connections, the brokers it knows, and heartbeats."""

import asyncio
import contextlib
import contextvars
import math
import os
import ssl
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from liftmq.client.errors import ClientError, UnreachableError, UsageError
from liftmq.client.logs import log_recovery, log_trouble
from liftmq.client.namespace import Namespace
from liftmq.client.times import seconds
from liftmq.net.channel import CONNECT_TIMEOUT_S, Channel, ChannelPool, Credentials, RequestHandler
from liftmq.net.routes import NameServers, parse_name_servers
from liftmq.net.tls_client import tls_context
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import Heartbeat
from liftmq.protocol.bodies.routes import BrokerData, TopicRoute
from liftmq.protocol.codes import Request
from liftmq.protocol.remoting.command import Command

T = TypeVar("T")

HEARTBEAT_INTERVAL: Final = 10.0
_WHOLE_CLUSTER: Final = ""
# Seconds between looks at the route of a broker that has a slave, which can take over from a silent master.
_WATCH_INTERVAL: Final = 1.0
# After trouble with such a broker it is looked at more often for a while. Any other is then watched too.
_ALERT_INTERVAL: Final = 0.2
_ALERT_FOR: Final = 10.0
_WATCH_FOR: Final = 120.0
# For the last answers of a master that has handed over.
_LAST_ANSWERS: Final = 0.25


@dataclass(frozen=True)
class ConnectionSettings:
    """Where a client connects, and how."""

    addresses: list[str]
    timeout: float
    credentials: Credentials | None
    tls: ssl.SSLContext | None
    namespace: Namespace

    @classmethod
    def of(
        cls,
        address: str | Sequence[str] | None,
        timeout: float,
        credentials: Credentials | None,
        tls: ssl.SSLContext | bool | None,
        namespace: str | None,
    ) -> "ConnectionSettings":
        addresses = parse_name_servers(address)
        if credentials is not None and not isinstance(credentials, Credentials):
            raise UsageError("credentials must be liftmq.Credentials(access_key, secret_key)")
        if tls is not None and not isinstance(tls, bool | ssl.SSLContext):
            raise UsageError(
                "tls must be True, or a context from liftmq.tls_context or ssl.create_default_context"
            )
        return cls(
            addresses,
            seconds("timeout", timeout, may_be_zero=False),
            credentials,
            tls_context() if tls is True else tls or None,
            Namespace.of_endpoint(addresses[0]) if namespace is None else Namespace(namespace),
        )


class Backoff:
    """Pauses that double from `first` to `longest`."""

    def __init__(self, first: float = 0.1, longest: float = 2.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        pause, self._next = self._next, min(self._next * 2, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first


async def wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    timer = asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()


class Session:
    def __init__(
        self,
        target: ConnectionSettings,
        heartbeat: Callable[[str], Heartbeat],
        on_request: RequestHandler,
        on_disconnect: Callable[[str], None] | None = None,
        on_moved: Callable[[str, set[str]], None] | None = None,
    ) -> None:
        """`on_moved` is given a topic, and the brokers of it that have come, gone or changed their master."""
        self.timeout = target.timeout
        self.pool = ChannelPool(
            credentials=target.credentials, tls=target.tls, on_request=on_request, on_close=self._lost
        )
        self.name_servers = NameServers(target.addresses, self.pool)
        self.client_id = ""
        # A broker stays here after it leaves the routes, so that work bound to it can still finish.
        self.brokers: dict[str, BrokerData] = {}
        self._heartbeat = heartbeat
        self._on_disconnect = on_disconnect
        self._on_moved = on_moved
        self._listed: dict[str, set[str]] = {}
        self._masters: dict[str, dict[str, str | None]] = {}  # By topic, of each broker that it ever had.
        self._last_masters: dict[str, str] = {}  # By broker name, as is the next.
        self._troubled_at: dict[str, float] = {}
        self._watch_now = asyncio.Event()
        self._versions: dict[Channel, int] = {}
        self._beating: dict[Channel, asyncio.Task[Command]] = {}
        self._troubles: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._beat_now = asyncio.Event()

    async def start(self) -> None:
        ip = await self.name_servers.local_ip(self.timeout)
        if not self.client_id:
            # Containers share addresses and process ids, and two members with one id split queues wrongly.
            self.client_id = f"{ip}@{os.getpid()}#{os.urandom(6).hex()}"
            self.spawn(self._keep_beating())
            self.spawn(self._keep_watching())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that ends with the session, outside the context of whichever call happened to start it."""
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def route(self, topic: str, timeout: float | None = None) -> TopicRoute | None:
        route = await self.name_servers.route(topic, self.timeout if timeout is None else timeout)
        if route is not None:
            self._learn(topic, route.broker_datas)
        return route

    async def discover_cluster(self) -> None:
        """Learn of every broker, for a client that any of them may want to call."""
        cluster = await self.name_servers.cluster(self.timeout)
        self._learn(_WHOLE_CLUSTER, cluster.broker_addr_table.values())

    def forget(self, topic: str) -> None:
        self._listed.pop(topic, None)
        self._masters.pop(topic, None)

    def suspect(self, broker_name: str) -> None:
        """It has failed a request or dropped a connection, so its master may be about to change."""
        now = time.monotonic()
        if now - self._troubled_at.get(broker_name, -math.inf) > _ALERT_FOR:
            self._watch_now.set()
        self._troubled_at[broker_name] = now

    def master(self, broker_name: str) -> str:
        broker = self.brokers.get(broker_name)
        if broker is not None and broker.master is not None:
            return broker.master
        # A name server that has just restarted may know of the slave before it hears from the master.
        last = self._last_masters.get(broker_name)
        if last is None or self.pool.connected(last) is None:
            raise UnreachableError(f"the broker {broker_name} has no master")
        return last

    async def announced(self, address: str, timeout: float, *, again: bool = False) -> Channel:
        """A connection that has carried a heartbeat, which is what makes a broker call this client."""
        deadline = asyncio.get_running_loop().time() + timeout
        channel = await self.pool.get(address, timeout)
        if again or channel not in self._versions:
            if (beat := self._beating.get(channel)) is None:
                body = fastjson.encode(self._heartbeat(self.client_id))
                beat = self.spawn(channel.call(Command(Request.HEART_BEAT, body=body), self.timeout))
                self._beating[channel] = beat
                beat.add_done_callback(lambda done: self._beaten(channel, done))
            await asyncio.wait([beat], timeout=deadline - asyncio.get_running_loop().time())
            if not beat.done() or beat.cancelled():
                raise UnreachableError(f"no reply from {address} within {timeout:.3g} s")
            beat.result()
        return channel

    @property
    def reaches_a_broker(self) -> bool:
        return bool(self._versions)

    def beat_soon(self) -> None:
        self._beat_now.set()

    def version(self, channel: Channel) -> int | None:
        """The release ordinal that the broker gave in reply to a heartbeat."""
        return self._versions.get(channel)

    async def announce_to_all(self, *, again: bool = False) -> list[ClientError]:
        addresses = set().union(*self._listed.values())
        failures = await asyncio.gather(*(self._try_announcing(address, again) for address in addresses))
        return [failure for failure in failures if failure is not None]

    def report(self, subject: str, error: BaseException | None) -> None:
        """Log the beginning and the end of a trouble that is retried, and not every attempt."""
        if error is not None and subject not in self._troubles:
            self._troubles.add(subject)
            log_trouble("cannot %s, and will keep trying: %s", subject, error)
        elif error is None and subject in self._troubles:
            self._troubles.discard(subject)
            log_recovery("able to %s again", subject)

    async def close(self, membership: dict[str, str]) -> None:
        tasks = self._tasks - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        fields = {"clientID": self.client_id, **membership}
        farewells = [
            channel.call(Command(Request.UNREGISTER_CLIENT, dict(fields)), min(self.timeout, 1.0))
            for channel in self._versions
        ]
        # Closing the connection has the same effect, only later, so a failure here is of no account.
        await asyncio.gather(*farewells, return_exceptions=True)
        await self.pool.close()

    def _learn(self, topic: str, brokers: Iterable[BrokerData]) -> None:
        addresses: set[str] = set()
        before = self._masters.get(topic)
        masters = self._masters[topic] = dict.fromkeys(before or ())
        for broker in brokers:
            if broker.master is not None:
                last = self._last_masters.get(broker.broker_name, broker.master)
                self._last_masters[broker.broker_name] = broker.master
                if last != broker.master:
                    self._leave(last)
            self.brokers[broker.broker_name] = broker
            masters[broker.broker_name] = broker.master
            addresses.update(broker.broker_addrs.values())
        self._listed[topic] = addresses
        if before is not None and masters != before and self._on_moved is not None:
            self._on_moved(topic, {name for name, at in masters.items() if before.get(name, "") != at})

    def _leave(self, address: str) -> None:
        """A master that was replaced because it fell silent would keep our requests until they time out."""
        if (channel := self.pool.connected(address)) is not None:
            loop = asyncio.get_running_loop()
            loop.call_later(_LAST_ANSWERS, self._abort_unless_master, channel)

    def _abort_unless_master(self, channel: Channel) -> None:
        if not channel.closed and all(each.master != channel.address for each in self.brokers.values()):
            channel.abort("it is no longer the master")

    def _replicated(self) -> set[str]:
        return {name for name, it in self.brokers.items() if len(it.broker_addrs) > 1 or not it.master}

    async def _keep_watching(self) -> None:
        while True:
            now = time.monotonic()
            self._troubled_at = {name: at for name, at in self._troubled_at.items() if now - at < _WATCH_FOR}
            recent = [name for name, at in self._troubled_at.items() if now - at < _ALERT_FOR]
            is_alert = not self._replicated().isdisjoint(recent)
            await wait_for_event(self._watch_now, _ALERT_INTERVAL if is_alert else _WATCH_INTERVAL)
            watched = self._replicated().union(self._troubled_at)
            # One topic tells of all its brokers.
            for topic, masters in list(self._masters.items()):
                if topic != _WHOLE_CLUSTER and topic in self._masters and not watched.isdisjoint(masters):
                    watched -= masters.keys()
                    with contextlib.suppress(ClientError):  # Whoever needs the route reports that.
                        await self.route(topic, min(self.timeout, CONNECT_TIMEOUT_S))

    def _beaten(self, channel: Channel, beat: asyncio.Task[Command]) -> None:
        del self._beating[channel]
        if not beat.cancelled() and beat.exception() is None and not channel.closed:
            self._versions[channel] = beat.result().version

    def _lost(self, channel: Channel) -> None:
        self._beat_now.set()
        for name, broker in self.brokers.items():
            if channel.address in broker.broker_addrs.values():
                self.suspect(name)
        if self._versions.pop(channel, None) is not None and self._on_disconnect is not None:
            self._on_disconnect(channel.address)

    async def _try_announcing(self, address: str, again: bool) -> ClientError | None:
        failure = None
        try:
            await self.announced(address, self.timeout, again=again)
        except ClientError as error:
            failure = error
        self.report(f"use the broker at {address}", failure)
        return failure

    async def _keep_beating(self) -> None:
        backoff = Backoff()
        failed = False
        while True:
            if failed:
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()
                await wait_for_event(self._beat_now, HEARTBEAT_INTERVAL)
            failed = bool(await self.announce_to_all(again=True))
