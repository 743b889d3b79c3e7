"""The proxy: its parts, the table from method to handler, and its background work."""

import asyncio
import contextvars
import functools
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Final

from liftmq.acl.control import AccessControl
from liftmq.broker.broker import Broker
from liftmq.clock import Clock, Every
from liftmq.config.settings import MIB, ProxySettings
from liftmq.protocol.errors import quoted
from liftmq.proxy import wire
from liftmq.proxy.backend.announcer import Announcer
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.clients import Clients
from liftmq.proxy.backend.directory import Directory
from liftmq.proxy.backend.renewals import Renewals
from liftmq.proxy.backend.watches import Watches
from liftmq.proxy.grpc.headers import GrpcStatus
from liftmq.proxy.grpc.http2 import Call, GrpcFront, OnMessage
from liftmq.proxy.handlers.acks import Acks
from liftmq.proxy.handlers.in_flight import InFlightCalls
from liftmq.proxy.handlers.methods import Awaited, Plain
from liftmq.proxy.handlers.pending import Producing
from liftmq.proxy.handlers.receives import Receives
from liftmq.proxy.handlers.routes import Routes
from liftmq.proxy.handlers.sends import Sends
from liftmq.proxy.handlers.telemetry import Telemetry
from liftmq.proxy.listener import Listener
from liftmq.remoting.connection import LINGER_MS, Tls

SERVICE: Final = "/apache.rocketmq.v2.MessagingService/"
_TELEMETRY: Final = f"{SERVICE}Telemetry".encode()
# What a request may take beside its bodies. A body that is only a little too large gets the exact reason.
_REQUEST_OVERHEAD: Final = MIB

log = logging.getLogger(__name__)


class Proxy:
    def __init__(
        self,
        settings: ProxySettings,
        own: Broker | None,
        access: AccessControl | None,
        tls: Tls | None,
        clock: Clock,
    ) -> None:
        """`own` is the broker in this process, if there is one."""
        max_body, spawn = settings.max_message_size, self._spawn
        self.front = GrpcFront(self._open, clock, tls, max_body + _REQUEST_OVERHEAD)
        self.listener = Listener(self.front)
        self._clock = clock
        self._tasks: set[asyncio.Task[None]] = set()
        self._context = contextvars.Context()
        self._clients = clients = Clients(access, clock)
        self._brokers = brokers = Brokers(settings, own, spawn)
        directory = Directory(brokers, spawn)
        renewals = Renewals(brokers, clock, spawn)
        presence = Announcer(clients, brokers, directory, spawn)
        brokers.on_change, brokers.on_check = presence.repeat_all, presence.pass_check
        routing = Routes(clients, directory)
        producing = Producing(clients, brokers, directory, spawn)
        sends = Sends(clients, brokers, directory, producing, max_body, clock, spawn)
        settling = InFlightCalls(clients, brokers, renewals, clock)
        watches = Watches(brokers, directory, spawn)
        brokers.on_listing_change, directory.on_moved = watches.doubt_all, watches.follow
        self._receiving = Receives(clients, brokers, directory, watches, renewals, clock)
        self._telemetry = Telemetry(clients, directory, renewals, max_body, spawn)
        awaited = functools.partial(Awaited, clients, spawn)
        methods: dict[str, OnMessage] = {
            "QueryRoute": awaited(wire.RouteQuery, routing.route),
            "QueryAssignment": awaited(wire.AssignmentQuery, routing.assignment),
            "Heartbeat": awaited(wire.Beat, self._telemetry.heartbeat),
            "NotifyClientTermination": awaited(wire.Farewell, self._telemetry.farewell),
            "SendMessage": Plain(clients, wire.Send, sends.send),
            "EndTransaction": awaited(wire.Outcome, producing.end_transaction),
            "RecallMessage": awaited(wire.Recall, producing.recall),
            "ReceiveMessage": awaited(wire.Receive, self._receiving.receive),
            "AckMessage": Plain(clients, wire.Ack, Acks(settling, spawn).ack),
            "ChangeInvisibleDuration": awaited(wire.Change, settling.change),
            "ForwardMessageToDeadLetterQueue": awaited(wire.GiveUp, settling.give_up),
        }
        self.front.methods = {(SERVICE + name).encode(): each for name, each in methods.items()}
        now = clock.monotonic_ms()
        self._chores: list[tuple[Every, Callable[[], bool | None]]] = [
            (Every(1000, now), clients.sweep),
            (Every(1000, now), renewals.tick),
            (Every(1000, now), brokers.keep_watch),
            (Every(10_000, now), presence.repeat_all),
            (Every(0, now), presence.announce_changes),
            (Every(10_000, now), self.front.close_idle),
            (Every(60_000, now), directory.forget_unused),
        ]
        self._unfinished: list[Callable[[], bool | None]] = []

    def tick(self) -> bool:
        """True if a chore has more to do at once, which it says by returning True."""
        now = self._clock.monotonic_ms()
        due = [chore for every, chore in self._chores if chore in self._unfinished or every.due(now)]
        self._unfinished = [chore for chore in due if chore()]
        return bool(self._unfinished)

    def dismiss_revoked(self, access: AccessControl) -> None:
        """Waiting receives, renewals and check-backs go on with no further call that could be denied."""
        for connection in list(self.front.connections):
            if not all(access.upholds(connection.ip, each) for each in connection.accounts.values()):
                connection.drop("its account has been removed or changed")

    async def stop(self) -> None:
        """Answers the calls that are under way, for as long as a Remoting front would."""
        front, loop = self.front, self.front.loop
        front.is_stopping = True
        self._receiving.stop()
        for client in self._clients.by_key.values():
            for stream in client.streams:
                stream.fail(GrpcStatus.UNAVAILABLE, "the proxy is stopping")
        for connection in list(front.connections):
            connection.say_goodbye()
        deadline = loop.time() + LINGER_MS / 1000
        while loop.time() < deadline and (
            front.serving or any(each.has_unsent for each in front.connections)
        ):
            await asyncio.sleep(0.005)
        for connection in list(front.connections):
            connection.close()
        await asyncio.sleep(0)
        await self._brokers.close()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.Task(work, loop=self.front.loop, context=self._context)
        self._tasks.add(task)
        task.add_done_callback(self._reap, context=self._context)
        return task

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("the proxy's background work failed", exc_info=error)

    def _open(self, call: Call) -> None:
        path = call.headers.path
        if path == _TELEMETRY:
            self._telemetry.open(call)
        else:
            call.fail(GrpcStatus.UNIMPLEMENTED, f"liftmq has no method {quoted(path.decode('latin-1'))}")
