"""Reading a stopped broker's store, with no change to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from liftmq.protocol.message.record import Record
from liftmq.store.index.extents import is_unchanged
from liftmq.store.io.identity import Identity
from liftmq.store.io.layout import SLOTS, TIMERS, numbers_in
from liftmq.store.io.lock import StoreLock
from liftmq.store.lifecycle.recovery import ProgressCallback
from liftmq.store.lifecycle.snapshots import read_snapshots, read_synced
from liftmq.store.log.scanner import Damage, Scanner
from liftmq.store.log.segments import Segments

_RECORDS_PER_REPORT = 20_000


@dataclass
class Findings:
    """What `liftmq store verify` reports."""

    record_count: int = 0
    log_start: int = 0
    log_end: int = 0
    damaged_records: list[int] = field(default_factory=list)  # Log offsets.
    set_aside: list[int] = field(default_factory=list)  # Damaged ones that a broker has already dealt with.
    damaged_files: list[str] = field(default_factory=list)
    has_torn_end: bool = False


class Audit:
    """Scans the log and checks the derived files, for `liftmq store verify`, `dump` and `inspect`."""

    def __init__(self, store_lock: StoreLock, identity: Identity) -> None:
        self._disk, self._layout = store_lock.disk, store_lock.layout
        self._segments = Segments(store_lock.disk, store_lock.layout.commit_log, identity)
        self._synced_end = max([read_synced(self._disk, self._layout), *(end for _, end in identity.foreign)])
        self._limit = self._segments.find(self._synced_end)
        self._end = self._segments.start

    def scan(self, progress: ProgressCallback, start: int = 0) -> Iterator[Record | Damage]:
        """From the start of the segment that holds `start`."""
        first = max(self._segments.base_of(start), self._segments.start)
        scanner = Scanner(self._segments, first, self._limit, self._synced_end)
        for count, found in enumerate(iter(scanner.next, None)):
            if count % _RECORDS_PER_REPORT == 0:
                progress(scanner.offset - first, max(self._synced_end, scanner.offset) - first)
            yield found
        self._end = scanner.offset

    def verify(self, progress: ProgressCallback) -> Findings:
        findings = Findings(log_start=self._segments.start, damaged_files=self._damaged_files())
        known = set(numbers_in(self._disk, self._layout.set_aside))
        for found in self.scan(progress):
            if isinstance(found, Record):
                findings.record_count += 1
            else:
                offsets = findings.set_aside if found.offset in known else findings.damaged_records
                offsets.append(found.offset)
        findings.log_end = self._end
        findings.has_torn_end = self._end < self._limit and any(self._segments.read_unmapped(self._end, 4096))
        return findings

    def _damaged_files(self) -> list[str]:
        disk, layout = self._disk, self._layout
        snapshots = list(read_snapshots(disk, layout))
        damaged = [path for path, snapshot in snapshots if snapshot is None]
        newest = next((snapshot for _, snapshot in snapshots if snapshot), None)
        was_clean = not disk.exists(layout.abort)
        for extent in newest.extents if newest else ():
            is_needed = extent.kind == TIMERS or extent.last_log_offset >= self._segments.start
            # A broker that was killed may have been rewriting the slots, which recovery then works out anew.
            if is_needed and (was_clean or extent.kind != SLOTS) and not is_unchanged(disk, layout, extent):
                damaged.append(layout.derived(extent.kind, extent.name))
        return sorted(set(damaged))
