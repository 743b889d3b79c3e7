"""Reading the log's files. Offline tools use this alone, and the commit log adds writing."""

import contextlib
from typing import Final

from librt.strings import read_i32_be, read_i64_be

from liftmq.errors import StartError
from liftmq.kernel.layout import is_sound_record
from liftmq.protocol.message.record import MIN_RECORD
from liftmq.store.io.descriptors import descriptor_shares, is_out_of_descriptors
from liftmq.store.io.disk import Disk, View
from liftmq.store.io.identity import Identity
from liftmq.store.io.layout import numbered, numbers_in

BLANK_SIZE: Final = 8  # The size and magic number that close a full segment.


class Segments:
    """The log's files, each named by its first log offset. The bytes from `start` to `written` can be read.

    A *sound* record has the right checksum and its own log offset. A *foreign* one was written by Apache's
    broker, whose checksum covers only the body.
    """

    def __init__(self, disk: Disk, folder: str, identity: Identity) -> None:
        self.disk = disk
        self.folder = folder
        self.segment_size: int = identity.segment_size
        self.start = 0
        self.written = 0
        self._foreign = identity.foreign
        self._max_views = descriptor_shares().segments
        self._views: dict[int, View] = {}
        self._last_view: View | None = None
        self._last_base = -1

    def base_of(self, offset: int) -> int:
        return offset - offset % self.segment_size

    def find(self, synced_end: int) -> int:
        """Set `start` from the files, and return the offset after the last of them."""
        bases = numbers_in(self.disk, self.folder)
        self.start = limit = self.base_of(bases[0]) if bases else 0
        for base in bases:
            if base != limit:
                break
            limit += self.segment_size
        if limit != self.start + len(bases) * self.segment_size or synced_end > limit:
            raise StartError(f"The log segment {numbered(self.folder, limit)} is missing: put it back.")
        return limit

    def is_foreign(self, offset: int) -> bool:
        for start, end in self._foreign:
            if start <= offset < end:
                return True
        return False

    def origin_changes_at(self, offset: int, limit: int) -> int:
        """Where foreign records next begin or end after `offset`, or else `limit`."""
        for start, end in self._foreign:
            if offset < end:
                limit = min(limit, start if offset < start else end)
        return limit

    def is_sound(self, record: bytes, offset: int) -> bool:
        return is_sound_record(record, offset, self.is_foreign(offset))

    def has(self, offset: int, size: int) -> bool:
        return size > 0 and self.start <= offset <= self.written - size

    def read(self, offset: int, size: int) -> bytes:
        """A copy, so a segment may go while its bytes are still on their way to a consumer."""
        if offset < self.start or size < 0 or offset + size > self.written:
            return b""
        position = offset % self.segment_size
        return self.view(offset - position)[position : position + size]

    def read_unmapped(self, offset: int, size: int) -> bytes:
        """For scans, which may meet holes: on a full disk, a mapped read of one is a SIGBUS."""
        position = offset % self.segment_size
        size = min(size, self.segment_size - position)
        with contextlib.closing(self.disk.open(numbered(self.folder, offset - position))) as file:
            return file.read(position, size).ljust(size, b"\0")

    def record_at(self, offset: int) -> bytes | None:
        """The undamaged record that starts at `offset`, if one does."""
        head = self.read(offset, MIN_RECORD)
        if len(head) < MIN_RECORD or int(read_i64_be(head, 28)) != offset:
            return None
        record = self.read(offset, int(read_i32_be(head, 0)))
        return record if self.is_sound(record, offset) else None

    def view(self, base: int) -> View:
        """Of one segment. The next call may close it."""
        view = self._last_view
        if view is not None and base == self._last_base:
            return view
        view = self._views.pop(base, None)
        if view is None:
            view = self._map(base)
        self._views[base] = self._last_view = view
        self._last_base = base
        return view

    def _map(self, base: int) -> View:
        if len(self._views) >= self._max_views:
            self._unmap_oldest()
        while True:
            try:
                with contextlib.closing(self.disk.open(numbered(self.folder, base))) as file:
                    return file.view()
            except OSError as error:
                if len(self._views) == 0 or not is_out_of_descriptors(error):
                    raise
                self._unmap_oldest()

    def _unmap_oldest(self) -> None:
        self._last_view = None
        self._views.pop(next(iter(self._views))).close()

    def take_views_before(self, offset: int) -> list[View]:
        """Give up these mappings for a worker to close, which is slow for a segment that is in memory."""
        self._last_view = None
        return [self._views.pop(base) for base in list(self._views) if base < offset]

    def unmap(self) -> None:
        for view in self._views.values():
            view.close()
        self._views.clear()
        self._last_view = None
