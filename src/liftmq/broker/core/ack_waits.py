"""How long acknowledgements wait, from reading a request to writing its reply."""

from liftmq.protocol.insight import WAIT_BUCKETS


class AckWaits:
    """A histogram. The clock gives whole milliseconds, so a single wait is rough, but the mean is not."""

    def __init__(self) -> None:
        self.count = 0
        self.total_ms = 0
        self.longest_ms = 0  # Its reader resets it to 0.
        self._slow: list[int] = [0] * len(WAIT_BUCKETS)  # How many took longer than each bucket.

    def add(self, wait_ms: int, count: int) -> None:
        self.count += count
        if wait_ms > 0:
            self.total_ms += wait_ms * count
            self.longest_ms = max(self.longest_ms, wait_ms)
            for index in range(len(WAIT_BUCKETS)):
                if wait_ms <= WAIT_BUCKETS[index]:
                    break
                self._slow[index] += count

    def cumulative(self) -> list[int]:
        """How many were within each of WAIT_BUCKETS, and how many there were in all."""
        return [self.count - slow for slow in self._slow] + [self.count]
