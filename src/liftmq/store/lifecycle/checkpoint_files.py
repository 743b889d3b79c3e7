"""The writing of a checkpoint's queue, index and timer files. It runs on the checkpoint's thread."""

import contextlib
import os
from collections.abc import Iterable

from liftmq.store.index.entries import FileWrite
from liftmq.store.index.extents import Extents
from liftmq.store.io.disk import Disk
from liftmq.store.io.layout import QUEUE, Layout, remove_queue_files

# From this many grown queues on, one sync of the file system stands in for a sync of each file and folder.
_MANY_QUEUES = 128


class DerivedFiles:
    """Call `remove`, `write` and then `sync`. Syncing last lets the file system cover most in one commit."""

    def __init__(self, disk: Disk, layout: Layout, extents: Extents, queue_count: int) -> None:
        self._disk = disk
        self._layout = layout
        self._extents = extents
        self._syncs_queues_at_once = queue_count >= _MANY_QUEUES and disk.can_sync_file_system()
        self._unsynced_paths: dict[str, None] = {}
        self._unsynced_folders: dict[str, None] = {}

    def remove(self, queue_folders: list[str]) -> None:
        for name in queue_folders:
            path = self._layout.derived(QUEUE, name)
            if self._disk.exists(path):
                remove_queue_files(self._disk, path, 0 if "/" in name else 1)
                self._disk.sync_folder(os.path.dirname(path))

    def write(self, writes: Iterable[FileWrite]) -> None:
        for write in writes:
            path = self._layout.derived(write.kind, write.name)
            is_new = self._write_file(path, write)
            if write.kind != QUEUE or not self._syncs_queues_at_once:
                self._unsynced_paths[path] = None
                # A file with no extent may be left from a checkpoint that never came to its syncs.
                if is_new or self._extents.get(write.kind, write.name) is None:
                    for depth in range(write.name.count("/") + 1):
                        self._unsynced_folders[path.rsplit("/", depth + 1)[0]] = None

    def _write_file(self, path: str, write: FileWrite) -> bool:
        """True if it had to be made."""
        try:
            file = self._disk.open(path, write=True)
        except FileNotFoundError:
            self._disk.ensure_folder(os.path.dirname(path), sync=False)
            file = self._disk.open(path, write=True)
        try:
            is_new = file.size() != write.file_size
            if is_new:
                file.resize(write.file_size)
            file.write(write.position, write.data)
        finally:
            file.close()
        return is_new

    def sync(self) -> None:
        if self._syncs_queues_at_once:
            self._disk.sync_file_system(self._layout.queues)
        for path in self._unsynced_paths:
            with contextlib.closing(self._disk.open(path, write=True)) as file:
                file.sync()
        for folder in self._unsynced_folders:
            self._disk.sync_folder(folder)
