"""Checksums of what is in the queue, index and timer files, whose formats have none of their own."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from isal.isal_zlib import crc32

from liftmq.store.index.entries import FileWrite
from liftmq.store.io.disk import Disk
from liftmq.store.io.layout import INDEX, QUEUE, SLOTS, TIMERS, Layout
from liftmq.store.io.rows import NEVER, Rows, Steps, encode

_READ_STEP = 4 * 1024 * 1024


class Extent(NamedTuple):
    """The stretch of a derived file that checkpoints have written, and its checksum."""

    kind: str
    name: str
    position: int
    size: int
    checksum: int
    last_log_offset: int  # Once the log starts after this, the bytes are needed no more.


_decode = msgspec.msgpack.Decoder(Extent).decode


class Extents:
    """The extent of every derived file, by its kind and name."""

    def __init__(self) -> None:
        self.rows: Rows[tuple[str, str]] = Rows()
        self._runs: set[str] = set()

    def get(self, kind: str, name: str) -> Extent | None:
        data = self.rows.get((kind, name))
        return _decode(data) if data else None

    def put(self, extent: Extent) -> None:
        key = (extent.kind, extent.name)
        self.rows.put(key, encode(extent))
        self.rows.note_whole(key, NEVER if extent.kind == TIMERS else extent.last_log_offset)
        if extent.kind == TIMERS:
            self._runs.add(extent.name)

    def note_write(self, write: FileWrite) -> None:
        old = self.get(write.kind, write.name)
        if old is None or old.position + old.size != write.position:
            old = Extent(write.kind, write.name, write.position, 0, 0, 0)
        size, checksum = old.size + len(write.data), crc32(write.data, old.checksum)
        self.put(Extent(write.kind, write.name, old.position, size, checksum, write.last_log_offset))
        if write.kind == INDEX:  # The saved slots know nothing of these entries.
            self.rows.remove((SLOTS, write.name))

    def forget_unneeded(self, log_start: int, runs: set[str]) -> Steps:
        for key in self.rows.whole_only_before(log_start):
            if key is not None:
                self.rows.remove(key)
            yield
        for name in self._runs - runs:
            self.rows.remove((TIMERS, name))
        self._runs &= runs

    def forget_queues(self, folders: set[str]) -> Iterator[str | None]:
        """Forget the files in these folders of topics or queues. Yields each name, and None for a pause."""

        def is_within(key: tuple[str, str]) -> bool:
            kind, name = key
            return kind == QUEUE and (name.partition("/")[0] in folders or name.rpartition("/")[0] in folders)

        for key in self.rows.matching(is_within) if folders else ():
            if key is not None:
                self.rows.remove(key)
            yield None if key is None else key[1]


def is_present(disk: Disk, layout: Layout, extent: Extent) -> bool:
    try:
        with contextlib.closing(disk.open(layout.derived(extent.kind, extent.name))) as file:
            return file.size() >= extent.position + extent.size
    except FileNotFoundError:
        return False


class ExtentCheck:
    """Compares a file with its extent's checksum, a few mebibytes at each step."""

    def __init__(self, disk: Disk, layout: Layout, extent: Extent) -> None:
        self.is_over = False
        self.is_sound = False
        self._disk = disk
        self._path = layout.derived(extent.kind, extent.name)
        self._extent = extent
        self._done = 0
        self._found = 0

    def step(self) -> None:
        extent = self._extent
        size = min(_READ_STEP, extent.size - self._done)
        try:
            with contextlib.closing(self._disk.open(self._path)) as file:
                self._found = crc32(file.read(extent.position + self._done, size), self._found)
        except FileNotFoundError:
            self.is_over = True
            return
        self._done += size
        self.is_over = self._done == extent.size
        self.is_sound = self.is_over and self._found == extent.checksum


def is_unchanged(disk: Disk, layout: Layout, extent: Extent) -> bool:
    check = ExtentCheck(disk, layout, extent)
    while not check.is_over:
        check.step()
    return check.is_sound
