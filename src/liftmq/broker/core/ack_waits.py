"""How long acknowledgements wait, from reading a request to writing its reply."""

from liftmq.protocol.insight import WAIT_BUCKETS


class AckWaits:
    """In whole milliseconds of the clock, so a single figure is rough and their mean is not."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0
        self.longest = 0  # Whoever reads it sets it back.
        self._slow: list[int] = [0] * len(WAIT_BUCKETS)

    def add(self, millis: int, count: int) -> None:
        self.count += count
        if millis > 0:
            self.total += millis * count
            self.longest = max(self.longest, millis)
            for index in range(len(WAIT_BUCKETS)):
                if millis <= WAIT_BUCKETS[index]:
                    break
                self._slow[index] += count

    def cumulative(self) -> list[int]:
        """How many were within each of WAIT_BUCKETS, and how many there were in all."""
        return [self.count - slow for slow in self._slow] + [self.count]
