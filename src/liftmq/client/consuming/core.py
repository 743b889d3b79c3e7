"""The consumer itself, bound to one event loop. The asyncio and blocking classes are fronts for it."""

import asyncio
import math
import os
import threading
import time
import weakref
from collections.abc import Awaitable
from datetime import datetime
from typing import Final

from liftmq.client.consuming.inbox import Inbox, QueueBuffer
from liftmq.client.consuming.inquiries import Inquiries
from liftmq.client.consuming.pull.offsets import LocalOffsets, OffsetStore, StartOffsets
from liftmq.client.consuming.pull.reader import POLL, ConsumerContext, QueueReader
from liftmq.client.consuming.pull.rebalance import Rebalancer
from liftmq.client.consuming.pull.requests import BrokerRequests
from liftmq.client.consuming.settings import LONGEST_LEASE, ConsumerSettings, Position, check_position
from liftmq.client.errors import ClientError, UnreachableError, UsageError
from liftmq.client.logs import log
from liftmq.client.messages.message import Message
from liftmq.client.session import Session
from liftmq.client.times import DELAY_LEVELS, check_count, delay_level
from liftmq.net.channel import Channel
from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, MessageQueue
from liftmq.protocol.names import retry_topic
from liftmq.protocol.remoting.command import Command

COMMIT_EVERY: Final = 0.5
_SLOW: Final = 60.0

# Those of this process that are open. The embedded server waits for their verdicts before it moves its clock.
_open: Final[set[weakref.ref["ConsumerCore"]]] = set()


def open_consumers() -> list["ConsumerCore"]:
    cores = [each() for each in _open.copy()]
    return [core for core in cores if core is not None and core.pid == os.getpid()]


