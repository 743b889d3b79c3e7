"""What a snapshot keeps of half messages and timers. Fields may be added at the end, and never renamed."""

import msgspec

# Log offset, producer group, queue offset, time of the next check, checks made.
HalfState = tuple[int, str, int, int, int]


class TimersState(msgspec.Struct):
    carried_through: int
    superseded: int
    first_seen: int = 0
    shares: dict[int, dict[str, int]] = {}
    latest_starts: dict[int, int] = {}
    owed_recall: tuple[int, int] | None = None  # Due time and log offset.
