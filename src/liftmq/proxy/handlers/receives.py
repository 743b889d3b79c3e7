"""Receives: finding messages on any of a topic's brokers, and handing them to the client."""

import asyncio
import time
from typing import Final

from liftmq.acl.rules import Right
from liftmq.broker.filter.filters import filter_for
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, Unfinished
from liftmq.protocol.extensions.pop import MAX_INVISIBLE_MS, PopRequest, PopResult
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.clients import Client, Clients, Wish
from liftmq.proxy.backend.directory import Directory, TopicRouting, is_passing
from liftmq.proxy.backend.renewals import LEASE, Renewals
from liftmq.proxy.backend.watches import Watch, Watches, ask_about, end_wait
from liftmq.proxy.codec.decoder import millis
from liftmq.proxy.codec.encoder import set_time
from liftmq.proxy.codec.failures import Failure, group_name, status_of, topic_name
from liftmq.proxy.grpc.http2 import Call
from liftmq.proxy.grpc.pacer import Pacer
from liftmq.proxy.handlers.deliveries import MIN_INVISIBLE, Deliveries, congestion
from liftmq.proxy.handlers.routes import echoed

MAX_COUNT: Final = 32
MAX_WAIT: Final = 60_000
# What push consumers are told to wait. It is short because Java's shutdown waits for open receives.
PUSH_WAIT: Final = 5000
# A waiting receive keeps its request, in which an empty entry takes 25 times its bytes on the wire.
_MAX_QUEUE_ENTRIES: Final = 256

_NOTHING: Final = wire.Received(status=status_of(Failure(wire.MESSAGE_NOT_FOUND, "no new message")))


async def wish_of(wanted: wire.Filter, pacer: Pacer) -> Wish:
    kind = "SQL92" if wanted.language == wire.Filter.SQL else "TAG"
    while True:
        try:
            filter_for(kind, wanted.expression, allow_sql=True)
        except Unfinished:
            await pacer.wait_for_time()
        except Refusal as refusal:
            raise Failure(wire.ILLEGAL_FILTER_EXPRESSION, refusal.remark) from None
        else:
            return kind, wanted.expression or "*"


def invisible_time(duration: wire.Time, least: int) -> int:
    invisible = millis(duration)
    if not least <= invisible <= MAX_INVISIBLE_MS:
        raise Failure(  # Applications match the first words.
            wire.ILLEGAL_INVISIBLE_TIME,
            f"the invisibleTime is too {'small' if invisible < least else 'large'}: "
            f"it is from {least // 1000} s to 12 h",
        )
    return invisible


def wait_seconds(call: Call, client: Client, request: wire.Receive) -> float:
    """Some SDKs name no wait, and only set their deadline to it plus their request timeout."""
    timeout = call.timeout
    if request.HasField("wait"):
        wait = millis(request.wait) / 1000
    else:
        wait = PUSH_WAIT / 1000 if timeout is None else timeout - client.request_timeout / 2
    if request.renews:  # A push consumer asks again at once, so an early answer would make it spin.
        wait = max(wait, PUSH_WAIT / 1000)
    if timeout is not None:
        wait = min(wait, timeout - min(timeout / 4, 1.0))
    return min(wait, MAX_WAIT / 1000)


