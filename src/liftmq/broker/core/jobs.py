"""Long requests are generators that yield wherever the broker may get on with other work."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Final, TypeAlias, TypeVar

from liftmq.budget import TurnBudget
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal

T = TypeVar("T")

# Any table may change at a yield.
Job: TypeAlias = Generator[None, None, T]

MAX_JOBS: Final = 64


class Jobs:
    """Runs jobs in rotation, each until the turn's time is spent."""

    def __init__(self, budget: TurnBudget) -> None:
        self._budget = budget
        self._waiting: deque[tuple[Job[Any], Callable[[Any], None]]] = deque()

    @property
    def is_crowded(self) -> bool:
        """A request that can wait in its connection should, so that the others are not refused."""
        return len(self._waiting) >= MAX_JOBS // 4

    def start(self, job: Job[T], done: Callable[[T | Exception], None]) -> None:
        """`done` may be called at once."""
        if len(self._waiting) >= MAX_JOBS:
            raise Refusal(Status.SYSTEM_BUSY, f"the broker is already working on {MAX_JOBS} long requests")
        self._run(job, done)

    async def run(self, job: Job[T]) -> T:
        outcome: asyncio.Future[T | Exception] = asyncio.get_running_loop().create_future()
        self.start(job, lambda result: None if outcome.cancelled() else outcome.set_result(result))
        if isinstance(result := await outcome, Exception):
            raise result
        return result

    def step(self) -> None:
        if self._waiting:
            self._run(*self._waiting.popleft())
        if self._waiting:
            self._budget.ask_for_turn()

    def _run(self, job: Job[T], done: Callable[[T | Exception], None]) -> None:
        try:
            next(job)
            while not self._budget.is_spent():
                next(job)
        except StopIteration as finished:
            done(finished.value)
        except Exception as error:
            done(error)
        else:
            self._waiting.append((job, done))
            self._budget.ask_for_turn()


def at_once(job: Job[T]) -> T:
    """For a job that is known to be short."""
    try:
        while True:
            next(job)
    except StopIteration as finished:
        result: T = finished.value
        return result
