"""liftmq's own pop and ack requests, which the SDK, the proxy and the console make."""

from collections.abc import Callable
from dataclasses import dataclass

from liftmq.broker.consume.pop.acks import PopAcks
from liftmq.broker.consume.pop.held_pops import HeldPops
from liftmq.broker.core.ack_policy import AckPolicy
from liftmq.broker.core.jobs import Job, Jobs
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import AckRequest, PopRequest, PopResult, decode, encode
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.handlers.pulls import require_room_to_hold
from liftmq.remoting.long_requests import answer_when_done

# From a reply that has only the request's number and encoding, to the whole reply.
PopFormat = Callable[[Command, PopResult], Command]
AcksFormat = Callable[[Command, list[bool]], Command]


@dataclass(slots=True)
class _RemoteWaiter:
    """A `PopWaiter` whose answer goes to a Remoting connection."""

    _ack_policy: AckPolicy
    _connection: Connection
    _reply: Command
    _format: PopFormat

    def is_abandoned(self) -> bool:
        return self._connection.is_ending

    def can_be_answered(self) -> bool:
        return not self._connection.is_congested

    def answer(self, outcome: PopResult | Refusal) -> None:
        if isinstance(outcome, Refusal):
            self._send(self._reply.refuse(outcome))
        elif not outcome.deliveries:
            self._send(self._format(self._reply, outcome))
        else:  # The pop is a write, so its reply waits until the log is safe.
            reply = self._format(self._reply, outcome)
            self._ack_policy.when_decided(
                lambda status, remark: self._send(
                    reply if status == Status.SUCCESS else reply.refuse(Refusal(Status.SYSTEM_ERROR, remark))
                )
            )

    def _send(self, reply: Command) -> None:
        self._connection.held_requests -= 1
        self._connection.send(reply)


@dataclass
class PopRequests:
    """Also serves `JavaPopRequests`, through `serve` and `serve_acks`."""

    _held_pops: HeldPops
    _acks: PopAcks
    _ack_policy: AckPolicy
    _jobs: Jobs

    def handlers(self) -> dict[int, Handler]:
        return {Request.POP: self.pop, Request.ACK_POPPED: self.ack}

    def pop(self, connection: Connection, request: Command) -> Command | None:
        return self.serve(connection, request, decode(request.body, PopRequest), _packed)

    def serve(
        self, connection: Connection, request: Command, pop: PopRequest, form: PopFormat
    ) -> Command | None:
        if request.is_one_way:  # Nobody would get the messages.
            return None
        if pop.wait_ms > 0:
            require_room_to_hold(connection)
        reply = request.reply()
        result = self._held_pops.pop(pop, _RemoteWaiter(self._ack_policy, connection, reply, form))
        if result is None:
            connection.held_requests += 1
            return None
        return form(reply, result)

    def ack(self, connection: Connection, request: Command) -> Command | None:
        return self.serve_acks(connection, request, [decode(request.body, AckRequest)], _packed)

    def serve_acks(
        self, connection: Connection, request: Command, acks: list[AckRequest], form: AcksFormat
    ) -> Command | None:
        """Answer at once, or over several turns if there may be much to do."""
        if len(acks) == 1 and not self._acks.may_take_long(acks[0]):
            return form(request, self._acks.apply(acks[0]))

        def job() -> Job[Command]:
            results: list[bool] = []
            for each in acks:
                results += yield from self._acks.apply_in_steps(each)
                yield
            return form(request, results)

        answer_when_done(self._jobs, connection, request, job(), writes=True)
        return None


def _packed(reply: Command, result: PopResult | list[bool]) -> Command:
    return reply.reply(body=encode(result))
