"""The two ways to a broker: calls within this process, and Remoting. Both raise only Refusal."""

import asyncio
import functools
from collections.abc import Callable
from typing import Final, NamedTuple, Protocol, TypeVar

from librt.strings import BytesWriter

from liftmq.broker.broker import Broker
from liftmq.broker.growth.router import Diverted
from liftmq.broker.produce.put_result import PutResult
from liftmq.broker.proxy_session import ProxySession, SendCheckBack
from liftmq.client.errors import ClientError, UnreachableError
from liftmq.net.channel import ChannelPool
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import GroupConfig, TopicConfig
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions import pop
from liftmq.protocol.extensions.growth import STORED_ON_FIELD
from liftmq.protocol.extensions.pop import AckRequest, PopRequest, PopResult
from liftmq.protocol.extensions.proxying import (
    AnnouncedClient,
    Announcement,
    GroupOpening,
    Resolution,
    TopicOpening,
)
from liftmq.protocol.message.batch import write_batch_entry
from liftmq.protocol.message.recall import RecallHandle
from liftmq.protocol.message.record import Message
from liftmq.protocol.remoting.command import Command
from liftmq.proxy.codec.failures import Unanswered, Unreachable

T = TypeVar("T")

# Longer than a broker waits for its disk or its slaves, so that the broker's own verdict comes first.
TIMEOUT: Final = 6.0
# For look-ups, which a silent broker must not hold up for the others.
QUICK_TIMEOUT: Final = 2.0
# Bytes of messages from this process's broker whose leases wait for the log. Past it, receives wait.
MAX_UNSETTLED: Final = 64 * 1024 * 1024


class Stored(NamedTuple):
    broker_name: str
    queue_offset: int  # Of the first message.
    log_offset: int
    recall_handle: str | None


class Link(Protocol):
    async def send(self, topic: str, queue_id: int, messages: list[Message]) -> Stored: ...

    async def receive(self, ask: PopRequest) -> PopResult: ...

    async def settle(self, settlement: AckRequest) -> list[bool]: ...

    async def decide(self, decision: Resolution) -> None: ...

    async def recall(self, topic: str, handle: str) -> None: ...

    async def open_topic(self, opening: TopicOpening) -> TopicConfig: ...

    async def open_group(self, opening: GroupOpening) -> GroupConfig: ...

    async def announce(self, guests: list[AnnouncedClient]) -> None: ...


class RemoteLink:
    def __init__(self, name: str, address: str, pool: ChannelPool, on_doubt: Callable[[], None]) -> None:
        """`on_doubt` is called when the broker's master may no longer be at this address."""
        self.address = address
        self._name = name
        self._pool = pool
        self._on_doubt = on_doubt

    async def _call(self, request: Command, timeout: float = TIMEOUT) -> Command:
        try:
            channel = self._pool.connected(self.address) or await self._pool.get(self.address, QUICK_TIMEOUT)
            reply = await channel.request(request, timeout)
        except ClientError as error:
            self._on_doubt()
            kind = Unreachable if isinstance(error, UnreachableError) else Unanswered
            raise kind(f"{self._name}: {error}") from None
        if reply.code == Status.SUCCESS:
            return reply
        if reply.code == Status.SERVICE_NOT_AVAILABLE:
            self._on_doubt()
        raise Refusal(reply.code, reply.remark or f"{self._name} answered with code {reply.code}")

    async def send(self, topic: str, queue_id: int, messages: list[Message]) -> Stored:
        first = messages[0]
        fields = {
            "a": topic,
            "b": topic,
            "e": str(queue_id),
            "f": "0",
            "g": str(first.born_time_ms),
            "h": "0",
        }
        if len(messages) == 1:
            fields["i"] = first.property_index.data.decode()
            request = Command(Request.SEND_MESSAGE_V2, fields, first.body)
        else:
            packed = BytesWriter()
            for each in messages:
                write_batch_entry(packed, each.body, each.property_index.data)
            request = Command(Request.SEND_BATCH_MESSAGE, fields | {"m": "true"}, packed.getvalue())
        answer = (await self._call(request)).fields
        return Stored(
            answer.get(STORED_ON_FIELD, self._name),
            int(answer["queueOffset"]),
            int(answer["msgId"].partition(",")[0][-16:], 16),
            answer.get("recallHandle"),
        )

    async def receive(self, ask: PopRequest) -> PopResult:
        reply = await self._call(pop.pop_command(ask), ask.wait_ms / 1000 + TIMEOUT)
        return pop.decode(reply.body, PopResult)

    async def settle(self, settlement: AckRequest) -> list[bool]:
        return pop.decode((await self._call(pop.ack_command(settlement))).body, list[bool])

    async def decide(self, decision: Resolution) -> None:
        await self._call(Command(Request.DECIDE_TRANSACTION, body=fastjson.encode(decision)))

    async def recall(self, topic: str, handle: str) -> None:
        await self._call(Command(Request.RECALL_MESSAGE, {"topic": topic, "recallHandle": handle}))

    async def open_topic(self, opening: TopicOpening) -> TopicConfig:
        reply = await self._call(Command(Request.OPEN_TOPIC, body=fastjson.encode(opening)), QUICK_TIMEOUT)
        return fastjson.decode(reply.body, TopicConfig)

    async def open_group(self, opening: GroupOpening) -> GroupConfig:
        reply = await self._call(Command(Request.OPEN_GROUP, body=fastjson.encode(opening)), QUICK_TIMEOUT)
        return fastjson.decode(reply.body, GroupConfig)

    async def announce(self, guests: list[AnnouncedClient]) -> None:
        await self._call(Command(Request.ANNOUNCE_GUESTS, body=fastjson.encode(Announcement(guests))))


