"""Committing and rolling back half messages, and answering the broker's check-backs."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Final

from liftmq.client.errors import ClientError, SendUnconfirmedError, ServerError, UsageError
from liftmq.client.logs import log, log_trouble
from liftmq.client.messages.message import Message
from liftmq.client.namespace import Namespace
from liftmq.client.producing.options import Receipt
from liftmq.client.session import Session
from liftmq.net.channel import Channel
from liftmq.protocol.codes import Request, SysFlag
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.hosts import parse_offset_message_id
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.remoting.command import Command

# Did the local transaction of this message commit? None means "not known yet", and the broker asks again.
Checker = Callable[[Message], bool | Awaitable[bool | None] | None]

_REMEMBERED: Final = 16_384
_CHECKS_AT_ONCE: Final = 8


class Transaction:
    """What `with producer.transaction(...)` gives: a message that is stored, and hidden until it commits.

    Record its `message_id` in your own transaction, for the checker to find. `receipt` is the broker's.
    """

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt
        self.message_id = receipt.message_id
        self._outcome: bool | None = True
        self._ended = False

    def rollback(self) -> None:
        """Discard the message on leaving the block, without raising."""
        self._choose(False)

    def leave_to_checker(self) -> None:
        """Neither commit nor roll back on leaving the block, even by an exception: the checker decides."""
        self._choose(None)

    def _choose(self, outcome: bool | None) -> None:
        if self._ended:
            raise UsageError(f"transaction {self.message_id} has ended: decide it inside its block")
        self._outcome = outcome

    def _end(self) -> bool | None:
        self._ended = True
        return self._outcome


class Transactions:
    """A producer's open transactions and recent outcomes. The checker is never asked about an open one."""

    def __init__(self, session: Session, group: str, checker: Checker | None, namespace: Namespace) -> None:
        self.closed = False
        self._pid = os.getpid()
        self._session = session
        self._group = group
        self._checker = checker
        self._namespace = namespace
        self._open: set[str] = set()
        # The broker asks about these if their end was lost, or if a retried send left a second copy.
        self._outcomes: dict[str, bool] = {}
        self._checking: set[str] = set()
        self._slots = asyncio.Semaphore(_CHECKS_AT_ONCE)

    def begin(self, message_id: str) -> None:
        self._outcomes.pop(message_id, None)
        self._open.add(message_id)

    def conclude(self, message_id: str, outcome: bool | None) -> None:
        self._open.discard(message_id)
        if outcome is not None:
            self._outcomes[message_id] = outcome
            if len(self._outcomes) > _REMEMBERED:
                del self._outcomes[next(iter(self._outcomes))]

    async def end(self, transaction: Transaction, error: BaseException | None) -> None:
        if self.closed or self._pid != os.getpid():
            self.give_up(transaction, error)
            return
        outcome = transaction._end()
        if outcome and error is not None:
            # A cancellation or an interrupt can fall just after the local commit.
            outcome = False if isinstance(error, Exception) or self._checker is None else None
        receipt = transaction.receipt
        try:
            if outcome is not None:
                await self._tell_broker(receipt, outcome)
        finally:
            # Only now, or the answer to a check-back could overtake the commit and have it refused.
            self.conclude(receipt.message_id, outcome)

    def give_up(self, transaction: Transaction, error: BaseException | None) -> None:
        """Leave a block with no way to tell the broker, which keeps the half message until a check-back."""
        if transaction._end() and error is None:
            forked = self._pid != os.getpid()
            cause = "it belongs to the parent process" if forked else "the producer was closed"
            raise SendUnconfirmedError(
                f"its commit was not confirmed: {cause}", transaction.message_id
            ) from None

    async def _tell_broker(self, receipt: Receipt, outcome: bool) -> None:
        try:
            log_offset = parse_offset_message_id(receipt.offset_id)[1]
            command = self._end_command(receipt.message_id, log_offset, receipt.offset, outcome, False)
            command.fields.update(topic=receipt.queue.topic, bname=receipt.queue.broker_name)
            address = self._session.master(receipt.queue.broker_name)
            # Once only: Apache's broker publishes a second copy for a second commit.
            await self._session.pool.call(address, command, self._session.timeout_s)
        except (ClientError, MalformedError) as failure:
            status = failure.status if isinstance(failure, ServerError) else None
            if outcome and (self._checker is None or status is not None):
                reason = f"its commit was not confirmed: {failure}"
                raise SendUnconfirmedError(reason, receipt.message_id, status) from None
            log.warning("transaction %r will end when the broker checks it: %s", receipt.message_id, failure)

    async def check(self, channel: Channel, request: Command) -> None:
        message = Message(Record(request.body), request.fields.get("bname", ""), self._namespace)
        # While its block runs, a checker would find no trace of the transaction and roll it back.
        if message.id in self._open or message.id in self._checking:
            return
        if message.system_properties.get(Property.PRODUCER_GROUP) != self._group:
            return
        outcome = self._outcomes.get(message.id)
        if outcome is None:
            outcome = await self._ask_checker(message)
        if outcome is not None:
            offsets = request.int64("commitLogOffset"), request.int64("tranStateTableOffset")
            command = self._end_command(message.id, *offsets, outcome, True)
            command.fields.update(
                {name: request.fields[name] for name in ("topic", "bname") if name in request.fields}
            )
            try:
                await channel.send_one_way(command, self._session.timeout_s)
            except ClientError as error:
                log_trouble("cannot answer the check of transaction %r: %s", message.id, error)

    async def _ask_checker(self, message: Message) -> bool | None:
        if self._checker is None:
            log.warning("the broker asks how transaction %r ended, but there is no checker", message.id)
            return None
        self._checking.add(message.id)
        try:
            async with self._slots:
                # A plain function may block. An async one only makes its coroutine there.
                answer = await asyncio.to_thread(self._checker, message)
                outcome = await answer if isinstance(answer, Awaitable) else answer
            if outcome is not None and not isinstance(outcome, bool):
                raise TypeError(f"a checker returns True, False or None, not {outcome!r}")
        except Exception:
            log.exception("the checker failed on transaction %r, so the broker will ask again", message.id)
            return None
        finally:
            self._checking.discard(message.id)
        return outcome

    def _end_command(
        self, message_id: str, log_offset: int, offset: int, commit: bool, from_check: bool
    ) -> Command:
        fields = {
            "producerGroup": self._group,
            "commitLogOffset": str(log_offset),
            "tranStateTableOffset": str(offset),
            "commitOrRollback": str(SysFlag.COMMIT if commit else SysFlag.ROLLBACK),
            "fromTransactionCheck": "true" if from_check else "false",
            "msgId": message_id,
            "transactionId": message_id,
        }
        return Command(Request.END_TRANSACTION, fields)
