"""Finds the delays that began in the calendar's future, because it has been set back since."""

from collections.abc import Iterator
from typing import Final

from liftmq.broker.core.setbacks import TOLERANCE_MS, Setbacks
from liftmq.broker.deferred.delays import Delays
from liftmq.broker.deferred.parsed_message import first_place, own_place
from liftmq.clock import Clock, Every
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.store.index.consume_queue import NO_RECORD, ConsumeQueue
from liftmq.store.store import END_OF_TIME, Store

_BLOCK: Final = 4096
_MAX_BLOCKS: Final = 4096
_ROUND_INTERVAL_MS: Final = 500


class FutureTimers:
    """Keeps the latest start of a delay for each block of the timer queue, so a sound clock costs no read."""

    def __init__(self, store: Store, delays: Delays, setbacks: Setbacks, clock: Clock) -> None:
        self.latest_starts: dict[int, int] = {}
        self._delays = delays
        self._store = store
        self._setbacks = setbacks
        self._clock = clock
        self._rounds = Every(_ROUND_INTERVAL_MS, clock.monotonic_ms())
        self._setback = 0
        self._needed_age_ms: dict[int, int] = {}  # By block: until then, another look would find nothing.

    def note(self, queue_offset: int, start: int) -> None:
        starts, block = self.latest_starts, queue_offset // _BLOCK
        if block not in starts and len(starts) >= _MAX_BLOCKS:
            del starts[min(starts, key=starts.__getitem__)]
        starts[block] = max(start, starts.get(block, 0))
        self._needed_age_ms.pop(block, None)

    def blocks_to_look_at(self) -> list[int]:
        setback = self._setbacks.count()
        if setback != self._setback:
            self._setback = setback
            self._needed_age_ms.clear()
        if not self._rounds.due(self._clock.monotonic_ms()):
            return []
        future, age = self._clock.now_ms() + TOLERANCE_MS, self._setbacks.least_age_ms()
        blocks = [block for block, start in self.latest_starts.items() if start > future]
        return [block for block in blocks if self._needed_age_ms.get(block, 0) <= age]

    def look_at(self, queue: ConsumeQueue, block: int) -> Iterator[Record | None]:
        """The records whose delay has passed, in order of arrival, and None for each of the others."""
        setback, needed, end = self._setback, END_OF_TIME, queue.end
        for offset in range(block * _BLOCK, min((block + 1) * _BLOCK, end)):
            log_offset, size = queue.entry(offset) if offset >= queue.first else (0, NO_RECORD)
            record = None if size == NO_RECORD else self._store.pending_record(log_offset)
            wait = None if record is None else self._wait_of(record)
            if wait is not None and wait > self._setbacks.least_age_ms():
                needed = min(needed, wait)
                wait = None
            yield None if wait is None else record
        if setback == self._setbacks.count() and (queue.end == end or (block + 1) * _BLOCK <= end):
            self._needed_age_ms[block] = needed

    def start_of(self, record: Record, properties: dict[str, str]) -> int:
        return self._delays.start_of(properties, (first_place(record) or own_place(record)).store_time_ms)

    def _wait_of(self, record: Record) -> int | None:
        """None unless it began in the future."""
        properties = record.properties()
        start = self.start_of(record, properties)
        is_future = start > self._clock.now_ms() + TOLERANCE_MS
        return int(properties[Property.DUE]) - start if is_future else None
