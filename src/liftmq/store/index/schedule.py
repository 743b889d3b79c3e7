"""The order in which timers fall due, with little of it in memory."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from typing import Final

from liftmq.store.index.entries import FileWrite
from liftmq.store.io.disk import FileReader
from liftmq.store.io.layout import TIMERS, file_name

KEY_SIZE: Final = 16
RUN_LENGTH: Final = 32_768
_BLOCK: Final = 128

# File number, length, how many are taken.
RunState = tuple[int, int, int]


def _pack(keys: list[int]) -> bytes:
    return b"".join([key.to_bytes(KEY_SIZE, "big") for key in keys])


def _unpack(data: bytes) -> list[int]:
    return [int.from_bytes(data[at : at + KEY_SIZE], "big") for at in range(0, len(data), KEY_SIZE)]


def _in_order(keys: list[int]) -> Iterator[int]:
    heapq.heapify(keys)
    while len(keys) > 0:
        yield heapq.heappop(keys)


class Run:
    """Sorted keys, in memory until a checkpoint has saved them. The first `taken` have been dropped."""

    def __init__(self, folder: str, state: RunState) -> None:
        self.number, self.length, self.taken = state
        self.name = file_name(self.number)
        self.path = f"{folder}/{self.name}"
        self.unsaved: bytes | None = None
        self.block = b""
        self.block_start = 0
        self._block_keys: list[int] = []  # Unpacked only once the run's time has come.

    def file_writes(self) -> list[FileWrite]:
        data = self.unsaved
        return [] if data is None else [FileWrite(TIMERS, self.name, len(data), 0, data, 0)]

    def _packed(self, reader: FileReader, start: int, count: int) -> bytes:
        position, size = start * KEY_SIZE, count * KEY_SIZE
        data = self.unsaved
        return reader.read(self.path, position, size) if data is None else data[position : position + size]

    def read(self, reader: FileReader, start: int, count: int) -> list[int]:
        return _unpack(self._packed(reader, start, count))

    def head(self, reader: FileReader) -> int:
        at = (self.taken - self.block_start) * KEY_SIZE
        if at >= len(self.block):
            self.block = self._packed(reader, self.taken, min(_BLOCK, self.length - self.taken))
            self.block_start, self._block_keys, at = self.taken, [], 0
        return int.from_bytes(self.block[at : at + KEY_SIZE], "big")

    def block_keys(self) -> list[int]:
        """The block that `head` has read, with the keys that have been dropped from it."""
        if len(self._block_keys) == 0:
            self._block_keys = _unpack(self.block)
        return self._block_keys

    def block_through(self, last: int) -> list[int]:
        """The head, which is not above `last`, and the keys behind it in its block that are not either."""
        keys = self.block_keys()
        start = self.taken - self.block_start
        return keys[start : bisect_right(keys, last, start + 1)]


class TimerSchedule:
    """A priority queue of 128-bit keys, each a due time above a log offset.

    New keys go into a heap. A full heap becomes a sorted run, which the next checkpoint puts in a file.
    `push` and `drop_through` follow an append to the log, so they never fail. A read that fails in them is
    made again by the next `peek`, which does raise.
    """

    def __init__(self, folder: str, reader: FileReader) -> None:
        self.runs: dict[int, Run] = {}
        self.run_length = RUN_LENGTH
        self.count = 0
        self.next_run = 0
        self._folder = folder
        self._reader = reader
        self._heap: list[int] = []
        self._heads: list[tuple[int, int]] = []  # Each run's smallest key, and its number.
        # Runs that could not be read, and the key through which each has yet to be dropped.
        self._unread: dict[int, int] = {}
        self._dropped: list[int] = []

    def push(self, key: int) -> None:
        heapq.heappush(self._heap, key)
        self.count += 1
        if len(self._heap) >= self.run_length:
            data = _pack(sorted(self._heap))
            run = Run(self._folder, (self.next_run, len(self._heap), 0))
            run.unsaved = data
            self.next_run += 1
            self._heap = []
            self._add_run(run)

    def _add_run(self, run: Run) -> None:
        self.runs[run.number] = run
        heapq.heappush(self._heads, (run.head(self._reader), run.number))

    def peek(self) -> int | None:
        self._catch_up()
        return self.smallest_known()

    def smallest_known(self) -> int | None:
        """What `peek` gives, leaving out the runs that cannot be read just now."""
        if len(self._heads) > 0 and (len(self._heap) == 0 or self._heads[0][0] < self._heap[0]):
            return self._heads[0][0]
        return self._heap[0] if len(self._heap) > 0 else None

    def first_keys(self, last: int, most: int) -> list[int]:
        """The smallest keys in order, none above `last`. They stay. It may stop early, after one."""
        self._catch_up()
        keys: list[int] = []
        heads = self._heads.copy()
        positions: dict[int, int] = {}  # In each run's block.
        while len(heads) > 0 and heads[0][0] <= last and len(keys) < most:
            head, number = heapq.heappop(heads)
            run = self.runs[number]
            block, start = run.block_keys(), positions.get(number, run.taken - run.block_start)
            end = bisect_right(block, min(last, heads[0][0]) if len(heads) > 0 else last, start + 1)
            keys += [head, *block[start + 1 : end]]
            if end < len(block):
                positions[number] = end
                heapq.heappush(heads, (block[end], number))
            elif run.block_start + end < run.length:  # What follows has not been read.
                last = min(last, block[-1])
        if len(keys) >= most:
            last = min(last, keys[most - 1])
        newest: list[int] = []
        while len(self._heap) > 0 and self._heap[0] <= last and len(newest) < most:
            newest.append(heapq.heappop(self._heap))
        for key in newest:
            heapq.heappush(self._heap, key)
        keys = sorted(keys + newest)
        # The first goes in any case, so that a file whose keys are out of order cannot stall the caller.
        return keys[: min(most, bisect_right(keys, last, 1))]

    def drop_through(self, last: int) -> list[int]:
        """Take out every key up to `last`. Returns those that have gone since the last call."""
        while len(self._heap) > 0 and self._heap[0] <= last:
            self._dropped.append(heapq.heappop(self._heap))
            self.count -= 1
        for number in self._unread:
            self._unread[number] = max(self._unread[number], last)
        while len(self._heads) > 0 and self._heads[0][0] <= last:
            number = heapq.heappop(self._heads)[1]
            try:
                self._drop_from(self.runs[number], last)
            except OSError:
                self._unread[number] = last
        dropped, self._dropped = self._dropped, []
        return dropped

    def _drop_from(self, run: Run, last: int) -> None:
        while run.taken < run.length:
            key = run.head(self._reader)
            if key > last:
                heapq.heappush(self._heads, (key, run.number))
                return
            keys = run.block_through(last)
            run.taken += len(keys)
            self.count -= len(keys)
            self._dropped += keys
        del self.runs[run.number]

    def _catch_up(self) -> None:
        while len(self._unread) > 0:
            number = next(iter(self._unread))
            self._drop_from(self.runs[number], self._unread[number])
            del self._unread[number]

    def sorted_parts(self, after: int) -> list[Iterator[int]]:
        """Between them, the keys above `after`. They may be read while the schedule goes on changing."""
        parts = [self._run_from(run, after) for run in self.runs.values()]
        parts.append(_in_order([key for key in self._heap if key > after]))
        return parts

    def _run_from(self, run: Run, after: int) -> Iterator[int]:
        low, high = run.taken, run.length
        while low < high and run.number in self.runs:
            middle = (low + high) // 2
            if run.read(self._reader, middle, 1)[0] <= after:
                low = middle + 1
            else:
                high = middle
        while low < run.length and run.number in self.runs:  # The file of a finished run is removed.
            keys = run.read(self._reader, low, min(_BLOCK, run.length - low))
            low += len(keys)
            yield from keys

    def packed_heap(self) -> bytes:
        return _pack(self._heap)

    def run_states(self) -> list[RunState]:
        self._catch_up()
        return [(run.number, run.length, run.taken) for run in self.runs.values()]

    def restore(self, packed_heap: bytes, runs: list[RunState], next_run: int) -> None:
        self._heap = _unpack(packed_heap)
        self.count = len(self._heap) + sum([state[1] - state[2] for state in runs])
        self.next_run = next_run
        for state in runs:
            self._add_run(Run(self._folder, state))
