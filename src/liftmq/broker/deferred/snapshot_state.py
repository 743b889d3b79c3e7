"""What a snapshot keeps of half messages and timers. Add fields at the end, and keep the stored names."""

import msgspec

# Log offset, producer group, queue offset, time of the next check-back, check-backs made.
HalfState = tuple[int, str, int, int, int]


class TimersState(msgspec.Struct):
    """See `Timers` for each field. The store saves the schedule itself."""

    rewritten_through: int = msgspec.field(name="carried_through")
    superseded: int
    first_seen: int = 0
    shares: dict[int, dict[str, int]] = {}
    latest_starts_ms: dict[int, int] = msgspec.field(default_factory=dict, name="latest_starts")
    owed_recall: tuple[int, int] | None = None  # Due time and log offset.
