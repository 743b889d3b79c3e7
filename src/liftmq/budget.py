"""The time that work may keep the event loop before other clients get their turn."""

from collections.abc import Callable
from typing import Final

from liftmq.clock import Clock

SLICE_MS: Final = 4


class TurnBudget:
    """A turn has a few phases, such as new requests and woken pulls, and each gets one slice of time.

    All connections share the slice. Work takes one small step and then asks `is_spent`, so it always gets
    somewhere. What is left calls `ask_for_turn`, and goes on then.
    """

    def __init__(self, clock: Clock, ask_for_turn: Callable[[], None] = lambda: None) -> None:
        self.ask_for_turn: Final = ask_for_turn
        self._clock = clock
        self._deadline_ms = -1

    def renew(self) -> None:
        """Begin a new slice. It counts from the first question, so an idle loop uses none of it."""
        self._deadline_ms = -1

    def is_spent(self) -> bool:
        return self.is_spent_at(self._clock.monotonic_ms())

    def is_spent_at(self, now_ms: int) -> bool:
        """For a caller that has just read the clock."""
        if self._deadline_ms < 0:
            self._deadline_ms = now_ms + SLICE_MS
        return now_ms >= self._deadline_ms
