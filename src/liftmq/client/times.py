"""Users give seconds, timedeltas and datetimes. The wire takes milliseconds and delay levels."""

import math
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from typing import Final

from liftmq.client.errors import UsageError

# RocketMQ's default `messageDelayLevel`.
DELAY_LEVELS_S: Final = (1, 5, 10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200)


def seconds(name: str, duration: float | timedelta, *, may_be_zero: bool = True) -> float:
    """Checks the argument called `name`, and gives it in seconds."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, int | float) or not 0 <= value < math.inf or not (value or may_be_zero):
        least = "0 or more" if may_be_zero else "more than 0"
        raise UsageError(f"{name} must be {least} seconds, not {duration!r}")
    return value


def epoch_ms(name: str, moment: datetime) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise UsageError(f"{name} must be a datetime with a time zone, such as datetime.now(UTC)")
    return round(moment.timestamp() * 1000)


def moment_of(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / 1000, UTC)


def delay_level(delay_s: float) -> int:
    """The first level that waits at least this long, or else the longest."""
    return min(bisect_left(DELAY_LEVELS_S, delay_s) + 1, len(DELAY_LEVELS_S))


def check_count(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value
