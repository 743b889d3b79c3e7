"""Removes whole log segments, oldest first, and then the queue and index files that named only them."""

import contextlib
import logging
import time
from collections.abc import Sequence

from liftmq.clock import Clock, Every
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.io.layout import ENTRY_SIZE, numbered, numbers_in
from liftmq.store.io.rows import Steps
from liftmq.store.io.workers import Job, Worker
from liftmq.store.lifecycle.ages import SegmentAges
from liftmq.store.lifecycle.checkpoints import Checkpoints
from liftmq.store.lifecycle.state_machine import StateMachine
from liftmq.store.store import Store

_HOUR = 3_600_000
_SEGMENTS_PER_ROUND = 10
_FOLDERS_PER_JOB = 1000

log = logging.getLogger(__name__)


class Retention:
    """A round picks a new start for the log, has its owner append again what is still needed of the log
    before it, waits until that is safe, removes the segments, and sweeps the queues. Each part takes a little
    of each turn, and what fails is tried again.
    """

    def __init__(
        self,
        store: Store,
        owner: StateMachine,
        settings: BrokerSettings,
        checkpoints: Checkpoints,
        ages: SegmentAges,
        worker: Worker,
        clock: Clock,
    ) -> None:
        self._store = store
        self._owner = owner
        self._settings = settings
        self._checkpoints = checkpoints
        self._ages = ages
        self._disk = store.log.disk
        self._worker = worker
        self._clock = clock
        self._round = Every(settings.clean_resource_interval, clock.now_ms())
        self._target = 0  # The log before this offset is on its way out.
        self._preserved_at: int | None = None
        self._is_restating = False
        self._is_restated = False
        self._sweep: Steps | None = None
        self._unremoved_index_files: list[str] = []
        self._is_removing = False
        self._owes_restatement = False
        self._owes_removal = False
        self._followed = (0, 0)

    def follow(self, master_start: int, master_end: int) -> None:
        """A slave removes what its master has, once it holds all that the master copied on beforehand."""
        if self._followed[0] <= self._store.log.start:
            self._followed = master_start, master_end

    def step(self, used_percent: float) -> bool:
        """Do a little of the work. True if more is waiting."""
        commit_log = self._store.log
        if self._is_removing:
            return False
        if self._sweep is not None:
            return self._go_on_sweeping(self._sweep)
        if not self._store.accepts_writes:
            start, needed = self._followed
            if start > commit_log.start and self._checkpoints.log_end >= needed:
                self._target = start
                self._remove_segments()
            elif self._owes_removal and self._round.due(self._clock.now_ms()):
                self._remove_files()
        elif self._target <= commit_log.start:
            return self._begin_round(used_percent)
        elif self._preserved_at is None:
            return self._preserve()
        elif commit_log.flushed < self._preserved_at:
            commit_log.flush()
        elif self._store.watermarks.replicated_offset >= self._preserved_at:
            self._remove_segments()
        return False

    def _begin_round(self, used_percent: float) -> bool:
        start = self._store.log.start
        if not self._is_restating and not self._round.due(self._clock.now_ms()):
            return False
        if self._owes_restatement and self._go_on_restating(start):
            return True
        if self._owes_removal:
            self._remove_files()
        self._target = self._expired_end(used_percent)
        return self._target > start

    def _preserve(self) -> bool:
        commit_log = self._store.log
        if not self._is_restating:
            try:
                if not self._owner.rewrite_pending(self._target):
                    return True
            except Refusal:
                # The log takes nothing just now, and has said why. Freeing one segment may mend that.
                self._target = commit_log.start + commit_log.segment_size
                commit_log.allocator.retry(whatever_is_left=True)
                return False
        if not self._is_restated:
            took_turns = self._is_restating
            if self._go_on_restating(self._target):
                return True
            if self._owes_restatement and self._checkpoints.log_end < self._target:
                commit_log.allocator.retry(whatever_is_left=True)
                return False
            self._is_restated = True
            if took_turns:  # Old messages may have been leased meanwhile, so carry on once more.
                return True
        self._preserved_at = commit_log.end
        return True

    def _go_on_restating(self, before: int) -> bool:
        """True if there is more. On a full disk it waits, and the snapshot alone holds what is removed."""
        self._owes_restatement, self._is_restating = True, False
        with contextlib.suppress(Refusal):
            self._is_restating = self._owes_restatement = not self._owner.rewrite_state(before)
        return self._is_restating

    def _expired_end(self, used_percent: float) -> int:
        settings, commit_log = self._settings, self._store.log
        now = self._clock.now_ms()
        # The newest segment stays, and so does the one before it until the newest holds a record.
        limit = min(
            commit_log.base_of(max(commit_log.written - 1, 0)),
            commit_log.start + _SEGMENTS_PER_ROUND * commit_log.segment_size,
        )
        end = commit_log.start
        is_time = time.localtime(now // 1000).tm_hour in settings.delete_when
        must_force = (
            settings.clean_file_forcibly_enable and used_percent > settings.disk_space_clean_forcibly_ratio
        )
        if is_time or must_force or used_percent > settings.disk_max_used_space_ratio:
            end = self._ages.expired_end(limit, settings.file_reserved_time * _HOUR)
        if must_force and end == commit_log.start < limit:
            log.warning(
                "the disk is %.0f%% full: removing unexpired messages (cleanFileForciblyEnable)", used_percent
            )
            return end + commit_log.segment_size
        return end

    def _remove_segments(self) -> None:
        store = self._store
        store.log.start = store.queues.reader.log_start = self._target
        self._preserved_at, self._is_restating, self._is_restated = None, False, False
        self._unremoved_index_files += store.index.forget_before(self._target)
        log.info("removing the log before offset %d", self._target)
        self._remove_files()

    def _remove_files(self) -> None:
        disk, folder, start = self._disk, self._store.log.folder, self._store.log.start
        views = self._store.log.take_views_before(start)
        index_files = self._unremoved_index_files

        def job() -> None:
            for view in views:  # Unmapping a gigabyte takes long.
                view.close()
            # In order and synced, so that the log never has a gap. It also takes what an earlier job left.
            for base in numbers_in(disk, folder):
                if base < start:
                    disk.remove(numbered(folder, base))
                    disk.sync_folder(folder)
            self._checkpoints.removed_before = start
            while index_files:
                disk.remove(index_files[0])
                del index_files[0]

        self._owes_removal = False
        self._sweep = self._sweep_queues()
        self._submit(job)

    def _go_on_sweeping(self, sweep: Steps) -> bool:
        self._sweep = None  # An error ends it.
        for _ in sweep:
            if self._is_removing or self._store.budget.is_spent():
                self._sweep = sweep
                return not self._is_removing
        return False

    def _sweep_queues(self) -> Steps:
        """Only those that had a message in the log that has gone."""
        start, file_size = self._store.log.start, self._store.queues.file_size
        limits: list[tuple[ConsumeQueue, int]] = []
        for queue in self._store.queues.rows.matching(lambda each: each.swept_until < start):
            if queue is not None and not queue.is_dropped:
                yield from self._sweep_queue(queue)
                # The file with the last saved entry stays: Apache's broker learns the next offset from it.
                limit = min(queue.known_first, queue.unsaved.saved - 1) * ENTRY_SIZE - file_size
                if limit >= 0:
                    limits.append((queue, limit))
            if len(limits) >= _FOLDERS_PER_JOB:
                self._remove_queue_files(limits)
                limits = []
            yield
        if limits:
            self._remove_queue_files(limits)

    def _sweep_queue(self, queue: ConsumeQueue) -> Steps:
        try:
            first = queue.first
            yield from self._owner.expired(queue)
            if first < queue.unsaved.saved or queue.unsaved.saved == queue.end:  # Else files are yet to come.
                queue.swept_until = queue.entry(first)[0] if first < queue.end else self._store.log.end
        except (OSError, Refusal) as error:
            if not self._owes_removal:
                log.error(
                    "cannot see what has expired in queue %s, and will try again: %s", queue.name, error
                )
            self._owes_removal = True

    def _remove_queue_files(self, limits: list[tuple[ConsumeQueue, int]]) -> None:
        def job() -> None:
            while limits:
                queue, limit = limits[-1]
                # A new topic of the same name may have files here by now.
                for number in () if queue.is_dropped else numbers_in(self._disk, queue.folder):
                    if number <= limit:
                        self._disk.remove(numbered(queue.folder, number))
                limits.pop()

        self._submit(job, limits)

    def _submit(self, job: Job, left: Sequence[tuple[ConsumeQueue, int]] = ()) -> None:
        def done(error: OSError | None) -> None:
            self._is_removing = False
            self._store.queues.reader.close()
            for queue, _ in left:
                queue.swept_until = 0
            if error is not None:
                self._owes_removal = True
                log.error("cannot remove expired files, and will try again: %s", error)

        self._is_removing = True
        self._worker.submit(job, done)
