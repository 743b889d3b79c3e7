"""One topic on one broker, for a consumer that receives on lease: its receives, renewals and verdicts."""

import asyncio
import math
import os
import time
from dataclasses import dataclass, field
from typing import Final, TypeVar

from liftmq.client.consuming.inbox import QueueBuffer
from liftmq.client.consuming.pull.reader import ConsumerContext
from liftmq.client.errors import ClientError
from liftmq.client.logs import log
from liftmq.client.messages.message import Message
from liftmq.client.session import Backoff, wait_for_event
from liftmq.errors import LiftmqError
from liftmq.net.errors import bad_reply
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.extensions import pop
from liftmq.protocol.extensions.pop import (
    ALL_QUEUES,
    MAX_POPPED,
    AckAction,
    AckRequest,
    PopRequest,
    PopResult,
    ReceiptHandle,
)
from liftmq.protocol.message.record import Record
from liftmq.protocol.remoting.command import Command

T = TypeVar("T")

_WAIT: Final = 15.0
# A consumer that gets through a batch this quickly asks for a larger one.
_BRISK: Final = 0.1
# What has waited this long behind a busy handler is given back, for another member.
_PATIENCE: Final = 1.0


@dataclass(eq=False)
class PoppedBatch:
    """The messages of one receive, or those of one order key in it."""

    source: "PopSource"
    holding: QueueBuffer
    arrived_at: float
    renewed_at: float
    receipts: dict[Message, ReceiptHandle] = field(default_factory=dict)  # Of those that have no verdict yet.


