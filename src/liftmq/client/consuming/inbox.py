"""Messages between the pull and the acknowledgement. Any thread may take and settle; the loop does the rest.

The one rule: a queue's `position` never passes a message that is waiting, resting or out.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.client.errors import AlreadySettledError, UsageError
from liftmq.client.messages.message import AckTarget, Message
from liftmq.protocol.bodies.common import MessageQueue

PREFETCH_BYTES: Final = 64 * 1024 * 1024
MAX_PULL: Final = 1024
# A thread's wait is cut into pieces, so that it handles signals on every platform.
_LONGEST_WAIT: Final = 0.5


class QueueBuffer(AckTarget):
    """One queue's part of the inbox."""

    def __init__(self, inbox: "Inbox", queue: MessageQueue, lease_until: float) -> None:
        self.inbox = inbox
        self.queue = queue
        # The offset of the next pull, or -1 until it is known.
        self.next_offset = -1
        self.waiting: deque[Message] = deque()
        self.waiting_bytes = 0
        # Failed messages that this process will deliver again: during their pause, and after it.
        self.resting: set[Message] = set()
        self.rested: list[Message] = []
        self.out: set[Message] = set()
        # Counts the seeks. A message that was handed out before one no longer holds the position back.
        self.epoch = 0
        self.lease_until = lease_until
        self.is_open = True
        self.is_listed = False
        self.is_hungry = False
        self.changed = asyncio.Event()

    def load(self) -> int:
        return len(self.waiting) + len(self.resting) + len(self.rested)

    def ack(self, message: Message) -> None:
        self.inbox.ack(self, message)

    def fail(self, message: Message, delay: float | None, for_good: bool) -> None:
        self.inbox.fail(self, message, delay, for_good)

    def touch(self, message: Message) -> None:
        message._taken_at = time.monotonic()


FailureHandler = Callable[[QueueBuffer, Message, float | None, bool], None]


