"""Finds the timers that a calendar set back would otherwise make late.

Such a timer's delay seems to have begun in the future. It is delivered once that delay has passed on the
monotonic clock, counted from the setback.
"""

from collections.abc import Iterator
from typing import Final

from liftmq.broker.core.setbacks import TOLERANCE_MS, Setbacks
from liftmq.broker.deferred.delays import Delays
from liftmq.broker.deferred.parsed_message import first_place, own_place, record_at
from liftmq.clock import Clock, Every
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import END_OF_TIME, Store

_BLOCK: Final = 4096  # Entries of the timer queue.
_MAX_BLOCKS: Final = 4096
_ROUND_INTERVAL_MS: Final = 500


class FutureTimers:
    """Keeps the latest start of a delay in each block of the timer queue, so a good clock costs no read."""

    def __init__(self, store: Store, delays: Delays, setbacks: Setbacks, clock: Clock) -> None:
        self.latest_starts_ms: dict[int, int] = {}
        self._delays = delays
        self._store = store
        self._setbacks = setbacks
        self._clock = clock
        self._rounds = Every(_ROUND_INTERVAL_MS, clock.monotonic_ms())
        self._setback_count = 0
        # By block: the shortest delay still running. Reading the block sooner would find nothing.
        self._needed_age_ms: dict[int, int] = {}

    def note(self, queue_offset: int, count: int, start_ms: int) -> None:
        starts_ms = self.latest_starts_ms
        for block in range(queue_offset // _BLOCK, (queue_offset + count - 1) // _BLOCK + 1):
            if block not in starts_ms and len(starts_ms) >= _MAX_BLOCKS:
                del starts_ms[min(starts_ms, key=starts_ms.__getitem__)]
            starts_ms[block] = max(start_ms, starts_ms.get(block, 0))
            self._needed_age_ms.pop(block, None)

    def blocks_to_look_at(self) -> list[int]:
        setback_count = self._setbacks.count()
        if setback_count != self._setback_count:
            self._setback_count = setback_count
            self._needed_age_ms.clear()
        if not self._rounds.due(self._clock.monotonic_ms()):
            return []
        future_ms, age_ms = self._clock.now_ms() + TOLERANCE_MS, self._setbacks.least_age_ms()
        blocks = [block for block, start_ms in self.latest_starts_ms.items() if start_ms > future_ms]
        return [block for block in blocks if self._needed_age_ms.get(block, 0) <= age_ms]

    def look_at(self, queue: ConsumeQueue, block: int) -> Iterator[Record | None]:
        """The records whose delay has passed, in order of arrival, and None for each of the others."""
        setback_count, needed_ms, end = self._setback_count, END_OF_TIME, queue.end
        for offset in range(block * _BLOCK, min((block + 1) * _BLOCK, end)):
            record = record_at(self._store, queue, offset)
            wait_ms = None if record is None else self._delay_ms(record)
            if wait_ms is not None and wait_ms > self._setbacks.least_age_ms():
                needed_ms = min(needed_ms, wait_ms)
                wait_ms = None
            yield None if wait_ms is None else record
        if setback_count == self._setbacks.count() and (queue.end == end or (block + 1) * _BLOCK <= end):
            self._needed_age_ms[block] = needed_ms

    def start_ms(self, record: Record, properties: dict[str, str]) -> int:
        return self._delays.start_ms(properties, (first_place(record) or own_place(record)).store_time_ms)

    def _delay_ms(self, record: Record) -> int | None:
        """The length of the timer's delay, or None unless it began in the future."""
        properties = record.properties()
        start_ms = self.start_ms(record, properties)
        is_future = start_ms > self._clock.now_ms() + TOLERANCE_MS
        return int(properties[Property.DUE]) - start_ms if is_future else None