class _Receiver:
    def __init__(self, outcome: "asyncio.Future[PopResult | Refusal]") -> None:
        self.outcome = outcome

    def is_abandoned(self) -> bool:
        return self.outcome.done()

    def can_be_answered(self) -> bool:
        return True

    def answer(self, outcome: PopResult | Refusal) -> None:
        self.outcome.set_result(outcome)


class LocalLink:
    def __init__(self, broker: Broker, ask: SendCheckBack, over_remoting: RemoteLink) -> None:
        self.name = broker.settings.broker_name
        self.when_decided = broker.ack_policy.when_decided
        self._broker = broker
        self._reception = ProxySession(broker, ask)
        self._over_remoting = over_remoting
        self._loop = asyncio.get_running_loop()
        self._unsettled = 0

    @property
    def is_master(self) -> bool:
        return self._broker.store.write_refusal is None

    def close(self) -> None:
        self._reception.close()

    def _settled(self, is_send: bool = False) -> "asyncio.Future[None]":
        """Done once all that is in the log is as safe as the broker promises."""
        future: asyncio.Future[None] = self._loop.create_future()
        self.when_decided(functools.partial(_pass_verdict, future), is_send)
        return future

    def store(self, topic: str, queue_id: int, messages: list[Message]) -> PutResult:
        """The sender must not be told before `when_settled` says so. It can also raise Diverted."""
        sending, found = self._broker.sending, self._broker.topics.get(topic)
        if len(messages) == 1:
            return sending.send(found, queue_id, messages[0])
        return sending.send_batch(found, queue_id, messages)

    async def send(self, topic: str, queue_id: int, messages: list[Message]) -> Stored:
        try:
            receipt = self.store(topic, queue_id, messages)
        except Diverted:  # The topic is growing, and the Remoting front relays such sends.
            return await self._over_remoting.send(topic, queue_id, messages)
        await self._settled(is_send=True)
        return Stored(self.name, receipt.queue_offset, receipt.log_offset, receipt.recall_handle)

    async def receive(self, ask: PopRequest) -> PopResult:
        if not ask.is_probe and self._unsettled > MAX_UNSETTLED:
            raise Refusal(Status.SYSTEM_BUSY, "too many received messages are waiting for the log")
        receiver = _Receiver(self._loop.create_future())
        try:
            outcome = self._broker.held_pops.receive(ask, receiver) or await receiver.outcome
        except OSError as error:
            raise Refusal(Status.SYSTEM_ERROR, f"cannot read the store: {error}") from None
        if isinstance(outcome, Refusal):
            raise outcome
        if outcome.deliveries:
            size = sum([len(each.record) for each in outcome.deliveries])
            self._unsettled += size
            try:
                await self._settled()
            finally:
                self._unsettled -= size
        return outcome

    async def settle(self, settlement: AckRequest) -> list[bool]:
        held = self._broker.pop_acks.settle(settlement)
        await self._settled()
        return held

    async def decide(self, decision: Resolution) -> None:
        self._reception.decide(decision)
        await self._settled()

    async def recall(self, topic: str, handle: str) -> None:
        await self._broker.jobs.run(self._broker.timers.recalling(topic, RecallHandle.decode(handle)))
        await self._settled()

    async def open_topic(self, opening: TopicOpening) -> TopicConfig:
        return await self._safely(lambda: self._reception.open_topic(opening))

    async def open_group(self, opening: GroupOpening) -> GroupConfig:
        return await self._safely(lambda: self._reception.open_group(opening))

    async def announce(self, guests: list[AnnouncedClient]) -> None:
        await self._safely(lambda: self._reception.announce(guests))

    async def _safely(self, work: Callable[[], T]) -> T:
        """For work that seldom appends to the log."""
        log_end = self._broker.store.log.end
        result = work()
        if self._broker.store.log.end > log_end:
            await self._settled()
        return result


def _pass_verdict(future: "asyncio.Future[None]", status: int, remark: str) -> None:
    if future.done():
        return
    if status == Status.SUCCESS:
        future.set_result(None)
    else:
        future.set_exception(in_doubt(status, remark))


def in_doubt(status: int, remark: str) -> Refusal:
    """For what is in the log, and did not become as safe as the broker promises."""
    return Refusal(status, f"it may or may not last: {remark}")
