"""A clock that only the test moves."""

from liftmq.clock import Clock


class ManualClock(Clock):
    """Stands still until `advance` moves both its calendar and its durations."""

    def __init__(self, start_ms: int = 1_800_000_000_000) -> None:
        super().__init__()
        self._start = start_ms

    def now_ms(self) -> int:
        return self._start + self._lead

    def monotonic_ms(self) -> int:
        return self._lead