class ConsumerCore:
    def __init__(self, settings: ConsumerSettings) -> None:
        self.pid = os.getpid()
        self._settings = settings
        self._session = session = Session(
            settings.target, self._heartbeat, self._serve, self._disconnected, self._moved
        )
        self._brokers = brokers = BrokerRequests(session, settings.group)
        store: OffsetStore = (
            LocalOffsets(settings.group, settings.offset_file) if settings.broadcast else brokers
        )
        longest_delay = math.inf if settings.orderly or settings.broadcast else DELAY_LEVELS[-1]
        if settings.lease is not None:
            longest_delay = LONGEST_LEASE
        self.inbox = Inbox(settings.prefetch, settings.orderly, self._failed, longest_delay)
        beginnings = StartOffsets(settings.start, brokers, store)
        self._shared = ConsumerContext(
            settings, session, brokers, store, beginnings, self.inbox, asyncio.Event()
        )
        self._group = Rebalancer(self._shared)
        self.inquiries = Inquiries(self._shared, self._group)
        # The threads or tasks of `run`. Any other taker may have passed its messages on.
        self.workers: set[object] = set()
        self._committing: set[QueueReader] = set()
        self._sending_back: set[asyncio.Task[None]] = set()
        self._slow: set[Message] = set()
        self._closers: set[object] = set()
        self._closing: asyncio.Task[None] | None = None
        self._patient = True
        self._abrupt = False

    async def start(self) -> None:
        try:
            await self._session.start()
            await self._join()
        except BaseException:
            await self.close(None)
            raise
        self._session.spawn(self._keep_house())
        _open.add(weakref.ref(self, _open.discard))

    async def _join(self) -> None:
        await self._group.join()

    def _holdings(self) -> list[QueueBuffer]:
        return [reader.holding for reader in self._group.readers.values()]

    async def queues(self) -> list[MessageQueue]:
        return sorted(reader.queue for reader in self._own_readers())

    @property
    def name_servers(self) -> list[str]:
        return list(self._settings.target.addresses)

    @property
    def has_untold_failures(self) -> bool:
        """Whether a retry or a dead letter has yet to reach its broker."""
        if self._settings.orderly or self._settings.broadcast:  # These retry by themselves.
            return bool(self._sending_back)
        return any(map(self._is_sending_back, self._holdings()))

    async def tell_verdicts(self) -> None:
        """Returns once the brokers have been told of every message that has failed so far."""
        await asyncio.sleep(0)  # A failure reaches the loop as a callback.
        if self._sending_back:
            await asyncio.wait(self._sending_back)

    async def commit(self) -> None:
        await self.tell_verdicts()
        await finish_all([reader.commit() for reader in self._group.active()])

    async def seek(self, position: Position | int, topic: str | None, queue: MessageQueue | None) -> None:
        if isinstance(position, int):
            check_count("an offset", position, 0, 2**63 - 1)
            if queue is None:
                raise UsageError("an offset belongs to one queue: pass queue=, such as message.queue")
        else:
            check_position("the position", position)
        name = None if topic is None else self._settings.target.namespace.topic(topic)
        readers = [
            it for it in self._own_readers() if name in (None, it.queue.topic) and queue in (None, it.queue)
        ]
        if not readers:
            raise UsageError(f"this consumer holds no such queue now: {queue or topic or 'it has none'}")
        await finish_all([self._seek(reader, position) for reader in readers])

    async def close(self, closer: object, *, abrupt: bool = False) -> None:
        """Drain, commit and leave. `closer` is the calling thread or task.

        An abrupt close, as after an exception, does not wait for what the closer itself has taken.
        """
        self._abrupt |= abrupt
        self._closers.add(closer)
        self.inbox.stop()
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        try:
            await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            self._patient = False
            raise

    async def _close(self) -> None:
        try:
            await self._shut()
            deadline = (self.inbox.stopped_at or 0) + self._settings.drain_timeout
            holdings = self._holdings()
            # Failed messages get time to reach the broker even when there is none left for handlers.
            last_call = time.monotonic() + self._session.timeout
            while self._patient and any(map(self._is_busy, holdings)) and time.monotonic() < deadline:
                await asyncio.sleep(POLL)
            while any(map(self._is_sending_back, holdings)) and time.monotonic() < last_call:
                await asyncio.sleep(POLL)
            self.inbox.close()
            if any(map(self._is_busy, holdings)):
                log.warning("closing with unfinished messages, which will be delivered again")
            await self._let_go()
        finally:
            _open.discard(weakref.ref(self))
            self.inbox.close()
            await self._session.close({"consumerGroup": self._settings.group})

    async def _shut(self) -> None:
        await self._group.shut()

    async def _let_go(self) -> None:
        """An ordered queue stays locked while a handler may still be at work on it."""
        readers = list(self._group.readers.values())
        await asyncio.gather(*(it.release(unlock=not self._may_be_in_use(it.holding)) for it in readers))
        self._group.readers.clear()

    def _is_sending_back(self, holding: QueueBuffer) -> bool:
        return any(message._taker is None for message in self.inbox.out(holding))

    def _is_busy(self, holding: QueueBuffer) -> bool:
        if self._abrupt:
            return any(map(self._is_at_work, self._takers(holding)))
        return self._may_be_in_use(holding)

    def _may_be_in_use(self, holding: QueueBuffer) -> bool:
        return any(taker not in self.workers or self._is_at_work(taker) for taker in self._takers(holding))

    def _is_at_work(self, taker: object) -> bool:
        return taker is None or (taker not in self._closers and _is_alive(taker))

    def _takers(self, holding: QueueBuffer) -> set[object]:
        return {message._taker for message in self.inbox.out(holding)}

    def _own_readers(self) -> list[QueueReader]:
        retries = retry_topic(self._settings.group)
        return [reader for reader in self._group.active() if reader.queue.topic != retries]

    async def _seek(self, reader: QueueReader, position: Position | int) -> None:
        deadline = time.monotonic() + self._session.timeout
        while not (reader.placed.is_set() and reader.has_lease):
            if time.monotonic() > deadline:
                raise UnreachableError(f"cannot seek yet: {reader.queue} is still being taken over")
            await asyncio.sleep(POLL)
        # A look-up also shows the broker that the next position is this consumer's own choice.
        found = await self._brokers.offset_at(
            reader.queue, "latest" if isinstance(position, int) else position
        )
        await reader.seek(min(position, found) if isinstance(position, int) else found)

    def _failed(self, holding: QueueBuffer, message: Message, delay: float | None, for_good: bool) -> None:
        settings = self._settings
        used_up = for_good or message.retries >= settings.max_retries
        if not used_up and (settings.orderly or settings.broadcast):
            self.inbox.rest(holding, message, settings.retry_pause if delay is None else delay)
        elif settings.broadcast:
            log.error("giving up on message %r: a broadcast has no dead-letter queue", message.id)
            self.inbox.finish(holding, message)
        else:
            level = -1 if used_up else 0 if delay is None else delay_level(delay)
            task = self._session.spawn(self._send_back(holding, message, level))
            self._sending_back.add(task)
            task.add_done_callback(self._sending_back.discard)

    async def _send_back(self, holding: QueueBuffer, message: Message, level: int) -> None:
        try:
            await self._brokers.send_back(message, level, self._settings.max_retries)
        except ClientError as error:
            self._session.report("hand failed messages back to the broker", error)
            self.inbox.rest(holding, message, max(self._settings.retry_pause, 1.0))
            return
        self._session.report("hand failed messages back to the broker", None)
        self.inbox.finish(holding, message)
        if level < 0:
            log.warning("message %r went to the dead-letter queue", message.id)
        else:
            self._group.note_retry(holding.queue.broker_name)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_EVERY)
            for reader in list(self._group.readers.values()):
                is_mine = reader.holding.is_open or self._closing is not None
                if is_mine and reader not in self._committing and reader.is_behind_with_commit:
                    self._committing.add(reader)
                    self._session.spawn(self._commit(reader))
            self._watch_unfinished()

    async def _commit(self, reader: QueueReader) -> None:
        failure = None
        try:
            await reader.commit()
        except ClientError as error:
            failure = error
        finally:
            self._committing.discard(reader)
        self._session.report(f"commit offsets for {reader.queue.broker_name}", failure)

    def _watch_unfinished(self) -> None:
        now = time.monotonic()
        slow: set[Message] = set()
        for holding in self._holdings():
            out = self.inbox.out(holding)
            for message in out:
                is_late = now - message._taken_at > self._settings.ack_timeout
                # Taking an ordered message back would let the next one start beside it.
                if is_late and not self._settings.orderly and self.inbox.expire(holding, message):
                    log.warning("message %r was not acknowledged in time, and counts as failed", message.id)
            if out and now - (oldest := min(out, key=lambda it: it._taken_at))._taken_at > _SLOW:
                slow.add(oldest)
        for message in slow - self._slow if self._settings.lease is None else ():
            log.warning("message %r is holding its queue's offset back: is an ack() missing?", message.id)
        self._slow = slow

    def _heartbeat(self, client_id: str) -> Heartbeat:
        settings = self._settings
        if isinstance(settings.start, datetime):
            start = "CONSUME_FROM_TIMESTAMP"
        else:
            start = (
                "CONSUME_FROM_FIRST_OFFSET" if settings.start == "earliest" else "CONSUME_FROM_LAST_OFFSET"
            )
        model = "BROADCASTING" if settings.broadcast else "CLUSTERING"
        kind = "CONSUME_PASSIVELY" if settings.lease is None else "CONSUME_POP"
        subscriptions = list(settings.subscriptions.values())
        return Heartbeat(client_id, [], [ConsumerData(settings.group, kind, model, start, subscriptions)])

    def _serve(self, _: Channel, request: Command) -> Awaitable[Command | None]:
        return self.inquiries.answer(request)

    def _moved(self, topic: str, broker_names: set[str]) -> None:
        for reader in self._group.readers.values():
            if reader.queue.topic == topic and reader.queue.broker_name in broker_names:
                reader.follow_master()
        self._shared.rebalance.set()

    def _disconnected(self, address: str) -> None:
        for reader in self._group.readers.values():
            if address in self._session.brokers[reader.queue.broker_name].broker_addrs.values():
                reader.disconnected()
        self._shared.rebalance.set()


def _is_alive(taker: object) -> bool:
    if isinstance(taker, threading.Thread):
        return taker.is_alive()
    return isinstance(taker, asyncio.Task) and not taker.done()


async def finish_all(calls: list[Awaitable[None]]) -> None:
    """Let every call end, and then raise the first failure."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome is not None:
            raise outcome
