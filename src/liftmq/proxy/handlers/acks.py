"""SDKs acknowledge a message a call. The acks of one turn of the loop go to their broker together."""

from typing import Final

from librt.strings import BytesWriter

from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import MAX_POPPED, ReceiptHandle
from liftmq.proxy import wire
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client
from liftmq.proxy.backend.renewals import Place
from liftmq.proxy.codec.failures import ENCODED_OK, Failure, fail, status_of
from liftmq.proxy.codec.handles import decode_handle
from liftmq.proxy.codec.protobuf import write_bytes, write_text
from liftmq.proxy.grpc.http2 import Call
from liftmq.proxy.handlers.in_flight import STALE_TEXT, InFlightCalls

_STALE: Final = status_of(Failure(wire.INVALID_RECEIPT_HANDLE, STALE_TEXT))


class _Entry:
    def __init__(self, ack: "_Ack", message_id: str, handle: str) -> None:
        self.ack = ack
        self.message_id = message_id
        self.handle = handle
        self.status = ENCODED_OK


class _Ack:
    """One call, which is answered when the last of its entries has an outcome."""

    def __init__(self, call: Call, count: int) -> None:
        self.call = call
        self.entries: list[_Entry] = []
        self._left = count
        self._failure: wire.Status | None = None

    def conclude(self, entry: _Entry, failure: wire.Status | None) -> None:
        if failure is not None:
            entry.status = failure.SerializeToString()
            # SDKs read only the overall status, and take "mixed results" for success.
            if self._failure is None or self._failure.code == wire.INVALID_RECEIPT_HANDLE:
                self._failure = failure  # One that is worth a retry prevails.
        self._left -= 1
        if self._left == 0:
            self.call.answer(self._reply())
            self.entries.clear()  # They point back here.

    def _reply(self) -> bytes:
        """An AckReply."""
        reply = BytesWriter()
        write_bytes(reply, 1, ENCODED_OK if self._failure is None else self._failure.SerializeToString())
        for entry in self.entries:
            acked = BytesWriter()
            write_text(acked, 1, entry.message_id)
            write_text(acked, 2, entry.handle)
            write_bytes(acked, 3, entry.status)
            write_bytes(reply, 2, acked.getvalue())
        return reply.getvalue()


class _Batch:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.receipts: list[ReceiptHandle] = []

    def conclude(self, held: list[bool]) -> None:
        for index, entry in enumerate(self.entries):
            entry.ack.conclude(entry, None if held[index] else _STALE)

    def refuse(self, failure: wire.Status) -> None:
        for entry in self.entries:
            entry.ack.conclude(entry, failure)


class Acks:
    def __init__(self, settling: InFlightCalls, spawn: Spawn) -> None:
        self._settling = settling
        self._spawn = spawn
        self._gathering: dict[Place, _Batch] = {}

    def ack(self, call: Call, client: Client, request: wire.Ack) -> None:
        group, topic = self._settling.names(client, request)
        listed = request.entries
        if not 0 < len(listed) <= MAX_POPPED:
            raise Failure(wire.BAD_REQUEST, f"an ack names from 1 to {MAX_POPPED} messages")
        ack = _Ack(call, len(listed))
        for held in listed[:]:
            entry = _Entry(ack, held.message_id, held.handle)
            ack.entries.append(entry)
            try:
                name, receipt = decode_handle(entry.handle)
            except Failure as failure:
                ack.conclude(entry, status_of(failure))
                continue
            batch = self._batch_for((name, group, topic))
            batch.entries.append(entry)
            batch.receipts.append(receipt)

    def _batch_for(self, place: Place) -> _Batch:
        batch = self._gathering.get(place)
        if batch is None or len(batch.entries) == MAX_POPPED:
            batch = self._gathering[place] = _Batch()
            self._spawn(self._settle(place, batch))
        return batch

    async def _settle(self, place: Place, batch: _Batch) -> None:
        """It starts once this turn's sockets have been read."""
        if self._gathering.get(place) is batch:
            del self._gathering[place]
        try:
            held = await self._settling.settle(batch.entries[0].ack.call, place, "ack", batch.receipts)
        except Refusal as refusal:
            batch.refuse(status_of(refusal))
        except Exception as error:
            for entry in batch.entries:
                fail(entry.ack.call, error)
        else:
            batch.conclude(held)
