"""What a consumer says about a message that it holds: done, later, or never."""

from typing import Final

from liftmq.acl.rules import Right
from liftmq.clock import Clock
from liftmq.protocol.extensions.pop import AckAction, AckRequest, ReceiptHandle
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.backend.renewals import Place, Renewals
from liftmq.proxy.codec.failures import OK, Failure, group_name, topic_name
from liftmq.proxy.codec.handles import decode_handle, encode_handle
from liftmq.proxy.grpc.http2 import Call
from liftmq.proxy.handlers.receives import invisible_time

STALE_TEXT: Final = "the lease has run out, or is not of this group and topic"


class InFlightCalls:
    def __init__(self, clients: Clients, brokers: Brokers, renewals: Renewals, clock: Clock) -> None:
        self._clients = clients
        self._brokers = brokers
        self._renewals = renewals
        self._clock = clock

    def names(self, client: Client, request: wire.Ack | wire.Change | wire.GiveUp) -> tuple[str, str]:
        group, topic = group_name(request.group), topic_name(request.topic)
        self._clients.require(client, topic, Right.SUB, group)
        return group, topic

    async def settle(
        self, call: Call, place: Place, action: AckAction, receipts: list[ReceiptHandle], delay: int = 0
    ) -> list[bool]:
        settlement = AckRequest(place[1], place[2], action, receipts, delay)
        held = await self._brokers.insist(place[0], call, lambda link: link.settle(settlement))
        self._renewals.remove(place, receipts)
        return held

    async def change(self, call: Call, client: Client, request: wire.Change) -> wire.ChangeReply:
        """A push consumer says by this that the message failed, and a simple one that it needs more time."""
        group, topic = self.names(client, request)
        delay = invisible_time(request.invisible, least=0)
        name, receipt = decode_handle(request.handle)
        action: AckAction = "release" if request.is_uncounted else "renew" if receipt.expires_ms else "retry"
        if not (await self.settle(call, (name, group, topic), action, [receipt], delay))[0]:
            raise Failure(wire.INVALID_RECEIPT_HANDLE, STALE_TEXT)
        if receipt.expires_ms:
            receipt = receipt._replace(expires_ms=self._clock.now_ms() + delay)
        return wire.ChangeReply(status=OK, handle=encode_handle(name, receipt))

    async def give_up(self, call: Call, client: Client, request: wire.GiveUp) -> wire.Reply:
        group, topic = self.names(client, request)
        name, receipt = decode_handle(request.handle)
        if (await self.settle(call, (name, group, topic), "bury", [receipt]))[0]:
            return wire.Reply(status=OK)
        # On any other code an SDK would repeat this for ever, and hold up the messages behind it.
        text = "OK: the lease had ended, so the message is left to its next holder"
        return wire.Reply(status=wire.Status(code=wire.OK, text=text))
