"""Notices when the calendar is set back, which leaves what was stamped before in the future."""

from typing import Final

from liftmq.clock import Clock

# A smaller step back only delays things by that much, so it is ignored.
TOLERANCE_MS: Final = 1000


class Setbacks:
    """Counts the times that the calendar has stepped back, by comparing it with the monotonic clock.

    Nobody can tell whether the calendar was wrong before the step or is wrong now, so no stamp is changed.
    Instead, a wait that seems to begin in the future also ends once its length has passed since the setback.
    Only a master asks. Its first question counts as a setback, since the log may be from another clock.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._count = 0
        self._at_ms = 0
        self._lead_ms = 0

    def count(self) -> int:
        """How many setbacks there have been. One is only noticed by this call, so make it often."""
        monotonic_ms = self._clock.monotonic_ms()
        lead_ms = self._clock.now_ms() - monotonic_ms
        if self._count == 0 or lead_ms < self._lead_ms - TOLERANCE_MS or monotonic_ms < self._at_ms:
            self._count += 1
            self._at_ms = monotonic_ms
        self._lead_ms = lead_ms
        return self._count

    def least_age_ms(self) -> int:
        """The time since the last setback. Whatever is stamped in the future is at least this old."""
        self.count()
        return self._clock.monotonic_ms() - self._at_ms
