"""liftmq's own requests for receiving on lease, which the SDK, the proxy and the console make."""

from collections.abc import Callable

from liftmq.broker.broker import Broker
from liftmq.broker.core.jobs import Job
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions import pop
from liftmq.protocol.extensions.pop import AckRequest, PopRequest, PopResult
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.handlers.pulls import MAX_HELD_PER_CONNECTION
from liftmq.remoting.long_requests import answer_when_done

# From a reply that has only the request's number and encoding, to the whole reply.
Wording = Callable[[Command, PopResult], Command]


class _RemoteReceiver:
    def __init__(self, broker: Broker, connection: Connection, reply: Command, wording: Wording) -> None:
        self._broker = broker
        self._connection = connection
        self._reply = reply
        self._wording = wording

    def is_abandoned(self) -> bool:
        return self._connection.is_ending

    def can_be_answered(self) -> bool:
        return not self._connection.is_congested

    def answer(self, outcome: PopResult | Refusal) -> None:
        if isinstance(outcome, Refusal):
            self._send(self._reply.refuse(outcome))
        elif not outcome.deliveries:
            self._send(self._wording(self._reply, outcome))
        else:
            reply = self._wording(self._reply, outcome)
            self._broker.ack_policy.when_decided(
                lambda status, remark: self._send(
                    reply if status == Status.SUCCESS else reply.refuse(Refusal(Status.SYSTEM_ERROR, remark))
                )
            )

    def _send(self, reply: Command) -> None:
        self._connection.held_pulls -= 1
        self._connection.send(reply)


def receive(
    broker: Broker, connection: Connection, request: Command, ask: PopRequest, wording: Wording
) -> Command | None:
    if request.is_one_way:  # Nobody would get the messages.
        return None
    if ask.wait_ms > 0 and connection.held_pulls >= MAX_HELD_PER_CONNECTION:
        raise Refusal(
            Status.FLOW_CONTROL, f"this connection already has {MAX_HELD_PER_CONNECTION} requests waiting"
        )
    reply = request.reply()
    received = broker.held_pops.receive(ask, _RemoteReceiver(broker, connection, reply, wording))
    if received is None:
        connection.held_pulls += 1
        return None
    return wording(reply, received)


def _packed(reply: Command, received: PopResult) -> Command:
    return reply.reply(body=pop.encode(received))


class PopRequests:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def handlers(self) -> dict[int, Handler]:
        return {Request.RECEIVE_ON_LEASE: self.receive, Request.SETTLE_LEASES: self.settle}

    def receive(self, connection: Connection, request: Command) -> Command | None:
        return receive(self._broker, connection, request, pop.decode(request.body, PopRequest), _packed)

    def settle(self, connection: Connection, request: Command) -> Command | None:
        outcomes, settlement = self._broker.pop_acks, pop.decode(request.body, AckRequest)
        if not outcomes.may_take_long(settlement):
            return request.reply(body=pop.encode(outcomes.settle(settlement)))

        def job() -> Job[Command]:
            results = yield from outcomes.settle_in_steps(settlement)
            return request.reply(body=pop.encode(results))

        answer_when_done(self._broker.jobs, connection, request, job(), writes=True)
        return None