class PopSource:
    def __init__(
        self,
        broker_name: str,
        topic: str,
        start: int,
        shared: ConsumerContext,
        lots: dict[QueueBuffer, PoppedBatch],
        lease: float,
    ) -> None:
        self.broker_name = broker_name
        self.is_wanted = True  # False while the route leaves it out, and from the close on.
        self.asked_at = -math.inf  # Of the receive that is under way.
        self.start = start
        self.has_moved = asyncio.Event()  # Ends the pause after a failure: there is a new master.
        self._topic = topic
        self._shared = shared
        self._inbox = shared.inbox
        self._lots = lots  # The consumer's, from all sources.
        self._lease = lease
        self._name = f"{topic} on {broker_name}"
        self._verdicts: dict[tuple[AckAction, int], list[ReceiptHandle]] = {}
        self._has_verdicts = asyncio.Event()
        self._telling = asyncio.Lock()

    def run(self, hungry: asyncio.Event) -> None:
        for work in (self._keep_receiving(hungry), self._keep_telling(), self._keep_renewing()):
            self._shared.session.spawn(work)

    async def open(self) -> None:
        """Fixes where a new group begins, and takes nothing."""
        await self._receive(0, 0, "")

    async def _call(self, request: Command, shape: type[T], wait: float = 0) -> T:
        session = self._shared.session
        channel = await session.announced(session.master(self.broker_name), session.timeout)
        reply = await channel.call(request, wait + session.timeout)
        try:
            return pop.decode(reply.body, shape)
        except MalformedError as error:
            raise bad_reply(error) from None

    async def _receive(self, count: int, wait: float, attempt_id: str) -> PopResult:
        settings = self._shared.settings
        subscription = settings.subscriptions[self._topic]
        ask = PopRequest(
            *(settings.group, self._topic, count, _millis(self._lease), _millis(wait)),
            *(subscription.sub_string or "*", subscription.expression_type or "TAG"),
            start=self.start,
            ordered=settings.orderly,
            attempt_id=attempt_id,
            max_retries=settings.max_retries,
        )
        return await self._call(pop.pop_command(ask), PopResult, wait)

    async def _keep_receiving(self, hungry: asyncio.Event) -> None:
        """Only for a taker that has found nothing, so that work goes to the members that are free."""
        backoff = Backoff()
        size, arrived_at, attempt_id = 1, -math.inf, os.urandom(12).hex()
        while True:
            untold = sum(map(len, self._verdicts.values()))
            demand, room = self._inbox.demand()
            if demand == 0 or not self.is_wanted or untold >= self._shared.settings.prefetch:
                await wait_for_event(hungry, 0.5)
                continue
            self.asked_at = time.monotonic()
            size = min(max(2 * size if self.asked_at - arrived_at < _BRISK else 1, demand), room, MAX_POPPED)
            try:
                received = await self._receive(size, _WAIT, attempt_id)
                attempt_id = os.urandom(12).hex()
                self._take_in(received)
            except LiftmqError as error:
                self._report("receive", error)
                self._shared.rebalance.set()
                await wait_for_event(self.has_moved, backoff.next())
                continue
            finally:
                self.asked_at = -math.inf
            backoff.reset()
            self._report("receive", None)
            size, arrived_at = len(received.deliveries), time.monotonic()

    def _take_in(self, received: PopResult) -> None:
        settings, now = self._shared.settings, time.monotonic()
        lots: dict[object, PoppedBatch] = {}
        for queue_id, offset, attempt, record in received.deliveries:
            receipt = ReceiptHandle(queue_id, offset, received.pop_id)
            if self._inbox.stopped_at is not None:
                self.tell("release", receipt)
                continue
            message = Message(Record(record), self.broker_name, settings.target.namespace)
            message.retries = attempt - 1
            key = (queue_id, message.order_key) if settings.orderly else None
            if (lot := lots.get(key)) is None:
                holding = self._inbox.hold(MessageQueue(self.broker_name, ALL_QUEUES, self._topic), False)
                holding.lease_until = now + self._lease
                lot = lots[key] = self._lots[holding] = PoppedBatch(self, holding, now, now)
            lot.receipts[message] = receipt
        for lot in lots.values():
            self._inbox.put(lot.holding, list(lot.receipts), 0)

    def tell(self, action: AckAction, receipt: ReceiptHandle, delay: float = 0) -> None:
        self._verdicts.setdefault((action, _millis(delay)), []).append(receipt)
        self._has_verdicts.set()

    @property
    def has_untold_failures(self) -> bool:
        return any(action in ("retry", "bury") for action, _ in self._verdicts)

    def conclude(self, lot: PoppedBatch, message: Message, action: AckAction, delay: float = 0) -> None:
        if (receipt := lot.receipts.pop(message, None)) is not None:
            self.tell(action, receipt, delay)
        if not lot.receipts and self._lots.pop(lot.holding, None) is not None:
            self._inbox.drop(lot.holding)

    def give_back_waiting(self, lot: PoppedBatch) -> None:
        for message in self._inbox.withdraw(lot.holding):
            self.conclude(lot, message, "release")

    async def flush(self) -> None:
        """Returns once the broker has every verdict so far."""
        async with self._telling:
            for key, receipts in [(key, len(each)) for key, each in self._verdicts.items()]:
                for start in range(0, receipts, MAX_POPPED):
                    await self._tell_some(key, min(receipts - start, MAX_POPPED))

    async def _tell_some(self, key: tuple[AckAction, int], count: int) -> None:
        action, delay = key
        held = await self._settle(action, self._verdicts[key][:count], delay)
        del self._verdicts[key][:count]
        if not self._verdicts[key]:
            del self._verdicts[key]
        if action != "release" and not all(held):
            log.warning(
                "%d messages of %s were settled too late, and are delivered again",
                held.count(False),
                self._name,
            )

    async def _settle(self, action: AckAction, receipts: list[ReceiptHandle], delay: int) -> list[bool]:
        settings = self._shared.settings
        settlement = AckRequest(settings.group, self._topic, action, receipts, delay, settings.max_retries)
        return await self._call(pop.ack_command(settlement), list[bool])

    async def _keep_telling(self) -> None:
        backoff = Backoff()
        while True:
            await self._has_verdicts.wait()
            self._has_verdicts.clear()
            try:
                await self.flush()
                self._report("settle messages of", None)
                backoff.reset()
            except ClientError as error:
                self._report("settle messages of", error)
                self._shared.rebalance.set()
                await asyncio.sleep(backoff.next())
                self._has_verdicts.set()

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(min(self._lease / 6, _PATIENCE / 2))
            now = time.monotonic()
            mine = [lot for lot in self._lots.values() if lot.source is self]
            for lot in mine:
                if self._is_in_the_way(lot, now):
                    self.give_back_waiting(lot)
            try:
                await self._renew([lot for lot in mine if now - lot.renewed_at >= self._lease / 3], now)
            except ClientError as error:
                self._report("renew the leases of", error)
                self._shared.rebalance.set()

    def _is_in_the_way(self, lot: PoppedBatch, now: float) -> bool:
        if self._shared.settings.orderly and lot.holding.out:  # No other member could have the rest.
            return False
        return now - lot.arrived_at > (_PATIENCE if self._inbox.has_out() else self._lease)

    async def _renew(self, lots: list[PoppedBatch], now: float) -> None:
        held = [(lot, receipt) for lot in lots for receipt in lot.receipts.values()]
        lost: set[PoppedBatch] = set()
        for start in range(0, len(held), MAX_POPPED):
            some = held[start : start + MAX_POPPED]
            results = await self._settle("renew", [receipt for _, receipt in some], _millis(self._lease))
            self._report("renew the leases of", None)
            for (lot, receipt), holds in zip(some, results, strict=False):
                if not holds and receipt in lot.receipts.values():
                    lost.add(lot)
        for lot in lots:
            lot.renewed_at = now
            if lot in lost:
                self.give_back_waiting(lot)
            elif lot.receipts:
                self._inbox.lease(lot.holding, now + self._lease)

    def _report(self, action: str, error: LiftmqError | None) -> None:
        self._shared.session.report(f"{action} {self._name}", error)


def _millis(seconds: float) -> int:
    return math.ceil(seconds * 1000)
