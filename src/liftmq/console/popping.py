"""Pop and ack over HTTP. Nothing is kept between requests: a receipt holds all that its ack needs."""

import asyncio
import base64
import contextlib
import random
from collections.abc import Callable
from typing import Final

import msgspec

from liftmq.client.admin.aio import Admin
from liftmq.client.admin.base import master
from liftmq.client.admin.messages import stored_message
from liftmq.client.admin_types import StoredMessage
from liftmq.client.errors import ClientError, UnreachableError, UsageError
from liftmq.protocol.extensions import pop
from liftmq.protocol.message.record import Record

MAX_UNPACKED: Final = 8 * 1024 * 1024


class InFlightMessage(msgspec.Struct):
    """A popped message. `receipt` is its receipt handle with its broker and topic, as text."""

    message: StoredMessage
    attempt: int
    receipt: str


class PoppingAdmin(Admin):
    """The admin client, with the pops and acks that the API makes for a user."""

    async def pop_from_any(
        self, request: pop.PopRequest, is_wanted: Callable[[], bool]
    ) -> list[InFlightMessage]:
        """Pop from any master. It waits with probes, so that nothing is popped for a caller who has gone."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + request.wait_ms / 1000
        brokers = (await self._route(request.topic)).broker_datas
        masters = {each.broker_name: each.master for each in brokers if each.master is not None}
        if not masters:
            raise UnreachableError("no broker of the topic has a master at present")
        while is_wanted():
            failures: dict[str, ClientError] = {}
            for name in random.sample(list(masters), len(masters)):
                try:
                    result = await self._pop(masters[name], msgspec.structs.replace(request, wait_ms=0))
                except ClientError as error:
                    failures[name] = error
                    continue
                if result.deliveries:
                    return await self._unpack(name, request, result)
            masters = {name: address for name, address in masters.items() if name not in failures}
            if not masters:
                raise failures.popitem()[1]
            if (left_ms := int((deadline_s - loop.time()) * 1000)) <= 0:
                break
            await self._wait_for_any(list(masters.values()), request.as_probe(left_ms))
        return []

    async def _unpack(
        self, broker: str, request: pop.PopRequest, result: pop.PopResult
    ) -> list[InFlightMessage]:
        """A few compressed bytes can stand for very many, so what does not fit is given back."""
        found: list[InFlightMessage] = []
        surplus: list[str] = []
        size = 0
        for queue_id, offset, attempt, record in result.deliveries:
            receipt = (broker, request.topic, pop.ReceiptHandle(queue_id, offset, result.pop_id))
            text = base64.urlsafe_b64encode(pop.encode(receipt)).decode()
            if size >= MAX_UNPACKED:
                surplus.append(text)
            else:
                found.append(InFlightMessage(stored_message(Record(record), broker), attempt, text))
                size += len(found[-1].message.body)
        if surplus:
            with contextlib.suppress(ClientError):  # Then they return after their invisible time.
                await self.ack(request.group, surplus, "release", 0)
        return found

    async def _wait_for_any(self, addresses: list[str], request: pop.PopRequest) -> None:
        waits = [asyncio.ensure_future(self._pop(each, request)) for each in addresses]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
        if any(each.exception() for each in done):
            await asyncio.sleep(0.1)

    async def _pop(self, address: str, request: pop.PopRequest) -> pop.PopResult:
        timeout_s = self._timeout_s + request.wait_ms / 1000
        reply = await self._pool.call(address, pop.pop_command(request), timeout_s)
        return pop.decode(reply.body, pop.PopResult)

    async def ack(self, group: str, receipts: list[str], action: pop.AckAction, delay_ms: int) -> list[bool]:
        """Says of each receipt whether it still held."""
        places: dict[tuple[str, str], dict[int, pop.ReceiptHandle]] = {}
        for index, (broker, topic, receipt) in enumerate(map(_read_receipt, receipts)):
            places.setdefault((broker, topic), {})[index] = receipt
        brokers = {each.broker_name: each for each in await self._brokers()}
        held: dict[int, bool] = {}
        for (broker, topic), chosen in places.items():
            if broker not in brokers:
                raise UnreachableError("a receipt names a broker that is not registered at present")
            request = pop.ack_command(pop.AckRequest(group, topic, action, list(chosen.values()), delay_ms))
            reply = await self._pool.call(master(brokers[broker]), request, self._timeout_s)
            held.update(zip(chosen, pop.decode(reply.body, list[bool]), strict=True))
        return [held[index] for index in range(len(receipts))]


def _read_receipt(text: str) -> tuple[str, str, pop.ReceiptHandle]:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=tuple[str, str, pop.ReceiptHandle])
    except (ValueError, msgspec.DecodeError):
        raise UsageError("a receipt is not one that a receive gave") from None
