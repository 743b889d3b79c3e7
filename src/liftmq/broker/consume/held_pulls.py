"""Long polling: a pull that finds nothing waits here until a message arrives or its time is up."""

from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.consume.pull import Pull, PullResult
from liftmq.broker.filter.filters import Filter
from liftmq.budget import TurnBudget
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_HOLD_MS: Final = 60_000
MAX_HELD: Final = 500_000
# In characters, each of which takes some 50 bytes as a filter. Pulls that share a filter count it once.
MAX_HELD_FILTERS_SIZE: Final = 4 * 1024 * 1024
_SWEPT_PER_STEP: Final = 10_000


class HeldPulls:
    def __init__(self, read: Callable[[Pull], PullResult], budget: TurnBudget, clock: Clock) -> None:
        self.held_count = 0
        self._read = read
        self._budget = budget
        self._clock = clock
        self._filter_users: dict[Filter, int] = {}
        self._filters_size = 0
        self._held: dict[ConsumeQueue, deque[Pull]] = {}
        self._unswept: list[ConsumeQueue] = []
        self._left_in_queue = -1  # Of the last unswept queue's pulls, once its sweep has begun.
        self._woken: deque[Pull] = deque()
        self._blocked: list[Pull] = []

    def hold(self, pull: Pull, millis: int) -> None:
        if self.held_count >= MAX_HELD:
            raise Refusal(Status.FLOW_CONTROL, f"the broker already holds {MAX_HELD} pulls")
        wanted = pull.wanted
        if wanted.size > 0:
            users = self._filter_users.get(wanted, 0)
            if users == 0:
                if self._filters_size + wanted.size > MAX_HELD_FILTERS_SIZE:
                    raise Refusal(Status.FLOW_CONTROL, "the broker has no room for the filters of more pulls")
                self._filters_size += wanted.size
            self._filter_users[wanted] = users + 1
        pull.deadline = self._clock.monotonic_ms() + min(millis, MAX_HOLD_MS)
        self.held_count += 1
        self._wait(pull)

    def _release(self, pull: Pull) -> None:
        self.held_count -= 1
        wanted = pull.wanted
        if wanted.size > 0:
            self._filter_users[wanted] -= 1
            if self._filter_users[wanted] == 0:
                del self._filter_users[wanted]
                self._filters_size -= wanted.size

    def _wait(self, pull: Pull) -> None:
        pulls = self._held.get(pull.queue)
        if pulls is None:
            pulls = self._held[pull.queue] = deque()
        pulls.append(pull)

    def wake(self, queue: ConsumeQueue) -> None:
        pulls = self._held.pop(queue, None)
        if pulls is not None:
            self._woken.extend(pulls)

    def answer_woken(self) -> None:
        if len(self._woken) == 0:
            return
        now = self._clock.monotonic_ms()
        while len(self._woken) > 0:
            if self._budget.is_spent():
                self._budget.ask_for_turn()
                return
            pull = self._woken.popleft()
            if pull.is_abandoned():
                self._release(pull)
            elif not pull.can_be_answered():
                self._blocked.append(pull)
            else:
                self._answer(pull, now)

    def _answer(self, pull: Pull, now: int) -> None:
        outcome: PullResult | Refusal
        try:
            outcome = self._read(pull)
            is_empty = outcome.status in (Status.PULL_NOT_FOUND, Status.PULL_RETRY_IMMEDIATELY)
            awaits_disk = pull.is_cold and outcome.status == Status.PULL_NOT_FOUND
            if awaits_disk or (is_empty and pull.offset >= pull.limit and now < pull.deadline):
                self._wait(pull)
                return
        except Refusal as refusal:
            outcome = refusal
        except OSError as error:
            outcome = Refusal(Status.SYSTEM_ERROR, f"cannot read the store: {error}")
        self._release(pull)
        pull.answer(outcome)

    def retry_blocked(self) -> None:
        self._woken.extend(self._blocked)
        self._blocked.clear()

    def wake_expired(self) -> bool:
        """Look at some of the held pulls. True until it has been through them all."""
        now = self._clock.monotonic_ms()
        if len(self._unswept) == 0:
            self._unswept = list(self._held)
        allowed = _SWEPT_PER_STEP
        while len(self._unswept) > 0 and allowed > 0:
            queue = self._unswept[-1]
            pulls = self._held.get(queue)
            held = 0 if pulls is None else len(pulls)
            left = held if self._left_in_queue < 0 else min(self._left_in_queue, held)
            count = min(left, allowed)
            if pulls is not None:
                self._sweep(queue, pulls, count, now)
            allowed -= count + 1
            self._left_in_queue = left - count
            if self._left_in_queue == 0:
                self._left_in_queue = -1
                self._unswept.pop()
        return len(self._unswept) > 0

    def _sweep(self, queue: ConsumeQueue, pulls: deque[Pull], count: int, now: int) -> None:
        for _ in range(count):
            pull = pulls.popleft()
            if pull.deadline <= now or queue.is_dropped or pull.is_abandoned():
                self._woken.append(pull)
            else:
                pulls.append(pull)
        if len(pulls) == 0:
            del self._held[queue]
