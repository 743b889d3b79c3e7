"""Decides which part of the commit log a read may touch next."""

from mmap import mmap

from liftmq.kernel.reading import RecordReader
from liftmq.store.log.segments import Segments
from liftmq.store.page_cache import PageCache


def show_record(
    reader: RecordReader, log: Segments, cache: PageCache, probe_before: int, log_offset: int, size: int
) -> bool:
    """Show the reader this record, and as much as possible of what follows it.

    The log before `probe_before` is shown only where the page cache holds it. False if the record is cold.
    """
    if not log.has(log_offset, size):
        reader.show(b"", 0, 0, 0, False)
        return True
    base = log.base_of(log_offset)
    end = min(log.written, log.origin_changes_at(log_offset, base + log.segment_size))
    if log_offset < probe_before:
        end = min(end, cache.held_until(log_offset, size))
        if end <= log_offset:
            return False
    view, is_foreign = log.view(base), log.is_foreign(log_offset)
    if isinstance(view, mmap):
        reader.show(view, base, log_offset, end, is_foreign)
    else:  # A disk that maps nothing gives copies.
        reader.show(log.read(log_offset, size), log_offset, log_offset, end, is_foreign)
    return True
