"""Keeps consumers of old data from stalling the event loop on the disk."""

import contextlib
from collections.abc import Callable
from typing import Final

from librt.strings import read_i32_be

from liftmq.kernel.reading import wanted_blocks
from liftmq.store.index.checked_reader import CheckedReader, NotCachedError
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.index.extents import Extent
from liftmq.store.io.layout import numbered
from liftmq.store.io.workers import BlockingCall, Worker
from liftmq.store.log.segments import Segments
from liftmq.store.pacing import ColdPacing
from liftmq.store.selection import Selector

# The log is probed and loaded in blocks of 64 KiB.
_BLOCK_BITS: Final = 16
_ENTRIES_AHEAD: Final = 4096
_BLOCKS_AHEAD: Final = 64
_BLOCKS_KNOWN_AHEAD: Final = 3  # A pull of interleaved records spans about so many.
_MAX_REQUIRED: Final = 1024 * 1024
_BUSY_TURN_BYTES: Final = 32 * 1024
_WARM_STEP: Final = 4 * 1024 * 1024


class PageCache:
    """Tells whether a read would wait for the disk, and has a worker load the data if so.

    It holds no data, and decides only when a read happens. After a load the reader is woken, and reads and
    checks everything as it always does. So a wrong guess costs time, and never a message.
    """

    def __init__(
        self,
        log: Segments,
        reader: CheckedReader,
        worker: Worker,
        pacing: ColdPacing,
        wake_readers: Callable[[ConsumeQueue], None],
    ) -> None:
        self._wake_readers = wake_readers
        self._log = log
        self._reader = reader
        self._worker = worker
        self.pacing = pacing
        self._is_cached: dict[int, bool] = {}  # By block.
        # Queues share blocks, and loading one again would cost its pause again. The worker adds to this.
        self._loaded: set[int] = set()
        self._last_path = -1, ""
        self._loading: set[ConsumeQueue] = set()
        self._checking: dict[Extent, list[Callable[[], None]]] = {}
        self._is_failing = False  # A load has failed, so readers go ahead and meet the error themselves.
        self._is_closed = False
        self._last_written = 0
        self._warm_until = 0
        self._is_warming = False

    def forget(self) -> None:
        """Drop what the probes have found. Call it often: the system evicts pages without telling."""
        self._is_cached.clear()
        self._loaded.clear()
        self._is_failing = False

    def close(self) -> None:
        self._is_closed = True

    def entries(self, queue: ConsumeQueue, offset: int, count: int) -> bytes | None:
        """What `queue.entries` gives, or None if that would wait for the disk."""
        return queue.entries(offset, count) if self._is_failing else queue.cached_entries(offset, count)

    def held_until(self, log_offset: int, size: int) -> int:
        """How far from here the log can be read without waiting. 0 unless that takes in these bytes of it."""
        if self._is_failing:
            return self._log.written
        last = (log_offset + size - 1) >> _BLOCK_BITS
        for block in range(log_offset >> _BLOCK_BITS, last + 1):
            is_cached = self._is_cached.get(block)
            if is_cached is None:
                # A miss is remembered too: the probe itself fetches its one page.
                path, position = self._place_of(max(log_offset, block << _BLOCK_BITS))
                is_cached = self._is_cached[block] = self._reader.is_cached(path, position)
            if not is_cached:
                return 0
        farthest = last + _BLOCKS_KNOWN_AHEAD
        while last < farthest and self._is_cached.get(last + 1):
            last += 1
        return (last + 1) << _BLOCK_BITS

    def _place_of(self, log_offset: int) -> tuple[str, int]:
        base = self._log.base_of(log_offset)
        named, path = self._last_path
        if base != named:
            path = numbered(self._log.folder, base)
            self._last_path = base, path
        return path, log_offset - base

    def load_queue(self, queue: ConsumeQueue, offset: int, wanted: Selector) -> None:
        """Load some of its entries and their records, unless a load is under way. Then wake its readers."""
        if queue in self._loading:
            return
        self._loading.add(queue)
        count = min(queue.visible - offset, _ENTRIES_AHEAD)
        is_saved = offset < queue.unsaved.saved
        unsaved = b"" if is_saved else queue.entries(offset, count)
        path, position, size = queue.place_of(offset, count)
        blocks: list[int] = []

        def job() -> None:
            entries = self._load(path, position, size) if is_saved else unsaved
            start, end = self._log.start, self._log.written
            blocks.extend(wanted_blocks(entries, wanted.matcher, start, end, _BLOCK_BITS, _BLOCKS_AHEAD))
            missing = [block for block in blocks if block not in self._loaded]
            self._load_blocks(missing)
            self._loaded.update(missing)

        def done() -> None:
            for block in blocks:
                self._is_cached[block] = True
            self._loading.remove(queue)
            self._wake_readers(queue)

        extent = self._reader.unchecked_at(path, position) if is_saved else None
        if extent is None:
            self._submit(job, done)
        else:
            self._check(extent, done)

    def _load_blocks(self, blocks: list[int]) -> None:
        runs: list[tuple[int, int]] = []
        for block in blocks:
            start = block << _BLOCK_BITS
            if len(runs) > 0 and runs[-1][1] == start:
                start = runs.pop()[0]
            runs.append((start, (block + 1) << _BLOCK_BITS))
        for start, end in runs:
            offset, end = max(start, self._log.start), min(end, self._log.written)
            while offset < end:
                path, position = self._place_of(offset)
                size = min(min(end - offset, self.pacing.step()), self._log.segment_size - position)
                self._load(path, position, size)
                offset += size
                self.pacing.rest(size)

    def _load(self, path: str, position: int, size: int) -> bytes:
        with contextlib.closing(self._log.disk.open(path)) as file:
            return file.load(position, size)

    def keep_ahead_of_writes(self) -> None:
        """Under heavy sends, finding pages for the log is a third of the work. The worker does it first."""
        written = self._log.written
        is_busy = written - self._last_written >= _BUSY_TURN_BYTES
        self._last_written = written
        if is_busy and not self._is_warming and self._warm_until < written + 2 * _WARM_STEP:
            self._warm(max(self._warm_until, written))

    def _warm(self, start: int) -> None:
        path, position = self._place_of(start)
        size = min(_WARM_STEP, self._log.segment_size - position)

        def job() -> None:
            with contextlib.closing(self._log.disk.open(path)) as file:
                file.warm(position, size)

        def done(error: OSError | None) -> None:
            self._is_warming = False  # After an error, the writes find their own pages.

        self._is_warming, self._warm_until = True, start + size
        self._worker.submit(job, done)

    def _submit(self, job: BlockingCall, then: Callable[[], None]) -> None:
        def unless_closed() -> None:
            if not self._is_closed:
                job()

        def done(error: OSError | None) -> None:
            if error is not None:
                self._is_failing = True
            then()

        self._worker.submit(unless_closed, done)

    def check_next_index(self) -> None:
        """Check one key index file in the background, so that the first search need not wait for all."""
        extent = self._reader.next_unchecked_index() if len(self._checking) == 0 else None
        if extent is not None:
            self._check(extent, lambda: None)

    def _check(self, extent: Extent, then: Callable[[], None]) -> None:
        """Check a file's checksum a step at a time, so that loads can go in between."""
        if extent in self._checking:
            self._checking[extent].append(then)
            return
        self._checking[extent] = [then]
        check = self._reader.check_of(extent)

        def go_on() -> None:
            if not check.is_over and not self._is_failing:
                self._submit(check.step, go_on)
                return
            if check.is_over:
                self._reader.note_checked(extent, check.is_sound)
            for each in self._checking.pop(extent):
                each()

        self._submit(check.step, go_on)

    def when_cached(self, attempt: Callable[[], bool]) -> None:
        """Run a read until it returns True: again after each load that it needs, or else in a later turn."""
        self._reader.must_not_wait = not self._is_failing
        try:
            if not attempt():
                self._submit(lambda: None, lambda: self.when_cached(attempt))
        except NotCachedError as miss:
            self._load_for(miss.places, lambda: self.when_cached(attempt))
        finally:
            self._reader.must_not_wait = False

    def _load_for(self, places: list[tuple[str, int, int]], then: Callable[[], None]) -> None:
        def job() -> None:
            for path, position, size in places:
                self._load(path, position, size)

        extent = self._reader.unchecked_at(places[0][0], places[0][1])
        if extent is None:
            self._submit(job, then)
        else:
            self._check(extent, then)

    def require_record(self, log_offset: int) -> None:
        """Within `when_cached`: raise NotCachedError unless the record here can be read at once."""
        if self._reader.must_not_wait and self._log.has(log_offset, 4):
            path, position = self._place_of(log_offset)
            size = min(int(read_i32_be(self._reader.read(path, position, 4), 0)), _MAX_REQUIRED)
            if self._log.has(log_offset, size):
                self._reader.read(path, position, size)
