"""One queue from assignment to release: its lock, its pulls and its commits."""

import asyncio
import time
from dataclasses import dataclass
from typing import Final

from liftmq.client.consuming.inbox import Inbox
from liftmq.client.consuming.pull.offsets import OffsetStore, StartOffsets
from liftmq.client.consuming.pull.requests import BrokerRequests, StalePositionError
from liftmq.client.consuming.settings import ConsumerSettings
from liftmq.client.errors import ClientError, ServerError, UnreachableError
from liftmq.client.logs import log, log_trouble
from liftmq.client.messages.message import messages_of
from liftmq.client.session import Backoff, Session, wait_for_event
from liftmq.errors import LiftmqError
from liftmq.net.routes import read_number
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.codes import Status
from liftmq.protocol.names import retry_topic
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.pull_header import GENERATION, NO_GENERATION

# A broker keeps a lock for 60 s. Trusting it for half of that leaves the last handler time to finish.
LEASE: Final = 30.0
_RENEW_EVERY: Final = 10.0
POLL: Final = 0.01


@dataclass
class ConsumerContext:
    """What the readers of one consumer have in common."""

    settings: ConsumerSettings
    session: Session
    brokers: BrokerRequests
    store: OffsetStore
    beginnings: StartOffsets
    inbox: Inbox
    rebalance: asyncio.Event


