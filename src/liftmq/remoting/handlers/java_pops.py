"""Java's pop mode, as leases. A handle's pop time and revive queue together hold the ticket."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Final

from liftmq.broker.broker import Broker
from liftmq.broker.consume.pop.queues import PopTopic
from liftmq.broker.core.jobs import Job
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.pop import AckBatch, AckRun
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.extensions.pop import (
    ALL_QUEUES,
    EARLIEST,
    EARLIEST_IF_YOUNG,
    MAX_POPPED,
    POP_IDS_PER_MS,
    AckAction,
    AckRequest,
    PoppedMessage,
    PopRequest,
    PopResult,
    ReceiptHandle,
)
from liftmq.protocol.message.record import with_reconsume_times
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.handlers.pops import receive
from liftmq.remoting.long_requests import answer_when_done

MAX_BATCH_ACKS: Final = 4096

_HANDLE: Final = re.compile(r"[0-9]+ ([0-9]{1,15}) -?[0-9]+ ([0-9]{1,10}) ")
_SET_BYTE: Final = re.compile(rb"[^\0]")
_INIT_AT_MIN: Final = 0
# Tickets are ahead of a calendar that has been set back, and a client judges by the pop time whether its
# lease is over. So whole hours move from there into the revive queue, above the 999 that means "orderly".
_HOUR_MS: Final = 3_600_000
_PER_HOUR: Final = 1024
_TOLERATED_MS: Final = 1000


class JavaPopRequests:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.POP_MESSAGE: self.pop,
            Request.ACK_MESSAGE: self.ack,
            Request.BATCH_ACK_MESSAGE: self.ack_batch,
            Request.CHANGE_MESSAGE_INVISIBLETIME: self.change,
        }

    def pop(self, connection: Connection, request: Command) -> Command | None:
        ask = PopRequest(
            request.text("consumerGroup"),
            request.text("topic"),
            max_count=max(request.int32("maxMsgNums"), 1),
            invisible_ms=request.int64("invisibleTime"),
            wait_ms=request.int64("pollTime", 0),
            expression=request.fields.get("exp") or "*",
            expression_type=request.fields.get("expType") or "TAG",
            queue_id=max(request.int32("queueId"), ALL_QUEUES),
            start=EARLIEST if request.int32("initMode", 1) == _INIT_AT_MIN else EARLIEST_IF_YOUNG,
            ordered=request.boolean("order"),
            attempt_id=request.fields.get("attemptId", ""),
            with_retry_topic=False,  # These clients pull it.
        )
        wording = functools.partial(self._popped, ask.group, ask.topic)
        return receive(self._broker, connection, request, ask, wording)

    def _popped(self, group: str, topic: str, reply: Command, received: PopResult) -> Command:
        pop_topic = self._broker.pop_state.pop_topic(group, topic)
        rest = (
            sum(
                max(pop_queue.queue.visible - pop_queue.scanned_offset, 0)
                for pop_queue in pop_topic.pop_queues.values()
            )
            if pop_topic
            else 0
        )
        fields = _handle_fields(received.pop_id, received.invisible_until_ms, self._broker.clock.now_ms())
        fields["restNum"] = str(rest)
        if pop_topic is None or not received.deliveries:
            return reply.reply(fields, status=Status.POLLING_TIMEOUT)
        # A client counts a batch ack's bits from the first message that it got of each queue.
        records = [_counted(pop_topic, each) for each in sorted(received.deliveries)]
        return reply.reply(fields, b"".join(records), remark="FOUND")

    def ack(self, connection: Connection, request: Command) -> Command:
        self._settle(request, "ack", 0)
        return request.reply()

    def change(self, connection: Connection, request: Command) -> Command:
        """It is how a client reports a failure."""
        delay = request.int64("invisibleTime")
        ticket = self._settle(request, "release" if request.boolean("suspend") else "retry", delay)
        now = self._broker.clock.now_ms()
        return request.reply(_handle_fields(ticket, now + delay, now))

    def _settle(self, request: Command, action: AckAction, delay: int) -> int:
        """Returns the ticket."""
        handle = request.text("extraInfo")
        parts = _HANDLE.match(handle)
        if parts is None:
            raise Refusal(Status.INVALID_PARAMETER, f"{quoted(handle)} is not a pop handle")
        ticket = _ticket(int(parts[1]), int(parts[2]))
        receipt = ReceiptHandle(request.int32("queueId"), request.int64("offset"), ticket)
        settlement = AckRequest(
            request.text("consumerGroup"), request.text("topic"), action, [receipt], delay
        )
        if not self._broker.pop_acks.settle(settlement)[0]:
            raise Refusal(Status.NO_MESSAGE, "the handle no longer holds the message")
        return ticket

    def ack_batch(self, connection: Connection, request: Command) -> Command | None:
        runs = fastjson.decode(request.body, AckBatch).acks
        every = ((index, receipt) for index, run in enumerate(runs) for receipt in _receipts(run))
        acks = list(itertools.islice(every, MAX_BATCH_ACKS + 1))
        if max(len(acks), len(runs)) > MAX_BATCH_ACKS:
            raise Refusal(Status.INVALID_PARAMETER, f"a batch acknowledges at most {MAX_BATCH_ACKS} messages")
        by_place: dict[tuple[str, str], list[ReceiptHandle]] = {}
        for index, receipt in acks:
            by_place.setdefault((runs[index].group, runs[index].topic), []).append(receipt)
        settlements = [
            AckRequest(group, topic, "ack", receipts[start : start + MAX_POPPED])
            for (group, topic), receipts in by_place.items()
            for start in range(0, len(receipts), MAX_POPPED)
        ]
        outcomes = self._broker.pop_acks
        if len(settlements) == 1 and not outcomes.may_take_long(settlements[0]):
            return _acked(request, outcomes.settle(settlements[0]))

        def job() -> Job[Command]:
            results: list[bool] = []
            for settlement in settlements:
                results += yield from outcomes.settle_in_steps(settlement)
                yield
            return _acked(request, results)

        answer_when_done(self._broker.jobs, connection, request, job(), writes=True)
        return None


def _acked(request: Command, results: list[bool]) -> Command:
    if all(results):
        return request.reply()
    remark = f"{results.count(False)} of {len(results)} handles no longer hold their messages"
    return request.refuse(Refusal(Status.NO_MESSAGE, remark))


def _counted(pop_topic: PopTopic, delivery: PoppedMessage) -> bytes:
    """Java counts every earlier delivery, also one that was void because a message before it failed."""
    lease = pop_topic.pop_queues[delivery.queue_id].leases[delivery.offset]
    count = delivery.attempt - 1 + lease.voided
    return delivery.record if count == 0 else with_reconsume_times(delivery.record, count)


def _ticket(pop_time: int, revive_queue: int) -> int:
    hours, rest = divmod(revive_queue, _PER_HOUR)
    return (pop_time + hours * _HOUR_MS) * POP_IDS_PER_MS + rest


def _handle_fields(ticket: int, until: int, now: int) -> dict[str, str]:
    pop_time, revive_queue = divmod(ticket, POP_IDS_PER_MS)
    if pop_time > now + _TOLERATED_MS:
        hours = -((now - pop_time) // _HOUR_MS)
        pop_time, revive_queue = pop_time - hours * _HOUR_MS, revive_queue + hours * _PER_HOUR
    return {"popTime": str(pop_time), "invisibleTime": str(until - pop_time), "reviveQid": str(revive_queue)}


def _receipts(run: AckRun) -> Iterator[ReceiptHandle]:
    ticket = _ticket(run.pop_time, run.revive_queue)
    for found in _SET_BYTE.finditer(run.bits):
        for bit in range(8):
            if found[0][0] >> bit & 1:
                yield ReceiptHandle(run.queue_id, run.start + 8 * found.start() + bit, ticket)
