"""Sends. One that this process's broker takes at once needs no task, and `Producing` places the others."""

from typing import Final

from mypy_extensions import mypyc_attr

from liftmq.acl.rules import Right
from liftmq.broker.growth.router import Diverted
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.backend.directory import Directory, TopicRouting
from liftmq.proxy.backend.links import in_doubt
from liftmq.proxy.codec.decoder import SendBatch
from liftmq.proxy.codec.failures import Failure, fail, topic_name
from liftmq.proxy.grpc.http2 import Call
from liftmq.proxy.handlers.pending import Producing

MAX_BATCH: Final = 4096
_SUCCESS: Final[int] = Status.SUCCESS
_PUB: Final = Right.PUB
_TRANSACTION: Final[int] = wire.TRANSACTION


@mypyc_attr(acyclic=True)
class _Unsettled:
    """A reply that waits for the log."""

    def __init__(self, call: Call, reply: bytes) -> None:
        self._call = call
        self._reply = reply

    def __call__(self, status: int, remark: str) -> None:
        if status == _SUCCESS:
            self._call.answer(self._reply)
        else:
            fail(self._call, in_doubt(status, remark))


class Sends:
    def __init__(
        self,
        clients: Clients,
        brokers: Brokers,
        directory: Directory,
        producing: Producing,
        max_body: int,
        clock: Clock,
        spawn: Spawn,
    ) -> None:
        self._clients = clients
        self._brokers = brokers
        self._directory = directory
        self._topics = directory.topics
        self._producing = producing
        self._max_body = max_body
        self._clock = clock
        self._spawn = spawn
        # By topic, the sends that wait for its route. Later ones wait behind them, which keeps their order.
        self._lines: dict[str, list[tuple[Call, Client, SendBatch]]] = {}

    def send(self, call: Call, client: Client, request: wire.Send) -> None:
        listed = request.messages
        if not 0 < len(listed) <= MAX_BATCH:
            raise Failure(wire.MESSAGE_CORRUPTED, f"a send holds from 1 to {MAX_BATCH} messages")
        sent = listed[:]
        name = sent[0].topic.name
        topic = self._topics.peek(name)
        if topic is None:
            topic_name(sent[0].topic)
        self._clients.require(client, name, _PUB)
        connection = call.connection
        if connection.is_overloaded:
            raise Failure(wire.TOO_MANY_REQUESTS, "the sends that are under way take all the room there is")
        parcel = SendBatch(sent, name, self._max_body, connection.born_host, self._clock.now_ms())
        call.add_work(parcel.unpacked)
        if len(self._lines) > 0 and name in self._lines:
            self._lines[name].append((call, client, parcel))
        elif topic is None:
            self._lines[name] = [(call, client, parcel)]
            self._spawn(self._await_route(name))
        else:
            self._place(call, client, parcel, topic)

    async def _await_route(self, name: str) -> None:
        topic = None
        try:
            topic = await self._directory.topic(name, may_create=True)
        except Exception as error:  # The others came after the question was asked, so they ask again.
            fail(self._lines[name].pop(0)[0], error)
        for call, client, parcel in self._lines.pop(name):
            try:
                self._place(call, client, parcel, topic)
            except Exception as error:
                fail(call, error)

    def _place(self, call: Call, client: Client, parcel: SendBatch, topic: TopicRouting | None) -> None:
        place = None
        if (
            topic is not None
            and topic.takes(parcel.kind)
            and parcel.kind != _TRANSACTION
            and not call.is_over
        ):
            place = self._producing.place(topic, parcel.group)
            if self._store_here(call, parcel, place[0], place[1]):
                return
        self._producing.deliver(call, client, parcel, place)

    def _store_here(self, call: Call, parcel: SendBatch, broker_name: str, queue_id: int) -> bool:
        own = self._brokers.local(broker_name)
        if own is None:
            return False
        try:
            receipt = own.store(parcel.topic, queue_id, parcel.messages)
        except (Refusal, Diverted):  # Nothing is stored. `Producing` asks again, and knows what to do then.
            return False
        reply = parcel.reply(receipt.queue_offset, "", receipt.recall_handle or "")
        own.when_decided(_Unsettled(call, reply), True)
        return True