class Receives:
    def __init__(
        self,
        clients: Clients,
        brokers: Brokers,
        directory: Directory,
        watches: Watches,
        renewals: Renewals,
        clock: Clock,
    ) -> None:
        self._clients = clients
        self._brokers = brokers
        self._directory = directory
        self._watches = watches
        self._renewals = renewals
        self._delivering = Deliveries(renewals)
        self._clock = clock
        self._waiters: set[asyncio.Future[None]] = set()
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        for waiter in self._waiters:
            end_wait(waiter)

    async def receive(self, call: Call, client: Client, request: wire.Receive) -> wire.Received:
        """Writes the messages. The result is the last part of the reply."""
        wait = wait_seconds(call, client, request)
        started = time.monotonic()
        name, group, echo = (
            topic_name(request.queue.topic),
            group_name(request.group),
            echoed(request.queue.topic),
        )
        self._clients.require(client, name, Right.SUB, group)
        wish = await wish_of(request.filter, call.connection.front.pacer)
        invisible = LEASE if request.renews else invisible_time(request.invisible, MIN_INVISIBLE)
        if len(request.queue.broker.endpoints.addresses) + len(request.queue.kinds) > _MAX_QUEUE_ENTRIES:
            raise Failure(wire.BAD_REQUEST, "the queue lists more addresses than any route does")
        if request.count <= 0:
            raise Failure(wire.BAD_REQUEST, "a receive asks for at least one message")
        if request.renews:
            self._renewals.require_room(group)
        directory = self._directory
        topic = directory.topics.peek(name) or await directory.topic(name, client.may_publish(name))
        config = directory.groups.peek((group, name)) or await directory.groups.get((group, name))
        self._clients.note_wish(client, group, name, wish)

        subject = (group, name, wish, config.consume_message_orderly)
        ask = ask_about(subject, min(request.count, MAX_COUNT))
        ask.invisible_ms, ask.attempt_id = invisible, request.attempt_id
        watch = self._watches.join(subject, _readable(topic))
        try:
            self._suggest_brokers(watch, client, ask, is_hurried=wait <= 0)
            found = await self._find(call, watch, ask, started + wait)
        finally:
            watch.leave()
        if found is None:
            return _NOTHING
        if (timeout := call.timeout) and time.monotonic() - started > max(timeout - 0.25, timeout * 0.9):
            # The client would give up while the messages are on their way, so they go back.
            call.write([_NOTHING.SerializeToString()])
            call.end()
        if ask.attempt_id and name in client.wishes:
            client.attempts[name] = (ask.attempt_id, found[0])
        await self._delivering.hand_over(
            call, client, (found[0], group, name), echo, found[1], request.renews
        )
        last = wire.Received()
        set_time(last.sent, self._clock.now_ms())
        return last

    def _suggest_brokers(self, watch: Watch, client: Client, ask: PopRequest, is_hurried: bool) -> None:
        for name in watch.names:
            trouble = watch.troubles.get(name)
            if is_hurried if trouble is None else not is_passing(trouble):  # An operator may have mended it.
                watch.ready[name] = None
        attempt_id, name = client.attempts.get(ask.topic, ("", ""))
        if attempt_id and attempt_id == ask.attempt_id:  # The client never got what that broker gave.
            watch.ready = {name: None} | watch.ready

    async def _find(
        self, call: Call, watch: Watch, ask: PopRequest, deadline: float
    ) -> tuple[str, PopResult] | None:
        while not (call.is_over or self._is_stopping):
            if call.connection.front.pacer.is_spent():
                await call.connection.front.pacer.wait_for_time()
                continue
            topic = self._directory.topics.peek(ask.topic) or await self._directory.topics.get(ask.topic)
            watch.names = _readable(topic)
            if call.connection.is_congested:
                raise congestion()
            watch.probe()
            if (name := watch.next_ready()) is not None:
                if (received := await self._take(watch, name, ask, topic)) is not None:
                    return name, received
                continue
            troubles = [watch.troubles[each] for each in watch.names if each in watch.troubles]
            left = deadline - time.monotonic()
            if len(troubles) == len(watch.names) and (left <= 0 or not any(map(is_passing, troubles))):
                self._directory.topics.doubt(ask.topic)
                raise troubles[0].with_traceback(None)
            if left <= 0:
                break
            await self._wait(call, watch, left)
        return None

    async def _take(self, watch: Watch, name: str, ask: PopRequest, topic: TopicRouting) -> PopResult | None:
        received = None
        try:
            # One that may be frozen is left to a probe, which holds up nobody.
            if name not in topic.silent or name in watch.proven:
                received = await self._brokers.link(name).receive(ask)
                watch.troubles.pop(name, None)
        except Refusal as refusal:
            watch.troubles[name] = refusal
            watch.proven.discard(name)
            self._directory.topics.doubt(ask.topic)
        if received is None or len(received.deliveries) < ask.max_count:
            watch.ready.pop(name, None)
        return received if received is not None and received.deliveries else None

    async def _wait(self, call: Call, watch: Watch, seconds: float) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        call.on_close = lambda _: end_wait(waiter)
        self._waiters.add(waiter)
        try:
            await watch.wait(waiter, seconds)
        finally:
            self._waiters.discard(waiter)
            call.on_close = None


def _readable(topic: TopicRouting) -> list[str]:
    if not topic.readable:
        raise Refusal(Status.NO_PERMISSION, f"the topic {topic.name} is not readable")
    return topic.readable