class Inbox:
    def __init__(
        self, prefetch: int, orderly: bool, on_failure: FailureHandler, longest_delay: float
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.stopped_at: float | None = None
        self.stopping = asyncio.Event()
        self.acked = 0
        self.failed = 0
        self.last_taken_at = 0.0
        # For a consumer on lease, which fetches only on demand. Both are called with the lock held.
        self.on_ack: Callable[[QueueBuffer, Message], None] | None = None
        self.on_hunger: Callable[[], object] | None = None
        self._missed = 0  # How many the last taker asked for, if it got none and none has come since.
        self._last_limit = 1
        self._has_told_hunger = False
        self._closed = False
        self._prefetch = prefetch
        self._orderly = orderly
        self._on_failure = on_failure
        self._longest_delay = longest_delay
        self._loop_thread = threading.get_ident()
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._sleeping_threads = 0
        self._sleeping_tasks: deque[asyncio.Future[None]] = deque()
        self._holdings: set[QueueBuffer] = set()
        self._share = prefetch
        self._byte_share = PREFETCH_BYTES
        self._ready: deque[QueueBuffer] = deque()
        self._out = 0

    # For takers, on any thread.

    def take(self, limit: int, taker: object, now: float) -> list[Message]:
        """Up to `limit` messages, without waiting. `taker` is the thread or task that will work on them."""
        with self._lock:
            return self._take(limit, taker, now)

    def take_or_block(self, limit: int, taker: object, timeout: float | None) -> list[Message]:
        now = time.monotonic()
        deadline = math.inf if timeout is None else now + timeout
        with self._lock:
            while True:
                taken = self._take(limit, taker, now)
                if taken or self.stopped_at is not None or now >= deadline:
                    return taken
                self._sleeping_threads += 1
                try:
                    self._arrival.wait(min(deadline - now, _LONGEST_WAIT))
                finally:
                    self._sleeping_threads -= 1
                now = time.monotonic()

    def take_or_enlist(self, limit: int, taker: object, sleeper: asyncio.Future[None]) -> list[Message]:
        """If there is nothing to take, `sleeper` is done when there may be. Then call `unlist`."""
        with self._lock:
            taken = self._take(limit, taker, time.monotonic())
            if not taken:
                self._sleeping_tasks.append(sleeper)
            return taken

    def unlist(self, sleeper: asyncio.Future[None], gives_up: bool) -> None:
        with self._lock:
            if sleeper in self._sleeping_tasks:
                self._sleeping_tasks.remove(sleeper)
            elif gives_up:
                self._wake_taker()

    def ack(self, holding: QueueBuffer, message: Message) -> None:
        with self._lock:
            if self._claim(message):
                self.acked += 1
                self._finish(holding, message)
                if self.on_ack is not None:
                    self.on_ack(holding, message)

    def fail(self, holding: QueueBuffer, message: Message, delay: float | None, for_good: bool) -> None:
        if delay is not None and delay > self._longest_delay:
            raise UsageError(
                f"a retry waits at most {self._longest_delay:g} seconds, not {delay:g}: "
                "for longer, send the message again with delay= and acknowledge this one"
            )
        with self._lock:
            if self._claim(message):
                self.failed += 1
                message._taker = None
                self.loop.call_soon_threadsafe(self._on_failure, holding, message, delay, for_good)

    def stop(self) -> None:
        """Hand out no more. It takes no lock, so a signal handler may call it."""
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            self.loop.call_soon_threadsafe(self._wake_everyone)

    # For the loop.

    def hold(self, queue: MessageQueue, needs_lease: bool) -> QueueBuffer:
        holding = QueueBuffer(self, queue, 0.0 if needs_lease else math.inf)
        with self._lock:
            self._holdings.add(holding)
            self._divide()
        return holding

    def shut(self, holding: QueueBuffer) -> None:
        """Hand out no more of this queue. What is out may still finish."""
        with self._lock:
            holding.is_open = False

    def drop(self, holding: QueueBuffer) -> None:
        with self._lock:
            holding.is_open = False
            holding.lease_until = 0.0
            # The messages are about to be forgotten, and a commit still on its way must not pass them.
            holding.next_offset = self._position(holding)
            self._out -= len(holding.out)
            for message in holding.out:
                message._taker = None
            holding.out.clear()
            self._forget_prefetched(holding)
            self._holdings.discard(holding)
            self._divide()
            self._wake_taker()

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def room(self, holding: QueueBuffer) -> int:
        """How many messages to pull. After 0, `holding.changed` is set when there is room."""
        with self._lock:
            holding.is_hungry = not self._has_room(holding)
            return 0 if holding.is_hungry else min(self._share - holding.load(), MAX_PULL)

    def demand(self) -> tuple[int, int]:
        """How many messages takers are waiting for, and how many there is room for."""
        with self._lock:
            self._has_told_hunger = False
            if len(self._ready) > 0 or self.stopped_at is not None:
                return 0, 0
            room = max(self._prefetch - self._out - sum([each.load() for each in self._holdings]), 0)
            sleepers = self._sleeping_threads + len(self._sleeping_tasks)
            return min(max(sleepers * self._last_limit, self._missed), room), room

    def has_out(self) -> bool:
        return self._out > 0

    def withdraw(self, holding: QueueBuffer) -> list[Message]:
        """Take back those that no taker has had."""
        with self._lock:
            messages = list(holding.waiting)
            self._forget_prefetched(holding)
            if holding.is_listed:
                holding.is_listed = False
                self._ready.remove(holding)
            return messages

    def put(self, holding: QueueBuffer, messages: list[Message], next_offset: int) -> None:
        size = 0
        for message in messages:
            message._owner = holding
            message._epoch = holding.epoch
            size += message._record.size
        with self._lock:
            holding.waiting.extend(messages)
            holding.waiting_bytes += size
            holding.next_offset = next_offset
            self._missed = 0
            self._offer(holding)

    def move(self, holding: QueueBuffer, offset: int) -> None:
        with self._lock:
            self._forget_prefetched(holding)
            holding.next_offset = offset

    def lease(self, holding: QueueBuffer, until: float) -> None:
        with self._lock:
            holding.lease_until = until
            self._offer(holding)
        holding.changed.set()

    def position(self, holding: QueueBuffer) -> int:
        """The offset to commit: that of the first message which is not finished."""
        with self._lock:
            return self._position(holding)

    def out(self, holding: QueueBuffer) -> list[Message]:
        with self._lock:
            return list(holding.out)

    def expire(self, holding: QueueBuffer, message: Message) -> bool:
        """Take back a message that has been out too long. Its taker's verdict no longer counts."""
        with self._lock:
            if message._settled or message._overdue:
                return False
            message._overdue = True
            message._taker = None
            self.failed += 1
        self._on_failure(holding, message, None, False)
        return True

    def finish(self, holding: QueueBuffer, message: Message) -> None:
        """A failed message is now in the broker's hands, or has been given up."""
        with self._lock:
            self._finish(holding, message)

    def rest(self, holding: QueueBuffer, message: Message, pause: float) -> None:
        """Deliver a failed message again from this process, after a pause."""
        again = Message(message._record, message._broker_name, message._namespace)
        again.retries = message.retries + 1
        again._owner = holding
        again._epoch = message._epoch
        with self._lock:
            if message._epoch == holding.epoch:
                holding.resting.add(again)
                self.loop.call_later(pause, self._revive, holding, again)
            self._finish(holding, message)

    def _revive(self, holding: QueueBuffer, message: Message) -> None:
        with self._lock:
            if message in holding.resting:
                holding.resting.remove(message)
                holding.rested.append(message)
                holding.rested.sort(key=lambda rested: -rested.offset)
                self._offer(holding)

    def _wake_everyone(self) -> None:
        self.stopping.set()
        with self._lock:
            self._arrival.notify_all()
            while self._sleeping_tasks:
                wake(self._sleeping_tasks.popleft())

    # With the lock held.

    def _take(self, limit: int, taker: object, now: float) -> list[Message]:
        taken: list[Message] = []
        self._last_limit = limit
        limit = min(limit, self._prefetch - self._out) if self.stopped_at is None else 0
        while self._ready and len(taken) < limit:
            holding = self._ready.popleft()
            holding.is_listed = False
            if now >= holding.lease_until or not self._can_give(holding):
                continue
            while len(taken) < limit and (holding.rested or holding.waiting):
                message = holding.rested[-1] if holding.rested else holding.waiting[0]
                message._taker = taker
                message._taken_at = now
                # In its new place before it leaves the old, so that a KeyboardInterrupt cannot lose it.
                holding.out.add(message)
                if holding.rested:
                    holding.rested.pop()
                else:
                    holding.waiting.popleft()
                    holding.waiting_bytes -= message._record.size
                taken.append(message)
            if holding.is_hungry and self._has_room(holding):
                holding.is_hungry = False
                self.loop.call_soon_threadsafe(holding.changed.set)
            if self._can_give(holding):
                holding.is_listed = True
                self._ready.append(holding)
            if self._orderly:
                break
        if taken:
            self._out += len(taken)
            self.last_taken_at = now
            self._wake_taker()
        if self.on_hunger is not None and len(self._ready) == 0 and limit > 0:
            if len(taken) == 0:
                self._missed = limit
            if not self._has_told_hunger:
                self._has_told_hunger = True
                self.on_hunger()
        return taken

    def _position(self, holding: QueueBuffer) -> int:
        position = holding.waiting[0].offset if holding.waiting else holding.next_offset
        for message in [*holding.out, *holding.resting, *holding.rested]:
            if message.offset < position and message._epoch == holding.epoch:
                position = message.offset
        return position

    def _can_give(self, holding: QueueBuffer) -> bool:
        if self._orderly and (holding.out or holding.resting):
            return False
        return holding.is_open and (len(holding.waiting) > 0 or len(holding.rested) > 0)

    def _has_room(self, holding: QueueBuffer) -> bool:
        return holding.load() <= self._share // 2 and holding.waiting_bytes < self._byte_share

    def _offer(self, holding: QueueBuffer) -> None:
        if not holding.is_listed and self._can_give(holding):
            holding.is_listed = True
            self._ready.append(holding)
        self._wake_taker()

    def _wake_taker(self) -> None:
        """One of each kind: whoever takes something wakes the next."""
        if self._ready and self._out < self._prefetch:
            if self._sleeping_threads > 0:
                self._arrival.notify()
            if self._sleeping_tasks:
                sleeper = self._sleeping_tasks.popleft()
                if threading.get_ident() == self._loop_thread:
                    wake(sleeper)
                else:
                    self.loop.call_soon_threadsafe(wake, sleeper)

    def _claim(self, message: Message) -> bool:
        if message._settled:
            raise AlreadySettledError(
                f"message {message.id!r} is already acknowledged, retried or dead-lettered"
            )
        if self._closed:
            raise UsageError(f"the consumer is closed, so message {message.id!r} will be delivered again")
        message._settled = True
        return not message._overdue

    def _finish(self, holding: QueueBuffer, message: Message) -> None:
        if message in holding.out:
            holding.out.remove(message)
            message._taker = None
            self._out -= 1
            if self._orderly or self._out == self._prefetch - 1:
                self._offer(holding)

    def _forget_prefetched(self, holding: QueueBuffer) -> None:
        holding.epoch += 1
        holding.waiting.clear()
        holding.waiting_bytes = 0
        holding.resting.clear()
        holding.rested.clear()

    def _divide(self) -> None:
        count = max(len(self._holdings), 1)
        self._share = max(self._prefetch // count, 1)
        self._byte_share = PREFETCH_BYTES // count


def wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
