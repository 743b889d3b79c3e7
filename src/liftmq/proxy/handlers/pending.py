"""Sends that must wait for a broker, the outcomes of transactions, and recalls."""

import asyncio
import itertools
import time
from collections.abc import Collection
from typing import Final

from liftmq.acl.rules import Right
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import MalformedError, Refusal, quoted
from liftmq.protocol.extensions.proxying import Resolution
from liftmq.protocol.message.recall import RecallHandle
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import PAUSE, Brokers, patience
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.backend.directory import Directory, TopicRouting
from liftmq.proxy.backend.links import Link, Stored
from liftmq.proxy.codec.decoder import SendBatch
from liftmq.proxy.codec.failures import OK, Failure, Unreachable, fail, topic_name
from liftmq.proxy.grpc.http2 import Call

# Nothing was stored, and another broker might take the message.
_ELSEWHERE: Final = (
    Status.SERVICE_NOT_AVAILABLE,
    Status.TOPIC_NOT_EXIST,
    Status.NO_PERMISSION,
    Status.SYSTEM_BUSY,
)


def transaction_id(broker_name: str, log_offset: int, queue_offset: int) -> str:
    """All that any proxy needs to find the half message."""
    return f"{broker_name}:{log_offset}:{queue_offset}"


class Producing:
    def __init__(self, clients: Clients, brokers: Brokers, directory: Directory, spawn: Spawn) -> None:
        self._clients = clients
        self._brokers = brokers
        self._directory = directory
        self._spawn = spawn
        self._turns = itertools.count()

    def place(self, topic: TopicRouting, group: str, refused: Collection[str] = ()) -> tuple[str, int]:
        """A broker and a queue id, which is negative if the broker may choose."""
        return topic.queue_of(group) if group else (self._any_broker(topic, refused), -1)

    def deliver(self, call: Call, client: Client, parcel: SendBatch, place: tuple[str, int] | None) -> None:
        """Stores it and answers the call. `place` is the first to try, if one has been chosen."""
        self._spawn(self._deliver(call, client, parcel, place))

    async def _deliver(
        self, call: Call, client: Client, parcel: SendBatch, place: tuple[str, int] | None
    ) -> None:
        try:
            topic = await self._topic_for(parcel)
            is_half = parcel.kind == wire.TRANSACTION
            if is_half:  # Settings list a topic up to 5 minutes after its first use.
                self._clients.note_producer(client, topic.name)
            name, queue_offset, log_offset, handle = await self._store(call, topic, parcel, place)
            half = transaction_id(name, log_offset, queue_offset) if is_half else ""
            call.answer(parcel.reply(queue_offset, half, handle or ""))
        except Refusal as refusal:
            is_too_late = refusal.status == Status.MESSAGE_ILLEGAL and "timerMaxDelaySec" in refusal.remark
            fail(call, Failure(wire.ILLEGAL_DELIVERY_TIME, refusal.remark) if is_too_late else refusal)
        except Exception as error:
            fail(call, error)

    async def _topic_for(self, parcel: SendBatch) -> TopicRouting:
        directory, name = self._directory, parcel.topic
        topic = directory.topics.peek(name) or await directory.topic(name, may_create=True)
        if not topic.takes(parcel.kind):
            topic = await directory.topic(name, may_create=True, max_age=0)
        if topic.kind is not None and not topic.takes(parcel.kind):
            raise Failure(
                wire.MESSAGE_PROPERTY_CONFLICT_WITH_TYPE,
                f"the topic {name} takes {wire.Kind.Name(topic.kind)} messages, "
                f"and this is a {wire.Kind.Name(parcel.kind)} message",
            )
        return topic

    async def _store(
        self, call: Call, topic: TopicRouting, parcel: SendBatch, place: tuple[str, int] | None
    ) -> Stored:
        """Tries again only where it is certain that nothing was stored, so the proxy makes no duplicates."""
        refused: set[str] = set()
        deadline = None
        while True:
            if call.is_over:  # Its sender has moved on, and this must not land behind what it sent next.
                raise Unreachable("the call has been cancelled")
            name, queue_id = place or self.place(topic, parcel.group, refused)
            place = None
            link: Link | None = None
            try:
                link = self._brokers.link(name)
                return await link.send(topic.name, queue_id, parcel.messages)
            except Refusal as refusal:
                is_outdated = refusal.status == Status.TOPIC_NOT_EXIST or (
                    refusal.status == Status.INVALID_PARAMETER and queue_id >= 0
                )
                if refusal.status not in _ELSEWHERE and not is_outdated:
                    self._directory.topics.doubt(topic.name)
                    raise
                deadline = deadline or time.monotonic() + patience(call)
                is_first = name not in refused
                refused.add(name)
                if time.monotonic() >= deadline:
                    raise
                if is_outdated and is_first:
                    topic = await self._directory.topic(topic.name, may_create=True, max_age=0)
                elif not parcel.group and any(each not in refused for each in topic.writable):
                    topic.silent.add(name)
                    self._directory.topics.doubt(topic.name)
                elif refusal.status != Status.SERVICE_NOT_AVAILABLE:
                    raise
                elif not await self._brokers.relocate(name, link):
                    if not isinstance(refusal, Unreachable):
                        raise
                    await asyncio.sleep(PAUSE)
                    topic = await self._directory.topic(topic.name, may_create=True, max_age=PAUSE)
                    refused = {name}

    def _any_broker(self, topic: TopicRouting, refused: Collection[str]) -> str:
        names = topic.writable
        if len(names) == 1:
            return names[0]
        if refused or topic.silent:
            left = [each for each in names if each not in refused]
            names = [each for each in left if each not in topic.silent] or left or names
        names = names or [each for each in topic.queues if each in topic.silent]
        if not names:
            raise Refusal(Status.NO_PERMISSION, f"the topic {topic.name} is not writable")
        return names[next(self._turns) % len(names)]

    async def end_transaction(self, call: Call, client: Client, outcome: wire.Outcome) -> wire.Reply:
        topic = topic_name(outcome.topic)
        self._clients.require(client, topic, Right.PUB)
        try:
            name, log_offset, queue_offset = outcome.transaction_id.split(":")
            offsets = int(log_offset), int(queue_offset)
            if not all(0 <= each < 2**63 for each in offsets):
                raise ValueError
        except ValueError:
            text = f"{quoted(outcome.transaction_id)} is not a transaction id that a send has returned"
            raise Failure(wire.INVALID_TRANSACTION_ID, text) from None
        if not outcome.message_id:
            raise Failure(wire.ILLEGAL_MESSAGE_ID, "the message id is missing")
        if outcome.decision in (wire.Outcome.COMMIT, wire.Outcome.ROLLBACK):  # Otherwise it stays pending.
            decision = Resolution(
                topic, *offsets, outcome.message_id, outcome.decision == wire.Outcome.COMMIT
            )
            try:
                await self._brokers.insist(name, call, lambda link: link.decide(decision))
            except Refusal as refusal:
                if refusal.status == Status.ILLEGAL_OPERATION:
                    raise Failure(wire.INVALID_TRANSACTION_ID, refusal.remark) from None
                raise
        return wire.Reply(status=OK)

    async def recall(self, call: Call, client: Client, recall: wire.Recall) -> wire.RecallReply:
        topic = topic_name(recall.topic)
        self._clients.require(client, topic, Right.PUB)  # The broker refuses a handle of another topic.
        try:
            handle = RecallHandle.decode(recall.handle)
        except MalformedError as error:
            raise Failure(wire.BAD_REQUEST, str(error)) from None
        await self._brokers.insist(handle.broker_name, call, lambda link: link.recall(topic, recall.handle))
        return wire.RecallReply(status=OK, message_id=handle.message_id)
