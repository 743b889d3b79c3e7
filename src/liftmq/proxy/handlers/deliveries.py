"""Hands the messages that a receive has leased to its client, and gives back those that it cannot."""

import asyncio
import contextlib
from typing import Final

from liftmq.client.messages import compression
from liftmq.protocol.extensions.pop import PopResult, ReceiptHandle
from liftmq.protocol.message.record import Record
from liftmq.proxy import wire
from liftmq.proxy.backend.clients import Client
from liftmq.proxy.backend.renewals import Place, Renewals
from liftmq.proxy.codec.bodies import Body, large_body, small_body
from liftmq.proxy.codec.encoder import MessageEncoder, id_of
from liftmq.proxy.codec.failures import OK, Failure
from liftmq.proxy.codec.handles import encode_handle
from liftmq.proxy.grpc.http2 import Call

MIN_INVISIBLE: Final = 10_000
# The broker bounds a receive's messages as stored, and this bounds them once decompressed.
MAX_UNPACKED: Final = 8 * 1024 * 1024

_FOUND: Final = wire.Received(status=OK).SerializeToString()

# A Received up to its body's bytes, and the body.
_Encoded = tuple[bytes, Body]


def congestion() -> Failure:
    return Failure(wire.TOO_MANY_REQUESTS, "the connection has too many unread replies")


class Deliveries:
    def __init__(self, renewals: Renewals) -> None:
        self._renewals = renewals
        self._large = asyncio.Lock()  # One reply at a time may hold large bodies, which bounds memory.

    async def hand_over(
        self, call: Call, client: Client, place: Place, topic: wire.Name, received: PopResult, renews: bool
    ) -> None:
        expires = 0 if renews else received.invisible_until_ms
        receipts = [
            ReceiptHandle(each.queue_id, each.offset, received.pop_id, expires)
            for each in received.deliveries
        ]
        async with contextlib.AsyncExitStack() as held:
            messages = await self._encode(
                call, client, place, MessageEncoder(topic), received, receipts, held
            )
            if call.connection.is_congested:  # Its other receives were answered while this one took.
                self._renewals.give_back(place, receipts)
                raise congestion()
            given = [] if call.is_over else receipts[: len(messages)]
            self._renewals.give_back(place, receipts[len(given) :])
            if not given:
                return
            if renews:
                self._renewals.add(client, call.connection, place, given)
            call.on_close = lambda is_whole: None if is_whole else self._renewals.give_back(place, given)
            await _write(call, messages)

    async def _encode(
        self,
        call: Call,
        client: Client,
        place: Place,
        outlet: MessageEncoder,
        received: PopResult,
        receipts: list[ReceiptHandle],
        held: contextlib.AsyncExitStack,
    ) -> list[_Encoded]:
        """As many of the first messages as one reply may hold."""
        messages: list[_Encoded] = []
        max_reply, pacer = client.max_reply, call.connection.front.pacer
        unpacked, has_lock = 0, False
        for delivery, receipt in zip(received.deliveries, receipts, strict=True):
            if pacer.is_spent():
                await pacer.wait_for_time()
            if unpacked >= MAX_UNPACKED or call.is_over or call.connection.is_congested:
                break
            record = Record(delivery.record)
            body = small_body(record, max_reply)
            if body is None:
                if not has_lock:
                    has_lock = True
                    await held.enter_async_context(self._large)
                if call.is_over:
                    break
                body = await asyncio.to_thread(large_body, record, max_reply, compression.MAX_UNPACKED)
            unpacked += body.unpacked
            head = outlet.delivery_head(record, body, encode_handle(place[0], receipt), delivery.attempt)
            if max_reply is not None and len(head) + body.size > max_reply:
                if messages:  # Behind others of its message group it would never use up an attempt.
                    break
                # Its SDK would drop the whole reply, and ask for the same again.
                self._renewals.give_back(place, [receipt], MIN_INVISIBLE, "retry")
                self._renewals.give_back(place, receipts[1:])
                message_id = id_of(record, record.properties())
                text = f"the message {message_id} is over the {max_reply} bytes that this SDK reads"
                raise Failure(wire.MESSAGE_BODY_TOO_LARGE, text)
            messages.append((head, body))
        return messages


async def _write(call: Call, messages: list[_Encoded]) -> None:
    if sum([body.size for _, body in messages]) <= compression.PIECE:
        call.write([_FOUND, *[b"".join([head, *body.pieces]) for head, body in messages]])
        return
    call.write([_FOUND])
    for head, body in messages:
        call.begin_message(head, body.size)
        while body.pieces and not call.is_over:
            call.write_bytes(body.pieces.pop(0))
            await call.connection.front.pacer.wait_for_time()
