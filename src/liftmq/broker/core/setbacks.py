"""Notices when the calendar is set back, which leaves what was stamped before in the future."""

from typing import Final

from liftmq.clock import Clock

# A smaller step does no harm worth mending.
TOLERANCE_MS: Final = 1000


class Setbacks:
    """The calendar may have been wrong before the step, or be wrong now, so no time is rewritten.

    Instead, a wait that began in the future also ends once that long has passed by the monotonic clock. Only
    a master asks, and its first question counts as a setback: the log may come from another clock.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._count = 0
        self._at_ms = 0
        self._lead_ms = 0

    def count(self) -> int:
        """How many there have been. Call it often."""
        monotonic = self._clock.monotonic_ms()
        lead = self._clock.now_ms() - monotonic
        if self._count == 0 or lead < self._lead_ms - TOLERANCE_MS or monotonic < self._at_ms:
            self._count += 1
            self._at_ms = monotonic
        self._lead_ms = lead
        return self._count

    def least_age_ms(self) -> int:
        """Whatever the calendar put in the future is at least this old."""
        self.count()
        return self._clock.monotonic_ms() - self._at_ms
