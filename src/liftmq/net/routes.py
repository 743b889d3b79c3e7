"""Finding brokers: the name servers, and the routes that they hand out."""

import asyncio
import os
import re
from collections.abc import Sequence
from typing import Final, TypeVar

from liftmq.net.channel import ChannelPool
from liftmq.net.errors import ClientError, NoReplyError, ServerError, UnreachableError, UsageError, bad_reply
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.bodies.routes import BrokerData, ClusterInfo, TopicRoute
from liftmq.protocol.codes import Perm, Request, Status
from liftmq.protocol.errors import MalformedError, quoted
from liftmq.protocol.message.hosts import split_address
from liftmq.protocol.remoting.command import Command

T = TypeVar("T")

_MAX_QUEUES: Final = 65_536


def parse_name_servers(address: str | Sequence[str] | None) -> list[str]:
    """`host:port` items, listed or joined by `;` or `,`. None reads NAMESRV_ADDR."""
    if address is None:
        address = os.environ.get("NAMESRV_ADDR", "")
    text = address if isinstance(address, str) else ";".join(address)
    # Aliyun's console shows its endpoints with a scheme, though they do not speak HTTP.
    addresses = [item.removeprefix("http://").rstrip("/") for item in re.findall(r"[^;,\s]+", text)]
    if not addresses:
        raise UsageError("no name server is given: pass its host:port, or set NAMESRV_ADDR")
    for item in addresses:
        try:
            if "/" in split_address(item)[0]:
                raise MalformedError(item)
        except MalformedError:
            raise UsageError(f"the name server address {quoted(item)} is not of the form host:port") from None
    return addresses


def read_body(reply: Command, shape: type[T]) -> T:
    try:
        return fastjson.decode(reply.body, shape)
    except MalformedError as error:
        raise bad_reply(error) from None


def read_number(reply: Command, name: str) -> int:
    try:
        return int(reply.fields[name])
    except (KeyError, ValueError):
        raise bad_reply(f"it has no number in the field {name}") from None


class NameServers:
    """Asks whichever answered last, and the others when that one does not."""

    def __init__(self, addresses: list[str], pool: ChannelPool) -> None:
        self.addresses = addresses
        self._pool = pool
        self._preferred = 0

    async def call(self, code: int, fields: dict[str, str], timeout_s: float) -> Command:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + timeout_s
        count = len(self.addresses)
        first = self._preferred
        failures: list[ClientError] = []
        for tried in range(count):
            index = (first + tried) % count
            address = self.addresses[index]
            # A silent server must leave time for the others.
            share_s = (deadline_s - loop.time()) / (count - tried)
            try:
                reply = await self._pool.request(address, Command(code, dict(fields)), share_s)
            except (UnreachableError, NoReplyError) as error:
                failures.append(error)
                continue
            if reply.code == Status.SUCCESS:
                self._preferred = index
                return reply
            remark = reply.remark
            if reply.code == Status.REQUEST_CODE_NOT_SUPPORTED:
                remark += ", so this may be a broker's port and not a name server's"
            refusal = ServerError(address, reply.code, remark)
            if reply.code not in (Status.SYSTEM_ERROR, Status.SYSTEM_BUSY):
                self._preferred = index
                raise refusal
            failures.append(refusal)
        raise _none_answers(failures)

    async def route(self, topic: str, timeout_s: float) -> TopicRoute | None:
        """None if no broker has the topic."""
        try:
            reply = await self.call(Request.GET_ROUTEINFO_BY_TOPIC, {"topic": topic}, timeout_s)
        except ServerError as error:
            if error.status == Status.TOPIC_NOT_EXIST:
                return None
            raise
        return read_body(reply, TopicRoute)

    async def cluster(self, timeout_s: float) -> ClusterInfo:
        return read_body(await self.call(Request.GET_BROKER_CLUSTER_INFO, {}, timeout_s), ClusterInfo)

    async def local_ip(self, timeout_s: float) -> str:
        """The address that a connection to a name server leaves from. Raises if there can be none."""
        failures: list[ClientError] = []
        for index, address in enumerate(self.addresses):
            try:
                channel = await self._pool.get(address, timeout_s / len(self.addresses))
            except UnreachableError as error:
                failures.append(error)
            else:
                self._preferred = index
                return channel.local_ip
        raise _none_answers(failures)


def _none_answers(failures: list[ClientError]) -> UnreachableError:
    error = UnreachableError("no name server answers: " + "; ".join(map(str, failures)))
    error.tls_error = next((each.tls_error for each in failures if each.tls_error), None)
    return error


def queues_of(topic: str, counts: dict[str, int]) -> list[MessageQueue]:
    return [
        MessageQueue(broker_name, queue_id, topic)
        for broker_name, count in counts.items()
        for queue_id in range(min(count, _MAX_QUEUES))
    ]


def readable_queues(topic: str, route: TopicRoute) -> list[MessageQueue]:
    counts = {data.broker_name: data.read_queue_nums for data in route.queue_datas if data.perm & Perm.READ}
    return sorted(queues_of(topic, counts))


def reading_address(broker: BrokerData) -> str | None:
    """The master, or else the first slave."""
    return broker.broker_addrs[min(broker.broker_addrs)] if broker.broker_addrs else None
