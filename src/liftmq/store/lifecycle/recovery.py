"""Start-up: loads the newest usable snapshot, and replays the log after it."""

import logging
from collections.abc import Callable

from liftmq.protocol.names import is_stored_topic_name
from liftmq.store.index.extents import Extent, is_present, is_unchanged
from liftmq.store.io.layout import INDEX, SLOTS, TIMERS, remove_queue_files
from liftmq.store.io.sealed import seal_synced
from liftmq.store.lifecycle.checkpoints import Checkpoints
from liftmq.store.lifecycle.replay import OnInternal, Replay
from liftmq.store.lifecycle.snapshots import Snapshot, read_snapshots, read_synced
from liftmq.store.lifecycle.state_machine import StateMachine
from liftmq.store.log import tail
from liftmq.store.log.scanner import Scanner, last_sound_end
from liftmq.store.store import MAX_UNSAVED_ENTRIES, Store

# Start-up checks this much of the queue and index files, newest first. The rest is checked when first read.
_CHECKED_BYTES = 64 * 1024 * 1024

# Told how many bytes of the log have been read, and of how many.
ProgressCallback = Callable[[int, int], None]

log = logging.getLogger(__name__)


class Recovery:
    """Brings a store back to the state that its log describes. It runs at every start, clean or not.

    1. Choose the newest snapshot that is usable, and check the newest files that it has checksums for.
    2. Restore it. If there is none, or a file is damaged, rebuild the indexes from the whole log.
    3. Replay the log after it, as far as the records are whole.
    4. Cut off a torn write, and open the log there for appending.

    What always holds:
    - Bad bytes in the synced part of the log are damage, and the records after them stay.
    - Bytes that are cut or skipped are copied to `Layout.set_aside`, if the disk allows.
    - All that is kept is synced before it is served.
    - A crash during recovery is harmless: the next start recovers again.
    """

    def __init__(
        self, store: Store, state: StateMachine, checkpoints: Checkpoints, progress: ProgressCallback
    ) -> None:
        self._store = store
        self._state = state
        self._disk = store.log.disk
        self._layout = store.log.layout
        self._checkpoints = checkpoints
        self._progress = progress
        self._synced_end = read_synced(self._disk, self._layout)
        self._limit = store.log.find(self._synced_end)
        self._unchecked: list[Extent] = []

    def run(self, known_end: int | None) -> None:
        """Whatever follows `known_end` is dropped. A migration or a truncation gives one."""
        store, disk, layout = self._store, self._disk, self._layout
        store.queues.reader.log_start = store.log.start
        was_clean = not disk.exists(layout.abort) and known_end is None
        is_new_copy = disk.exists(layout.synced) and disk.read_file(layout.synced) == seal_synced(0)
        if self._synced_end == 0 and known_end is None and not is_new_copy:
            self._synced_end = last_sound_end(store.log, store.log.start, self._limit)
        snapshot, flaw = self._choose_snapshot()
        must_rebuild = snapshot is None or flaw is not None
        disk.replace_file(layout.abort, b"")
        tail.sync_segments(store.log, store.log.start if must_rebuild else _end_of(snapshot), self._limit)
        if must_rebuild:
            self._start_afresh(flaw)
        if snapshot is not None:
            self._restore(snapshot, must_rebuild)
        start = max(_end_of(snapshot), store.log.start)
        if known_end is not None:
            self._synced_end = known_end
        scanner = Scanner(store.log, start, self._limit if known_end is None else known_end, self._synced_end)
        replay = self._replay(scanner, self._state.replay)
        replay.keep_last_offsets()
        count = replay.record_count
        if not was_clean:
            tail.write_again(store.log, self._synced_end, scanner.offset)
        is_known_empty = was_clean and not must_rebuild and count == 0
        what = "a torn write" if known_end is None else "the log's end"
        tail.cut(store.log, scanner.offset, self._limit, is_known_empty, what)
        store.recovered_end = scanner.offset
        store.watermarks.report_durable(scanner.offset)
        if must_rebuild:
            if store.log.end > 0:
                self._checkpoints.save_now(store.log.end)
            disk.remove(layout.rebuild_request)
        if not was_clean and known_end is None:
            log.warning("recovered from an unclean stop: read %d records from the log", count)

    def _choose_snapshot(self) -> tuple[Snapshot | None, str | None]:
        """The snapshot, and why its queue and index files cannot be used, if they cannot."""
        unusable = []
        chosen = None
        for path, snapshot in read_snapshots(self._disk, self._layout):
            problem = "it is damaged" if snapshot is None else self._problem_with(snapshot)
            if problem is None:
                chosen = snapshot
                break
            log.warning("the snapshot %s is left unused, because %s", path, problem)
            unusable.append(path)
        if unusable:
            log.warning(
                "recovering from %s", "the last good snapshot and the log" if chosen else "the whole log"
            )
            self._disk.replace_file(self._layout.synced, seal_synced(self._synced_end))
            for path in unusable:
                self._disk.remove(path)
            self._disk.sync_folder(self._layout.snapshots)
        return chosen, None if chosen is None else self._flaw_in_files(chosen)

    def _problem_with(self, snapshot: Snapshot) -> str | None:
        if snapshot.log_end < self._store.log.start:
            return "the log that follows it has expired"
        for extent in snapshot.extents:
            if extent.kind == TIMERS and not is_unchanged(self._disk, self._layout, extent):
                return self._damaged(extent)
        return None

    def _flaw_in_files(self, snapshot: Snapshot) -> str | None:
        if self._disk.exists(self._layout.rebuild_request):
            return "a repair, or a broker that met a damaged file, has asked for it"
        budget = _CHECKED_BYTES
        with_slots = {extent.name for extent in snapshot.extents if extent.kind == SLOTS}
        for extent in sorted(snapshot.extents, key=lambda each: -each.last_log_offset):
            if extent.kind in (TIMERS, SLOTS) or extent.last_log_offset < self._store.log.start:
                continue
            is_read_now = extent.kind == INDEX and extent.name not in with_slots
            if is_read_now or extent.size <= budget:
                budget -= 0 if is_read_now else extent.size
                is_sound = is_unchanged(self._disk, self._layout, extent)
            else:
                self._unchecked.append(extent)
                is_sound = is_present(self._disk, self._layout, extent)
            if not is_sound:
                return self._damaged(extent)
        return None

    def _damaged(self, extent: Extent) -> str:
        return f"{self._layout.derived(extent.kind, extent.name)} is missing or damaged"

    def _start_afresh(self, flaw: str | None) -> None:
        """Remove the index files. Only ours go: an operator may have pointed a path at a shared folder."""
        disk, layout = self._disk, self._layout
        if flaw is not None:
            log.warning("rebuilding the queues and the key index from the log, because %s", flaw)
        disk.replace_file(layout.rebuild_request, b"")  # So that a rebuild which is cut short starts again.
        for topic in filter(is_stored_topic_name, disk.names(layout.queues)):
            remove_queue_files(disk, f"{layout.queues}/{topic}", 1)
        disk.sync_folder(layout.queues)
        self._remove_unknown_index_files()

    def _remove_unknown_index_files(self) -> None:
        kept = {file.name for file in self._store.index.files}
        for name in self._disk.names(self._layout.index):
            if len(name) == 17 and name.isdigit() and name not in kept:
                self._disk.remove(f"{self._layout.index}/{name}")

    def _restore(self, snapshot: Snapshot, must_rebuild: bool) -> None:
        store = self._store
        store.queues.restore_deletions(snapshot.deleted_before)
        store.schedule.restore(snapshot.timer_heap, snapshot.timer_runs, snapshot.next_timer_run)
        extents = store.queues.reader.extents
        for extent in snapshot.extents:
            if extent.kind == TIMERS or not must_rebuild:
                extents.put(extent)
        self._checkpoints.resume(snapshot)
        if must_rebuild:
            self._replay(Scanner(store.log, store.log.start, snapshot.log_end, snapshot.log_end), None)
            for topic, queue_id, _, end in snapshot.queues:
                store.skip_to(store.queues.get(topic, queue_id), end, snapshot.log_end - 1)
        else:
            for topic, queue_id, first, end in snapshot.queues:
                store.queues.restore(topic, queue_id, first, end)
            store.index.restore(snapshot.index, store.log.start)
            self._remove_unknown_index_files()
            for file in store.index.files:
                slots = extents.get(SLOTS, file.name)
                if slots is not None and file is not store.index.files[-1]:
                    self._unchecked.append(slots)
                elif slots is None or not is_unchanged(self._disk, self._layout, slots):
                    store.index.rebuild_slots(file)
            store.queues.reader.check_later(self._unchecked)
        store.last_store_time_ms = snapshot.last_store_time_ms
        store.damaged.unreplayed.update(snapshot.unreplayed)
        store.damaged.update(snapshot.unreplayed)
        self._state.restore(snapshot.owner)

    def _replay(self, scanner: Scanner, on_internal: OnInternal | None) -> Replay:
        start = scanner.offset
        replay = Replay(self._store, scanner, on_internal)
        while replay.step():
            self._progress(scanner.offset - start, max(self._synced_end, scanner.offset) - start)
            if self._store.unsaved_entries > MAX_UNSAVED_ENTRIES // 2:
                self._checkpoints.save_files()
        return replay


def _end_of(snapshot: Snapshot | None) -> int:
    return 0 if snapshot is None else snapshot.log_end
