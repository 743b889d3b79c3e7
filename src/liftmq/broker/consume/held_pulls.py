"""The pulls' side of long polling. long_polling.py has the whole picture."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.consume.long_polling import STEP, LongPolling, Wakeups, refusal_for
from liftmq.broker.consume.pull import Pull, PullResult
from liftmq.budget import TurnBudget
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_HELD: Final = 500_000
_SWEPT_PER_STEP: Final = 10_000
_COLD_RETRY_MS: Final = 100  # A pull that awaits the disk outstays its deadline by this much at a time.


class HeldPulls:
    """Each held pull is in exactly one state: waiting on its queue, woken, or blocked."""

    def __init__(
        self, read: Callable[[Pull], PullResult], wakeups: Wakeups, budget: TurnBudget, clock: Clock
    ) -> None:
        self._read = read
        self._woken_queues = wakeups.for_pulls
        self._budget = budget
        self._clock = clock
        self._polling: LongPolling[Pull] = LongPolling(wakeups.held_pulls)
        self._waiting: dict[ConsumeQueue, dict[Pull, None]] = {}
        self._woken: deque[Pull] = deque()

    @property
    def held_count(self) -> int:
        return self._polling.usage.count

    def hold(self, pull: Pull, wait_ms: int) -> None:
        if not self._polling.usage.has_room(pull.wanted, MAX_HELD):
            raise Refusal(Status.FLOW_CONTROL, "the broker has no room for more held pulls, or their filters")
        pull.deadline_ms = self._polling.hold(pull, pull.wanted, self._clock.monotonic_ms(), wait_ms)
        self._wait(pull)

    def _wait(self, pull: Pull) -> None:
        pulls = self._waiting.get(pull.queue)
        if pulls is None:
            pulls = self._waiting[pull.queue] = {}
        pulls[pull] = None

    def _wake_one(self, pull: Pull) -> None:
        pulls = self._waiting.get(pull.queue)
        if pulls is not None and pull in pulls:
            del pulls[pull]
            self._woken.append(pull)
            if len(pulls) == 0:
                del self._waiting[pull.queue]

    def answer_woken(self) -> None:
        for queue in self._woken_queues:
            pulls = self._waiting.pop(queue, None)
            if pulls is not None:
                self._woken.extend(pulls)
        self._woken_queues.clear()
        if len(self._woken) == 0:
            return
        while len(self._woken) > 0:
            now_ms = self._clock.monotonic_ms()
            if self._budget.is_spent_at(now_ms):
                self._budget.ask_for_turn()
                return
            pull = self._woken.popleft()
            if pull.is_abandoned():
                self._polling.release(pull, pull.wanted)
            elif not pull.can_be_answered():
                self._polling.block(pull)
            else:
                self._try_again(pull, now_ms)

    def _try_again(self, pull: Pull, now_ms: int) -> None:
        outcome: PullResult | Refusal
        try:
            outcome = self._read(pull)
            is_empty = outcome.status in (Status.PULL_NOT_FOUND, Status.PULL_RETRY_IMMEDIATELY)
            awaits_disk = pull.is_cold and outcome.status == Status.PULL_NOT_FOUND
            if awaits_disk or (is_empty and pull.offset >= pull.limit and now_ms < pull.deadline_ms):
                if now_ms >= pull.deadline_ms:
                    self._polling.change_wait(pull, now_ms, _COLD_RETRY_MS)
                self._wait(pull)
                return
        except (Refusal, OSError) as error:
            outcome = refusal_for(error)
        self._polling.release(pull, pull.wanted)
        pull.answer(outcome)

    def retry_blocked(self) -> None:
        self._woken.extend(self._polling.take_blocked(MAX_HELD))

    def wake_expired(self) -> bool:
        """Wake some of the pulls whose time is up, or whose topic or client has gone. True if more remain."""
        expired = list(itertools.islice(self._polling.expired(self._clock.monotonic_ms()), STEP))
        for pull in expired:
            self._wake_one(pull)
        if len(expired) == STEP:
            return True
        for pull in self._polling.sweep(_SWEPT_PER_STEP):
            if pull.queue.is_dropped or pull.is_abandoned():
                self._wake_one(pull)
        return self._polling.is_sweeping
