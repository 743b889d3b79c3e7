"""Walks the log record by record, and tells damage in it from its torn end."""

from typing import Final

from librt.strings import read_i32_be, read_i64_be

from liftmq.protocol.message.record import MAGIC, MAGIC_BLANK, MIN_RECORD, Record
from liftmq.store.log.segments import BLANK_SIZE, Segments

_SECTOR: Final = 512
_WINDOW: Final = 1024 * 1024
_MAGIC_START: Final = MAGIC.to_bytes(4, "big", signed=True)[:3]  # Both kinds of record begin so.
_BLANK_BYTES: Final = MAGIC_BLANK.to_bytes(4, "big", signed=True)


class Damage:
    """Bytes in the midst of the log that are not a sound record."""

    def __init__(self, offset: int, size: int) -> None:
        self.offset = offset
        self.size = size


class Scanner:
    """Reads records from `offset` to at most `limit`.

    Bad bytes before `synced_end` had reached the disk, so they are damage, and the scan goes on after them.
    Later ones may be a torn write: the remains of a crash, at which the log ends.
    """

    def __init__(self, segments: Segments, offset: int, limit: int, synced_end: int) -> None:
        self.offset = offset
        self.limit = limit
        self._segments = segments
        self._synced_end = synced_end
        self._window = b""
        self._window_start = 0
        self._given_end = -1

    def extend(self, start: int, data: bytes, limit: int) -> None:
        """Read on to `limit`. `data` is what was just written at `start`, and cannot be torn."""
        self.limit = self._synced_end = limit
        self._window, self._window_start = data, start
        self._given_end = start + len(data)

    def next(self) -> Record | Damage | None:
        """None at the log's end, which `offset` then holds."""
        while self.offset < self.limit:
            start = self.offset
            if start == self._given_end:  # Only a segment's blank is left, and reading that could fail.
                self.offset = self.limit
                break
            data = self._record_at(start)
            if data is not None:
                self.offset += len(data)
                return Record(data)
            if not self._is_blank(start):
                is_synced = start < self._synced_end
                end = self._end_of_synced_damage(start) if is_synced else self._end_of_damage(start)
                if end is None:
                    return None
                self.offset = end
                return Damage(start, end - start)
            self.offset = self._segment_end(start)
        return None

    def _segment_end(self, offset: int) -> int:
        return self._segments.base_of(offset) + self._segments.segment_size

    def _sector_end(self, offset: int) -> int:
        return offset + _SECTOR - offset % self._segments.segment_size % _SECTOR

    def _bytes(self, offset: int, size: int) -> bytes:
        """Fewer at a segment's end."""
        at = offset - self._window_start
        if at < 0 or at + size > len(self._window):
            self._window = self._segments.read_unmapped(offset, max(size, _WINDOW))
            self._window_start, at = offset, 0
        return self._window[at : at + size]

    def _record_at(self, offset: int) -> bytes | None:
        head = self._bytes(offset, 36)
        if len(head) < 36 or int(read_i64_be(head, 28)) != offset:
            return None
        size = int(read_i32_be(head, 0))
        if not self._could_end_at(offset, offset + size):
            return None
        data = self._bytes(offset, size)
        return data if self._segments.is_sound(data, offset) else None

    def _could_end_at(self, start: int, end: int) -> bool:
        return start + MIN_RECORD <= end <= self._segment_end(start) - BLANK_SIZE

    def _is_blank(self, offset: int) -> bool:
        """Its size or its magic number is proof enough, so one damaged byte hides no later segment."""
        head = self._bytes(offset, BLANK_SIZE)
        if len(head) < BLANK_SIZE or head[4:7] == _MAGIC_START:
            return False
        return head[4:] == _BLANK_BYTES or int(read_i32_be(head, 0)) == self._segment_end(offset) - offset

    def _is_boundary(self, offset: int) -> bool:
        return self._record_at(offset) is not None or self._is_blank(offset)

    def _claimed_end(self, start: int) -> int | None:
        """Where the record's size says that it ends. Better than a search: a body can imitate a record."""
        head = self._bytes(start, 4)
        end = start + int(read_i32_be(head, 0)) if len(head) == 4 else start
        return end if self._could_end_at(start, end) else None

    def _end_of_synced_damage(self, start: int) -> int:
        limit = min(self._synced_end, self._segment_end(start))
        claimed = self._claimed_end(start)
        if claimed is not None and claimed < limit and self._is_boundary(claimed):
            return claimed
        return self._search(start, limit, False)

    def _end_of_damage(self, start: int) -> int | None:
        """Where the log goes on after the bad bytes at `start`, or None if they are its torn end.

        A write that never reached the disk leaves zeros up to the end of a sector. Whatever follows such a
        hole was not synced either, and must go: it may depend on the records that are missing.
        """
        if self._segments.is_foreign(start) or not any(self._bytes(start, 36)):
            return None  # Apache's broker leaves stale bytes after its log's end.
        end = self._claimed_end(start)
        if end is None or not self._is_boundary(end):
            found = self._search(start, self._segment_end(start), True)
            if found < self._segment_end(start):
                end = found
            elif end is None or any(self._bytes(end, BLANK_SIZE)):
                return None
            if not any(self._bytes(start, self._sector_end(start) - start)):
                return None
        return None if self._has_hole(start, end) else end

    def _has_hole(self, start: int, end: int) -> bool:
        if self._bytes(end - 1, 1) == b"\0":  # A record ends with a separator.
            return True
        for sector in range(self._sector_end(start), end, _SECTOR):
            if not any(self._bytes(sector, min(_SECTOR, end - sector))):
                return True
        return False

    def _search(self, start: int, limit: int, stop_at_zeros: bool) -> int:
        """The next sound record or blank before `limit`, or else `limit`."""
        for offset in range(start + 1, limit, _WINDOW):
            data = self._segments.read_unmapped(offset, min(_WINDOW, limit - offset) + BLANK_SIZE)
            if data == bytes(len(data)):
                if stop_at_zeros:
                    break
                continue
            found = limit
            for magic in (_MAGIC_START, _BLANK_BYTES):
                at = data.find(magic, 4)
                while at >= 0 and offset + at - 4 < found:
                    if self._starts_here(offset + at - 4, magic):
                        found = offset + at - 4
                    at = data.find(magic, at + 1)
            if found < limit:
                return found
        return limit

    def _starts_here(self, offset: int, magic: bytes) -> bool:
        if magic == _MAGIC_START:
            return self._record_at(offset) is not None
        return int(read_i32_be(self._bytes(offset, 4), 0)) == self._segment_end(offset) - offset


def last_sound_end(segments: Segments, start: int, limit: int) -> int:
    """Where the last sound record ends. It stands in for `synced_end` when that is not known."""
    scanner = Scanner(segments, start, limit, limit)
    end = start
    while True:
        found = scanner.next()
        if found is None:
            return end
        if isinstance(found, Record):
            end = scanner.offset
