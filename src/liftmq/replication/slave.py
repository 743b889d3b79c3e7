"""The slave's side, with no sockets: whether it may follow a master, and taking in that master's log."""

import itertools
import logging
from collections.abc import Callable

from liftmq.broker.broker import Broker
from liftmq.broker.core.epochs import common_end
from liftmq.errors import LiftmqError
from liftmq.protocol.errors import MalformedError
from liftmq.replication.wire import MAX_LOCAL_OFFSETS, LocalOffset, LogBatch, Offer
from liftmq.store.lifecycle.replay import Replay
from liftmq.store.lifecycle.rewind import Rewind, StartEmpty, Truncate
from liftmq.store.log.scanner import Scanner

# A record ends with its checksum, which covers its time and place, so equal ends mean equal logs.
_TAIL = 128
_STEP = 1024 * 1024
_REMEDY = "Make this broker the master, or move its store aside and start it empty"

log = logging.getLogger(__name__)


class DivergedError(LiftmqError):
    """Following would destroy what may be the only copy of acknowledged messages."""


class SlaveSide:
    def __init__(self, broker: Broker, commit: Callable[[], None]) -> None:
        # Whether it holds all that had been acknowledged when its master was last heard. None if unknown.
        self.is_caught_up: bool | None = None
        self.on_durable: Callable[[], None] | None = None
        self._acknowledged = 0
        self._masters_epoch = 0
        self._has_parted = False  # Remembered for when the master no longer has the bytes that showed it.
        self._broker = broker
        self._commit = commit
        self._store = store = broker.store
        self._is_failover = bool(broker.settings.etcd_endpoints)
        self._scanner = Scanner(store.log, store.log.end, store.log.end, store.log.end)
        self._replay = Replay(store, self._scanner, broker.state.replay, is_live=True)

    def acknowledge(self) -> int:
        """How much of the log to tell the master of: what is as safe as the flush mode promises."""
        self._acknowledged = self._store.watermarks.durable_offset
        return self._acknowledged

    def on_committed(self) -> None:
        if self.on_durable is not None and self._store.watermarks.durable_offset > self._acknowledged:
            self.on_durable()

    def local_offsets(self) -> list[LocalOffset]:
        """Some of what consumers have committed here, for the next fetch. A slave's log cannot keep it."""
        offsets, found = self._broker.offsets, []
        for cursor, replaced in list(itertools.islice(offsets.local.items(), MAX_LOCAL_OFFSETS)):
            topic = self._broker.topics.find(cursor.topic)
            if topic is None or not offsets.is_kept(cursor):
                del offsets.local[cursor]
                continue
            place = (cursor.group, cursor.topic, cursor.queue_id)
            found.append(LocalOffset(*place, cursor.committed, replaced, topic.born, cursor.reset_at))
        return found

    def handed_over(self, sent: list[LocalOffset]) -> None:
        offsets = self._broker.offsets
        for each in sent:
            cursor = offsets.find(each.group, each.topic, each.queue_id)
            if cursor is not None and cursor.committed == each.offset:
                offsets.local.pop(cursor, None)
            elif cursor is not None and cursor in offsets.local:
                offsets.local[cursor] = each.offset

    def tail(self) -> tuple[int, bytes]:
        """The log's last bytes, before any zeros that fill a closed segment, and their offset."""
        commit_log = self._store.log
        end, floor = commit_log.end, max(commit_log.start, commit_log.base_of(commit_log.end - 1))
        while end > floor and commit_log.end % commit_log.segment_size == 0:
            start = max(floor, end - _STEP)
            end = start + len(commit_log.read_unmapped(start, end - start).rstrip(b"\0"))
            if end > start:
                break
        start = max(floor, end - _TAIL)
        return start, commit_log.read(start, end - start)

    def compare(self, offer: Offer, masters_tail: bytes) -> Rewind | None:
        """What must be done before it can follow. `masters_tail` is what the master has where `tail` is."""
        try:
            rewind = self._rewind_for(offer, masters_tail)
        except DivergedError as error:
            self._store.read_refusal = str(error)
            raise
        self._store.read_refusal, self._has_parted = None, False
        self._masters_epoch = offer.history[-1][0]
        return rewind

    def _rewind_for(self, offer: Offer, masters_tail: bytes) -> Rewind | None:
        commit_log, identity = self._store.log, self._broker.lifecycle.identity
        if offer.is_failover != self._is_failover:
            raise DivergedError("etcdEndpoints is set on only one of this broker and its master")
        if commit_log.end == commit_log.start:
            is_ready = identity == offer.identity and commit_log.start == offer.start
            return None if is_ready else StartEmpty(offer.identity, offer.start)
        if identity != offer.identity:
            raise DivergedError(f"this broker's log is of another store than its master's. {_REMEDY}")
        tail_start, tail = self.tail()
        if commit_log.end <= offer.end and tail == masters_tail:
            return None if commit_log.end >= offer.start else self._afresh(offer)
        if not masters_tail and offer.start <= tail_start and commit_log.end <= offer.end:
            raise LiftmqError("the master removed a segment while the logs were being compared")
        epochs = self._broker.epochs
        agreed = common_end(epochs.history(), commit_log.end, offer.history, offer.end)
        # A copy that began in mid-log learns of the epochs only where the master restated them.
        is_blind = self._is_failover and epochs.current == 0 and agreed < commit_log.start
        if tail_start < offer.start and (agreed == commit_log.end or is_blind) and not self._has_parted:
            return None if commit_log.end >= offer.start else self._afresh(offer)
        if (
            not self._is_superseded(offer, agreed)
            or not self._store.watermarks.replicated_offset <= agreed < commit_log.end
        ):
            self._has_parted = True
            raise DivergedError(
                f"this broker's log, which ends at offset {commit_log.end}, has records that its master's "
                f"lacks. {_REMEDY}"
            )
        if commit_log.end < offer.start:
            return self._afresh(offer)
        if agreed <= commit_log.start:
            return StartEmpty(offer.identity, offer.start)
        log.warning(
            "cutting the log back from offset %d to %d: what follows was never acknowledged",
            commit_log.end,
            agreed,
        )
        return Truncate(agreed)

    def _is_superseded(self, offer: Offer, agreed: int) -> bool:
        """Only a later master that had all that was acknowledged proves that the rest of this log was not."""
        epochs = self._broker.epochs
        known = set(epochs.history())
        for epoch, at in offer.history:
            if at >= agreed and (epoch, at) not in known:
                if epoch in offer.doubtful:
                    return False
                if epoch > epochs.current:
                    return self._is_failover
        return False

    def _afresh(self, offer: Offer) -> Rewind:
        log.warning("all of this log has expired on the master: starting afresh at offset %d", offer.start)
        return StartEmpty(offer.identity, offer.start)

    def take(self, batch: LogBatch) -> None:
        store, commit_log = self._store, self._store.log
        if batch.offset != commit_log.end or not commit_log.has_room_for(len(batch.records)):
            raise MalformedError(f"a batch for offset {batch.offset} does not fit this log")
        if batch.records or batch.ends_segment:
            try:
                store.append_copy(batch.records, batch.ends_segment)
            finally:
                self._apply(batch)
        if self._is_failover:
            replicated = min(batch.confirmed, commit_log.end)
            store.watermarks.report_replicated(max(replicated, store.watermarks.replicated_offset))
        # A new master does not know how much of the log before its epoch was acknowledged.
        is_in_epoch = self._broker.epochs.current >= self._masters_epoch
        self.is_caught_up = commit_log.end >= batch.confirmed and (is_in_epoch or None)
        self._broker.lifecycle.follow_retention(batch.master_start, batch.master_end)
        self._commit()

    def _apply(self, batch: LogBatch) -> None:
        commit_log = self._store.log
        self._scanner.extend(batch.offset, batch.records, commit_log.end)
        try:
            while self._replay.step():
                pass
        except Exception as error:
            # The state is now behind the log, so nothing more may be saved or confirmed.
            commit_log.sync_problem = (
                f"cannot apply the master's log ({error}): upgrade or restart this broker"
            )
            raise MalformedError(commit_log.sync_problem) from error
