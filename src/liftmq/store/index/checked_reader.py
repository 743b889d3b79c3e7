"""Reads the files that are derived from the log, and notices when one is damaged."""

import logging

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.index.extents import Extent, ExtentCheck, Extents, is_unchanged
from liftmq.store.io.disk import Disk, FileReader
from liftmq.store.io.layout import QUEUE, Layout

# This much of the key index, newest first, is checked soon after a start. The rest waits to be read.
_INDEX_CHECKED_AHEAD = 4 * 1024**3

log = logging.getLogger(__name__)


class NotCachedError(Exception):
    """A read would have waited for the disk. `PageCache.when_cached` loads `places` and tries again."""

    def __init__(self, path: str, position: int, size: int) -> None:
        super().__init__(path)
        # What stopped the read, and then whatever else it is known to need.
        self.places = [(path, position, size)]


class CheckedReader(FileReader):
    """Trusts no byte of a file from before this start until the file's checksum has been checked.

    Recovery checks the newest files, and leaves the rest to `check_later`. Reads of a damaged file are
    refused, and `needs_rebuild` has the next start make it again from the log.
    """

    def __init__(self, disk: Disk, layout: Layout) -> None:
        super().__init__(disk)
        self.extents = Extents()  # What checkpoints have written to each file.
        self.log_start = 0
        self.needs_rebuild = False
        self.must_not_wait = False  # A read that would wait for the disk raises NotCachedError instead.
        self._layout = layout
        self._unchecked: dict[str, list[Extent]] = {}
        self._damaged: dict[str, list[Extent]] = {}
        self._index_ahead: list[Extent] = []
        self._last_intact: Extent | None = None

    def check_later(self, extents: list[Extent]) -> None:
        for extent in extents:
            self._unchecked.setdefault(self._layout.derived(extent.kind, extent.name), []).append(extent)
        budget = _INDEX_CHECKED_AHEAD
        for extent in sorted(extents, key=lambda each: -each.last_log_offset):
            if extent.kind != QUEUE and budget > 0:
                budget -= extent.size
                self._index_ahead.insert(0, extent)

    def forget_file(self, path: str) -> None:
        """It has been removed, so a new file may take its name."""
        self._unchecked.pop(path, None)
        self._damaged.pop(path, None)

    def read(self, path: str, position: int, size: int) -> bytes:
        if self.must_not_wait:
            data = self.read_cached(path, position, size)
            if data is None:
                raise NotCachedError(path, position, size)
            return data
        if path in self._unchecked and (extent := self.unchecked_at(path, position)) is not None:
            self.note_checked(extent, is_unchanged(self._disk, self._layout, extent))
        if self._damaged:
            self._refuse_damaged(path, position)
        return super().read(path, position, size)

    def read_cached(self, path: str, position: int, size: int) -> bytes | None:
        """None also if the file has yet to be checked."""
        if path in self._unchecked and self.unchecked_at(path, position) is not None:
            return None
        if self._damaged:
            self._refuse_damaged(path, position)
        return super().read_cached(path, position, size)

    def unchecked_at(self, path: str, position: int) -> Extent | None:
        return self._live_at(self._unchecked.get(path, []), position)

    def _live_at(self, extents: list[Extent], position: int) -> Extent | None:
        for each in extents:
            if 0 <= position - each.position < each.size and each.last_log_offset >= self.log_start:
                return each
        return None

    def next_unchecked_index(self) -> Extent | None:
        """Each is given once, newest first."""
        while self._index_ahead:
            extent = self._index_ahead.pop()
            if self.unchecked_at(self._layout.derived(extent.kind, extent.name), extent.position) is not None:
                return extent
        return None

    def check_of(self, extent: Extent) -> ExtentCheck:
        return ExtentCheck(self._disk, self._layout, extent)

    def note_checked(self, extent: Extent, is_sound: bool) -> None:
        path = self._layout.derived(extent.kind, extent.name)
        extents = self._unchecked.get(path, [])
        if extent in extents:
            extents.remove(extent)
            if not extents:
                del self._unchecked[path]
            if not is_sound:
                self._damaged.setdefault(path, []).append(extent)

    def require_intact(self, kind: str, name: str) -> None:
        """Check a file against its checksum now, whether or not it has been checked before."""
        extent = self.extents.get(kind, name)
        if extent is None or not (
            extent == self._last_intact or is_unchanged(self._disk, self._layout, extent)
        ):
            raise self._refusal(self._layout.derived(kind, name))
        self._last_intact = extent

    def _refuse_damaged(self, path: str, position: int) -> None:
        if self._live_at(self._damaged.get(path, []), position) is not None:
            raise self._refusal(path)

    def _refusal(self, path: str) -> Refusal:
        """Skipping a damaged entry could lose a sound message, so whoever needs the file has to wait."""
        remark = f"{path} is damaged: restart the broker to rebuild it"
        if not self.needs_rebuild:
            self.needs_rebuild = True
            log.error("%s", remark)
        return Refusal(Status.SYSTEM_ERROR, remark)
