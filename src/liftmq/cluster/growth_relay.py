"""Carries the sends that a funnel diverts to the broker that takes them, and brings its answers back."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Final

from liftmq.broker.growth.router import Diverted
from liftmq.cluster.growth_peers import GrowthPeers
from liftmq.net.errors import ClientError, UnreachableError
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import MalformedError, Refusal
from liftmq.protocol.extensions.growth import STORED_ON_FIELD
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.send_fields import SHORT_FIELDS, send_fields_of
from liftmq.remoting.connection import Connection, WaitingCommand
from liftmq.store.store import Store

MAX_SENDS: Final = 16_000
MAX_BYTES: Final = 64 * 1024 * 1024
_CONNECT_TIMEOUT: Final = 2.0
_TIMEOUT: Final = 6.0


class GrowthRelay:
    """`send` takes a send as if it had just arrived."""

    def __init__(
        self, peers: GrowthPeers, store: Store, send: Callable[[Connection, Command], object]
    ) -> None:
        self._peers = peers
        self._store = store
        self._send = send
        self._count = 0
        self._bytes = 0
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}
        self._paused: dict[str, list[tuple[Connection, Command]]] = {}
        # A lock is granted in order, so no send overtakes one that waits for the connection.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def take(self, connection: Connection, request: Command, diverted: Diverted) -> None:
        if self._store.write_refusal is not None:  # Its master may have stopped funnelling.
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, self._store.write_refusal)
        if self._count >= MAX_SENDS or self._bytes >= MAX_BYTES:
            raise Refusal(Status.SYSTEM_BUSY, f"too many sends are on their way to {diverted.host}")
        self._account(connection, request, 1)
        topic = diverted.plan.topic
        if topic in self._paused:
            self._paused[topic].append((connection, request))
            return
        task = asyncio.create_task(self._carry(connection, request, diverted))
        self._tasks.setdefault(topic, set()).add(task)
        task.add_done_callback(self._tasks[topic].discard)

    @contextlib.asynccontextmanager
    async def drained(self, topic: str) -> AsyncIterator[None]:
        """Inside, none of the topic's sends is on its way. Those that come meanwhile go on afterwards."""
        self._paused[topic] = []
        try:
            if tasks := self._tasks.get(topic):
                await asyncio.wait(tasks)
            self._tasks.pop(topic, None)
            yield
        finally:
            for connection, request in self._paused.pop(topic):
                self._account(connection, request, -1)
                try:
                    self._send(connection, request)
                except Refusal as refusal:
                    _answer(connection, request, request.refuse(refusal))
                except MalformedError as error:
                    _answer(connection, request, request.refuse(Refusal(Status.MESSAGE_ILLEGAL, str(error))))

    async def stop(self) -> None:
        tasks = [task for tasks in self._tasks.values() for task in tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _account(self, connection: Connection, request: Command, sign: int) -> None:
        self._count += sign
        self._bytes += sign * (len(request.body) + sum(map(len, request.fields.values())))
        connection.owed_replies += sign

    async def _carry(self, connection: Connection, request: Command, diverted: Diverted) -> None:
        host = diverted.host
        # If a failover took the funnel back, the key's next message would be stored among the older ones.
        log_end = self._store.log.end
        try:
            answer = await self._request(host, _relayed(connection, request, diverted))
            reply = request.reply({**answer.fields, STORED_ON_FIELD: host}, b"", answer.code, answer.remark)
        except UnreachableError as error:
            reply = request.reply(status=diverted.status, remark=f"{diverted.remark}: {error}")
            log_end = 0
        except ClientError as error:
            remark = f"the message may or may not be stored on {host}: {error}"
            reply = request.reply(status=Status.SYSTEM_ERROR, remark=remark)
        finally:
            self._account(connection, request, -1)
        _answer(connection, request, reply, log_end)

    async def _request(self, host: str, request: Command) -> Command:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT), self._turns[host]:
                channel = await self._peers.pool.get(await self._peers.master(host))
        except TimeoutError:
            raise UnreachableError(f"no connection within {_CONNECT_TIMEOUT:.0f} s") from None
        return await channel.request(request, _TIMEOUT)


def _answer(connection: Connection, request: Command, reply: Command, log_end: int = 0) -> None:
    if not request.is_one_way:
        connection.send_when_decided(WaitingCommand(log_end, reply))


def _relayed(connection: Connection, request: Command, diverted: Diverted) -> Command:
    """The send's own fields under their short names, without its signature."""
    names = zip(SHORT_FIELDS.all, send_fields_of(request.code).all, strict=True)
    fields = {short: request.fields[name] for short, name in names if name in request.fields}
    fields[SHORT_FIELDS.queue_id] = str(diverted.lane)
    if request.code == Request.SEND_BATCH_MESSAGE:
        fields[SHORT_FIELDS.is_batch] = "true"
    fields |= {"growthId": str(diverted.plan.id), "bornHost": connection.born_host.hex()}
    return Command(Request.RELAY_MESSAGE, fields, request.body)
