"""What `Store.read` is asked for, and what it returns."""

from typing import Final

from librt.strings import read_i32_be
from mypy_extensions import i64, mypyc_attr


class Selector:
    """Chooses the records of a read. This one takes them all, and the broker's filters subclass it."""

    def __init__(self, takes_all: bool = True) -> None:
        self.takes_all = takes_all
        self.cost: i64 = 0  # Its work for each byte, if that can be high. The read then watches the clock.

    def may_want(self, tag_code: i64) -> bool:
        """The first test, on the consume queue entry alone. False saves reading the record."""
        return True

    def wants(self, data: bytes, start: i64, end: i64) -> bool:
        """The second test, on the undamaged record at `data[start:end]`."""
        return True


EVERY_RECORD: Final = Selector()


@mypyc_attr(acyclic=True)
class ReadResult:
    """The records that a read took. Neighbours stay together in one run, which saves copying each."""

    def __init__(self) -> None:
        self.runs: list[bytes] = []
        self.count: i64 = 0
        self.size: i64 = 0
        self.scanned_bytes: i64 = 0  # Of all records that were examined, taken or not.
        self.rejected_count: i64 = 0
        self.next_offset = 0  # After the last entry that was examined.
        self.is_cold = False  # What follows is being loaded from the disk.
        self._data = b""
        self._start: i64 = 0
        self._end: i64 = 0

    def consider(self, wanted: Selector, data: bytes, start: i64, size: i64) -> None:
        """Take the undamaged record that lies there, if it is wanted."""
        end = start + size
        if not wanted.wants(data, start, end):
            self.reject(size)
            return
        if data is not self._data or start != self._end:
            self._end_run()
            self._data, self._start = data, start
        self._end = end
        self.count += 1
        self.size += size
        self.scanned_bytes += size

    def reject(self, size: i64) -> None:
        self.rejected_count += 1
        self.scanned_bytes += size

    def _end_run(self) -> None:
        if self._end > self._start:
            is_whole = self._end - self._start == len(self._data)
            self.runs.append(self._data if is_whole else self._data[self._start : self._end])

    def until(self, next_offset: int) -> "ReadResult":
        """Ends the read."""
        self._end_run()
        self.next_offset = next_offset
        return self

    @property
    def records(self) -> list[bytes]:
        records: list[bytes] = []
        for run in self.runs:
            at: i64 = 0
            while at < len(run):
                end = at + i64(read_i32_be(run, at))
                records.append(run[at:end])
                at = end
        return records