class QueueReader:
    def __init__(self, queue: MessageQueue, shared: ConsumerContext, handover: float) -> None:
        self.queue = queue
        self.holding = shared.inbox.hold(queue, shared.settings.locks_queues)
        self.placed = asyncio.Event()
        self.pulled_at = 0.0
        self.locked_at = 0.0
        self._shared = shared
        self._inbox = shared.inbox
        self._subscription = shared.settings.subscriptions[queue.topic]
        self._tags = frozenset(self._subscription.tags_set)
        self._name = f"{queue.topic} on {queue.broker_name}"
        self._committed = -1
        # The broker's name for the life of the topic and the reset that the position belongs to.
        self._generation = NO_GENERATION
        self._committing = asyncio.Lock()
        self._disconnects = 0
        self._locking: asyncio.Task[bool] | None = None
        self._lock_in_doubt = asyncio.Event()
        self._pulling: asyncio.Task[None] | None = None
        self._claiming = shared.session.spawn(
            self._keep_lock() if shared.settings.locks_queues else self._take_over(handover)
        )

    @property
    def has_lease(self) -> bool:
        return time.monotonic() < self.holding.lease_until

    @property
    def is_behind_with_commit(self) -> bool:
        return self.placed.is_set() and self._inbox.position(self.holding) != self._committed

    def disconnected(self) -> None:
        """The broker may have restarted, and then it has forgotten the lock and perhaps the last commits."""
        self._committed = -1
        if self._shared.settings.locks_queues:
            self._disconnects += 1
            self._inbox.lease(self.holding, 0.0)
            self._lock_in_doubt.set()

    def follow_master(self) -> None:
        """The broker's master has changed. A pull that is held elsewhere, or pausing, starts again."""
        self.disconnected()
        if self._pulling is not None and self.holding.is_open:
            self._pulling.cancel()
            self._pulling = self._shared.session.spawn(self._keep_pulling())

    async def commit(self) -> None:
        async with self._committing:
            if not self.is_behind_with_commit:
                return
            if not self.has_lease:
                raise UnreachableError(f"the lock on {self._name} is lost for now")
            position, epoch = self._inbox.position(self.holding), self.holding.epoch
            generation = self._generation
            try:
                await self._shared.store.store_offset(self.queue, position, generation)
            except StalePositionError as stale:
                if epoch == self.holding.epoch and generation == self._generation:
                    self._obey(stale.offset)
                return
            if epoch == self.holding.epoch and generation == self._generation:
                self._committed = position

    async def seek(self, offset: int) -> None:
        self.move(offset)
        await self.commit()

    def shut(self) -> None:
        """Pull and hand out no more."""
        self._inbox.shut(self.holding)
        if self._pulling is not None:
            self._pulling.cancel()
        if not self.placed.is_set():
            self._claiming.cancel()

    async def hand_over(self) -> None:
        """Give the queue to another member, once the messages that are out have finished."""
        settings = self._shared.settings
        self.shut()
        await self._commit_at_last()
        deadline = time.monotonic() + settings.drain_timeout
        # The next owner of an ordered queue must not begin beside a handler here, however long that takes.
        while self._inbox.out(self.holding) and (settings.locks_queues or time.monotonic() < deadline):
            await asyncio.sleep(POLL)
        await self.release(unlock=True, only_forward=not settings.locks_queues)

    async def release(self, *, unlock: bool, only_forward: bool = False) -> None:
        await self._commit_at_last(only_forward)
        self._claiming.cancel()
        self._inbox.drop(self.holding)
        if unlock and self._shared.settings.locks_queues:
            try:
                if self._locking is not None:  # Apache's broker may take two requests in either order.
                    await asyncio.wait([self._locking])
                await self._shared.brokers.unlock(self.queue)
            except ClientError as error:
                log_trouble("cannot unlock %s, so its lock will run out by itself: %s", self._name, error)

    async def _commit_at_last(self, only_forward: bool = False) -> None:
        try:
            if only_forward and self.is_behind_with_commit:
                stored = await self._shared.store.stored_offset(self.queue)
                if stored is not None and stored >= self._inbox.position(self.holding):
                    return
            await self.commit()
        except ClientError as error:
            log_trouble("cannot commit %s, so some messages may come again: %s", self._name, error)

    def _obey(self, offset: int) -> None:
        log.info("the broker moves queue %d of %s to offset %d", self.queue.queue_id, self._name, offset)
        self.move(offset)
        self._committed = -1

    def move(self, offset: int, generation: str = NO_GENERATION) -> None:
        """To an offset that the broker has just given, unless it comes with its generation."""
        if self._pulling is not None:
            self._pulling.cancel()
        self._generation = generation
        self._inbox.move(self.holding, offset)
        self.placed.set()
        if self.holding.is_open:
            self._pulling = self._shared.session.spawn(self._keep_pulling())

    async def _place(self) -> None:
        is_retry = self.queue.topic == retry_topic(self._shared.settings.group)
        offset, is_stored = await self._shared.beginnings.first_offset(self.queue, is_retry)
        if not self.placed.is_set():
            self._committed = offset if is_stored else -1
            self.move(offset, self._shared.store.generation_of(self.queue))
        elif is_stored and offset > self._inbox.position(self.holding):
            # Another member had the queue while the lock was lost.
            self.move(offset)

    async def _take_over(self, handover: float) -> None:
        await asyncio.sleep(handover)
        backoff = Backoff()
        while not self.placed.is_set():
            try:
                await self._place()
                self._report("find the offset of", None)
            except ClientError as error:
                self._report("find the offset of", error)
                await asyncio.sleep(backoff.next())

    async def _keep_lock(self) -> None:
        backoff = Backoff(0.05, 1.0)
        while True:
            try:
                held = await self._renew_lock()
                self._report("lock", None)
            except ClientError as error:
                held = False
                self._report("lock", error)
            if held:
                backoff.reset()
            await wait_for_event(self._lock_in_doubt, _RENEW_EVERY if held else backoff.next())

    async def _renew_lock(self) -> bool:
        asked_at, disconnects = time.monotonic(), self._disconnects
        self._locking = locking = self._shared.session.spawn(self._shared.brokers.lock(self.queue))
        locking.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not await asyncio.shield(locking):
            self._inbox.lease(self.holding, 0.0)
            return False
        if not self.has_lease:
            await self._place()
        if disconnects != self._disconnects:
            return False
        self.locked_at = time.time()
        self._inbox.lease(self.holding, asked_at + LEASE)
        return True

    async def _keep_pulling(self) -> None:
        backoff = Backoff()
        while True:
            count = self._inbox.room(self.holding) if self.has_lease else 0
            if count == 0:
                await wait_for_event(self.holding.changed, 1.0)
                continue
            try:
                if await self._pull(count):
                    backoff.reset()
                    self._report("pull", None)
                    continue
            except LiftmqError as error:
                self._report("pull", error)
                if not isinstance(error, ServerError) or error.status == Status.SERVICE_NOT_AVAILABLE:
                    self._shared.session.suspect(self.queue.broker_name)
                self._shared.rebalance.set()
            await asyncio.sleep(backoff.next())

    async def _pull(self, count: int) -> bool:
        """False if the answer led nowhere, so that asking again at once would only spin."""
        settings = self._shared.settings
        offset = self.holding.next_offset
        asked_at = time.monotonic()
        self.pulled_at = time.time()
        reply = await self._shared.brokers.pull(
            *(self.queue, self._subscription, offset, count),
            unfinished=self._inbox.position(self.holding),
            # Repeating the position mends a broker that lost it, or that a former owner set back.
            commits=not settings.broadcast,
            generation=self._generation,
        )
        next_offset = read_number(reply, "nextBeginOffset")
        if reply.code == Status.PULL_OFFSET_MOVED:
            return self._follow(reply, offset, next_offset)
        is_news = GENERATION in reply.fields
        if is_news:
            self._generation = reply.fields[GENERATION]
            if settings.broadcast:  # Its file is to have the generation too.
                self._committed = -1
        if next_offset <= offset:
            return is_news or time.monotonic() - asked_at > 1.0
        broker_name, namespace = self.queue.broker_name, settings.target.namespace
        messages = messages_of(reply.body, broker_name, namespace)
        if self._tags:
            # The broker compares only the tags' hashes.
            messages = [message for message in messages if message.tag in self._tags]
        self._inbox.put(self.holding, messages, next_offset)
        return True

    def _follow(self, reply: Command, offset: int, target: int) -> bool:
        is_stale = reply.fields.get(GENERATION) == NO_GENERATION
        if not is_stale and offset < target <= read_number(reply, "minOffset"):
            log.warning(
                "offsets %d to %d of %s expired before they were read", offset, target - 1, self._name
            )
            self._inbox.put(self.holding, [], target)
        elif is_stale or self._shared.brokers.has_master(self.queue.broker_name):
            log.info("the broker moves queue %d of %s to offset %d", self.queue.queue_id, self._name, target)
            self._inbox.move(self.holding, target)
            self._committed = -1
        else:
            # A slave that is behind says nothing about where the group stands.
            return False
        self._generation = reply.fields.get(GENERATION, self._generation)
        return target != offset

    def _report(self, action: str, error: LiftmqError | None) -> None:
        self._shared.session.report(f"{action} {self._name}", error)
