"""Creates log segments ahead of need, so that no sender waits when one fills up."""

import logging

from liftmq.config.settings import BrokerSettings
from liftmq.store.io.disk import Disk, File
from liftmq.store.io.layout import numbered
from liftmq.store.io.workers import Worker

MAX_WAIT_S = 5.0
_WARM_STEP = 1024 * 1024

log = logging.getLogger(__name__)


class Allocator:
    """Keeps one spare segment ready, with its blocks reserved. `problem` says why there is none."""

    def __init__(self, disk: Disk, folder: str, size: int, settings: BrokerSettings, worker: Worker) -> None:
        self._disk = disk
        self._folder = folder
        self._size = size
        self._warm = settings.warm_mapped_file_enable
        self._min_free_bytes = settings.disk_min_free_bytes
        self._worker = worker
        self._wanted = -1
        self._ready: File | None = None
        self._busy = False
        self.problem: str | None = None

    def create(self, base: int) -> File:
        """Make a segment now. Blocks."""
        path = numbered(self._folder, base)
        file = self._disk.open(path, write=True)
        try:
            file.reserve(self._size)
            if self._warm:
                for position in range(0, self._size, _WARM_STEP):
                    file.write(position, bytes(min(_WARM_STEP, self._size - position)))
            file.sync()
            self._disk.sync_folder(self._folder)
        except OSError:
            file.close()
            self._disk.remove(path)
            raise
        return file

    def prepare(self, base: int) -> None:
        self._wanted = base
        self.retry()

    def retry(self, ignore_min_free: bool = False) -> None:
        """Start making the spare, unless it is there or on its way.

        Retention, and a slave that copies it, may go below diskMinFreeBytes: it needs room before it can free
        any.
        """
        if self._busy or self._ready is not None:
            return
        base = self._wanted
        made: list[File] = []

        def job() -> None:
            free = self._disk.usage(self._folder)[1]
            if free - self._size < (0 if ignore_min_free else self._min_free_bytes):
                raise OSError(
                    f"the disk is full: {free} bytes are free, and it needs {self._size} and diskMinFreeBytes"
                )
            made.append(self.create(base))

        def done(error: OSError | None) -> None:
            self._busy = False
            if error is None:
                self._ready, self.problem = made[0], None
                return
            is_news = self.problem is None
            self.problem = f"no new log segment in {self._folder}: {error}"
            if is_news:
                log.error("%s", self.problem)

        self._busy = True
        self._worker.submit(job, done)

    def is_ready(self) -> bool:
        """Whether the next segment is there, after a bounded wait."""
        if self._busy and self.problem is None:
            self._worker.wait(MAX_WAIT_S)
            if self._busy:
                self.problem = f"the disk is too slow: no new log segment in {self._folder} within 5 s"
        return self._ready is not None

    def take(self) -> File:
        """The segment that is ready. The one after it is asked for at once."""
        file, self._ready = self._ready, None
        if file is None:
            raise RuntimeError("no log segment is ready")
        self.prepare(self._wanted + self._size)
        return file

    def release(self) -> None:
        if self._ready is not None:
            self._ready.close()
            self._ready = None

    def remove_spare(self) -> None:
        self._worker.drain()
        self.release()
        self._disk.remove(numbered(self._folder, self._wanted))
