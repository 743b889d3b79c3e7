"""Fetches the records behind consume queue entries, several in one copy where they lie side by side."""

from typing import Final

from librt.strings import read_i32_be, read_i64_be
from mypy_extensions import i64, mypyc_attr

from liftmq.store.io.layout import ENTRY_SIZE
from liftmq.store.log.segments import Segments
from liftmq.store.page_cache import PageCache

_MAX_RUN: Final = 16 * 1024
# Where the wanted records lie this close, copying those between costs less than fetching each alone.
_MAX_GAP: Final = 2048


@mypyc_attr(acyclic=True)
class LogWindow:
    """The bytes of the commit log that one `Store.read` has in hand: `data`, from log offset `start` on."""

    def __init__(self, log: Segments, cache: PageCache, probe_before: int) -> None:
        """The log before `probe_before` is copied only if the page cache holds it."""
        self.data = b""
        self.start: i64 = 0
        self._log = log
        self._cache = cache
        self._probe_before = probe_before

    def covers(self, log_offset: i64, size: i64) -> bool:
        return self.start <= log_offset <= self.start + len(self.data) - size

    def move_to(self, entries: bytes, at: i64, wants_all: bool) -> bool:
        """Fetch the record of the entry at byte `at`. False if that would wait for the disk."""
        log_offset, size = read_i64_be(entries, at), i64(read_i32_be(entries, at + 8))
        is_dense = wants_all or log_offset - self.start - len(self.data) <= _MAX_GAP
        run_size = _run_size(entries, at) if is_dense else size
        if int(log_offset) < self._probe_before and not self._cache.holds(log_offset, run_size):
            run_size = size
            if not self._cache.holds(log_offset, size):
                return False
        self.data, self.start = self._log.read(log_offset, run_size), log_offset
        return True


def _run_size(entries: bytes, at: i64) -> i64:
    """The bytes that the entry at `at` and the next few span, if they lie side by side as a batch's do."""
    start, size = read_i64_be(entries, at), i64(read_i32_be(entries, at + 8))
    at += ENTRY_SIZE
    while at < len(entries) and read_i64_be(entries, at) == start + size:
        longer = size + i64(read_i32_be(entries, at + 8))
        if not size < longer <= _MAX_RUN:
            break
        size = longer
        at += ENTRY_SIZE
    return size
