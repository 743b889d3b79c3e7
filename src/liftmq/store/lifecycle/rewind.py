"""The three ways to take a replica's store back, between closing it and opening it again."""

from liftmq.store.io.identity import Identity
from liftmq.store.io.layout import numbered, numbers_in, remove_queue_files
from liftmq.store.io.lock import StoreLock
from liftmq.store.io.sealed import seal, seal_synced
from liftmq.store.lifecycle.snapshots import read_snapshots, read_synced


class Rewind:
    """Replay the log again from `offset` or earlier, because a record there has been repaired."""

    log_end: int | None = None  # What follows it is cut, and a copy set aside.

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def prepare(self, store_lock: StoreLock) -> None:
        """A crash at any step leaves a store that opens, and that comes to the same rewind again."""
        disk, layout = store_lock.disk, store_lock.layout
        synced = read_synced(disk, layout)
        disk.replace_file(layout.synced, seal_synced(synced if self.log_end is None else self.log_end))
        for path, snapshot in list(read_snapshots(disk, layout)):
            if snapshot is None or snapshot.needs_log_until > self.offset:
                disk.remove(path)
        disk.sync_folder(layout.snapshots)


class Truncate(Rewind):
    """Drop the end of the log, which the present master does not have."""

    def __init__(self, offset: int) -> None:
        super().__init__(offset)
        self.log_end = offset


class StartEmpty(Rewind):
    """Become an empty copy of the master's store, whose log starts at `start`."""

    def __init__(self, identity: Identity, start: int) -> None:
        super().__init__(-1)
        self._identity = identity
        self._start = start

    def prepare(self, store_lock: StoreLock) -> None:
        disk, layout = store_lock.disk, store_lock.layout
        super().prepare(store_lock)
        disk.remove(layout.synced)
        disk.sync_folder(layout.own)
        for topic in disk.names(layout.queues):
            remove_queue_files(disk, f"{layout.queues}/{topic}", 1)
        disk.sync_folder(layout.queues)
        for base in reversed(numbers_in(disk, layout.commit_log)):
            disk.remove(numbered(layout.commit_log, base))
            disk.sync_folder(layout.commit_log)
        disk.replace_file(layout.identity, seal(self._identity))
        disk.open(numbered(layout.commit_log, self._start), write=True).close()
        disk.sync_folder(layout.commit_log)
        disk.replace_file(layout.synced, seal_synced(self._start))  # Or a torn write would pass for damage.
