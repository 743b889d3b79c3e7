"""Keeps the next log segment ready, so that a roll costs a sender nothing."""

import logging

from liftmq.store.io.disk import Disk, File
from liftmq.store.io.layout import numbered
from liftmq.store.io.workers import Worker

MAX_WAIT_SECONDS = 5.0
_WARM_STEP = 1024 * 1024

log = logging.getLogger(__name__)


class Allocator:
    def __init__(self, disk: Disk, folder: str, size: int, warm: bool, floor: int, worker: Worker) -> None:
        self._disk = disk
        self._folder = folder
        self._size = size
        self._warm = warm
        self._floor = floor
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

    def retry(self, whatever_is_left: bool = False) -> None:
        """Only retention may go below the floor: it needs room before it can free any."""
        if self._busy or self._ready is not None:
            return
        base = self._wanted
        made: list[File] = []

        def job() -> None:
            free = self._disk.usage(self._folder)[1]
            if free - self._size < (0 if whatever_is_left else self._floor):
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
            self._worker.wait(MAX_WAIT_SECONDS)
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
