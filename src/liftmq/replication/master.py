"""The master's side, with no sockets: hands out the log, and tells the store how far its slaves have it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from liftmq.broker.broker import Broker
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.replication.wire import MAX_READ, LogBatch, Offer
from liftmq.store.log.scanner import Damage, Scanner
from liftmq.store.log.segments import BLANK_SIZE
from liftmq.store.store import END_OF_TIME
from liftmq.store.watermarks import NO_LIMIT

MAX_SLAVES = 31
HEARTBEAT_MS = 200
# A slave that lags by less than this many milliseconds is waited for, so that it can enter the in-sync set.
_NEAR = 500
_NEVER = -END_OF_TIME

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class SlaveProgress:
    """One connection of a slave. `name` is its replica id under failover, and otherwise its address."""

    name: str
    address: str
    link_address: str
    # It is caught up as of `marked_at` once it has the log up to `mark`.
    mark: int
    marked_at: int
    caught_up_at: int = _NEVER
    acked: int = -1
    wants: int = 0
    deadline: int = 0
    answer: Callable[[LogBatch | Refusal], None] | None = None


class MasterSide:
    """Under failover it waits for the slaves that `require` names, and otherwise as brokerRole says."""

    def __init__(self, broker: Broker) -> None:
        settings = broker.settings
        self.slaves: dict[str, SlaveProgress] = {}
        self.required: frozenset[str] = frozenset()
        self.on_change: Callable[[], None] | None = None
        self._broker = broker
        self._store = broker.store
        self._clock = broker.clock
        self._timeout = settings.slave_timeout
        self._is_failover = bool(settings.etcd_endpoints)
        self._needed = settings.in_sync_replicas - 1 if settings.broker_role == "SYNC_MASTER" else 0
        self._waits_since: dict[str, int] = {}  # When each required slave was last known to be caught up.
        self._closed_for: str | None = None
        self._invited: list[SlaveProgress] = []
        self._unstuck_at = self._heard_at = self._disk_moved_at = self._clock.monotonic_ms()
        self._durable = 0
        if self._is_failover:
            broker.ack_policy.replica_timeout_status = Status.SYSTEM_ERROR
        elif self._needed > 0:
            broker.ack_policy.copied_offset = 0

    def join(self, name: str, address: str, link_address: str) -> tuple[SlaveProgress, Offer]:
        if name not in self.slaves and len(self.slaves) >= MAX_SLAVES:
            raise Refusal(Status.ILLEGAL_OPERATION, f"a master has at most {MAX_SLAVES} slaves")
        store, broker = self._store, self._broker
        if self._is_failover and store.watermarks.durable_offset <= broker.epochs.current_start:
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, "the master has yet to sync the start of its epoch")
        slave = self.slaves[name] = SlaveProgress(
            name, address, link_address, store.watermarks.durable_offset, self._clock.monotonic_ms()
        )
        epochs = broker.epochs.history(), broker.epochs.doubtful()
        return slave, Offer(
            broker.lifecycle.identity,
            store.log.start,
            store.watermarks.durable_offset,
            *epochs,
            self._is_failover,
        )

    def leave(self, slave: SlaveProgress) -> None:
        if self.slaves.get(slave.name) is slave:
            del self.slaves[slave.name]
            if slave.acked >= 0:
                log.warning("the slave at %s has gone", slave.address)
                self._waits_since.pop(slave.name, None)
            self.update_watermark()
            if self.on_change is not None:
                self.on_change()

    def fetch(
        self, slave: SlaveProgress, offset: int, acked: int, answer: Callable[[LogBatch | Refusal], None]
    ) -> None:
        """It is answered at the end of a turn in which there is news, or after a heartbeat's time."""
        if (
            not self._store.log.start <= offset <= self._store.watermarks.durable_offset
            or slave.answer is not None
        ):
            raise Refusal(
                Status.ILLEGAL_OPERATION, f"the master cannot go on from offset {offset}: join again"
            )
        if slave.acked < 0:
            log.info("the slave at %s follows from log offset %d", slave.address, offset)
        self.confirm(slave, min(acked, offset))
        slave.wants, slave.answer, slave.deadline = offset, answer, self._clock.monotonic_ms() + HEARTBEAT_MS

    def confirm(self, slave: SlaveProgress, acked: int) -> None:
        durable_offset, now = self._store.watermarks.durable_offset, self._clock.monotonic_ms()
        if self.slaves.get(slave.name) is not slave or not 0 <= acked <= durable_offset:
            raise Refusal(Status.ILLEGAL_OPERATION, f"the master cannot count offset {acked}: join again")
        slave.acked, self._heard_at = max(slave.acked, acked), now
        if acked >= slave.mark:
            slave.caught_up_at = now if acked == durable_offset else slave.marked_at
            slave.mark, slave.marked_at = durable_offset, now
            if slave.name in self.required:
                self._waits_since[slave.name] = slave.caught_up_at
        self.update_watermark()

    def keeping_up(self) -> list[SlaveProgress]:
        since = self._clock.monotonic_ms() - self._timeout
        return [slave for slave in self.slaves.values() if slave.caught_up_at >= since]

    def in_sync(self) -> list[SlaveProgress]:
        if self._is_failover:
            return [slave for slave in self.slaves.values() if slave.name in self.required]
        return self.keeping_up()

    def require(self, names: frozenset[str]) -> None:
        """Wait for these from now on. One that is new gets slaveTimeout to show itself."""
        now = self._clock.monotonic_ms()
        self._waits_since = {name: at for name, at in self._waits_since.items() if name in names}
        self._waits_since |= dict.fromkeys(names - self.required, now)
        self.required = names
        self.update_watermark()

    def laggards(self, patience: int) -> set[str]:
        """Required slaves that have left, or have not been caught up for so long."""
        since = self._clock.monotonic_ms() - patience
        return {name for name in self.required if self._waits_since.get(name, _NEVER) < since}

    def entrants(self) -> set[str]:
        """Slaves that are not required, and hold all that has been acknowledged."""
        floor = max(self._store.high_watermark, self._broker.epochs.current_start)
        return {each.name for each in self.keeping_up() if each.acked >= floor} - self.required

    def invite(self) -> None:
        """Wait for the other slaves too while they are near: under load, none would ever be level."""
        self._invited = [slave for slave in self.slaves.values() if slave.name not in self.required]
        self.update_watermark()

    def step_down_reason(self) -> str | None:
        """Why another master might do better."""
        now = self._clock.monotonic_ms()
        if now - self._disk_moved_at > self._broker.settings.sync_flush_timeout:
            return "its disk takes no writes"
        return "no slave can reach it" if self.required and now - self._heard_at > 2 * self._timeout else None

    def close_for(self, reason: str | None) -> None:
        """Refuse writes, so that the slaves can reach the log's end. None takes them again."""
        self._closed_for = reason
        self.update_watermark()

    @property
    def is_open(self) -> bool:
        return self._closed_for is None

    def problem(self) -> str | None:
        if not self._is_failover and len(self.keeping_up()) < self._needed:
            return "too few slaves are keeping up, so sends get no success"
        return self._store.write_refusal

    def update_watermark(self) -> None:
        """Call it each tick too, since time alone makes a slave a laggard."""
        if self._is_failover:
            self._reckon_required()
        else:
            self._broker.role.pause(self._closed_for)
            if self._needed > 0:
                self._reckon_any()

    def _reckon_required(self) -> None:
        store, least = self._store, self._broker.settings.min_in_sync_replicas
        is_too_few = len(self.required) + 1 < least
        acks = [self.slaves[name].acked if name in self.slaves else 0 for name in self.required]
        now = self._clock.monotonic_ms()
        for slave in self._invited:
            if now - slave.caught_up_at < _NEAR and self.slaves.get(slave.name) is slave:
                acks.append(slave.acked)
        if (
            store.watermarks.durable_offset == store.log.end
            or store.watermarks.durable_offset > self._durable
        ):
            self._durable, self._disk_moved_at = store.watermarks.durable_offset, now
        store.watermarks.report_replicated(0 if is_too_few else min(acks, default=NO_LIMIT))
        # Nothing could be acknowledged, so a plain refusal serves a sender better than a doubtful wait.
        if is_too_few or (len(self.required) < least and self.laggards(self._timeout)):
            self._broker.role.pause(f"fewer than {least} replicas are in sync (minInSyncReplicas)")
        elif self._is_stuck():
            self._broker.role.pause("the master has lost a slave, and cannot reach etcd to go on without it")
        else:
            self._broker.role.pause(self._closed_for)

    def _is_stuck(self) -> bool:
        now = self._clock.monotonic_ms()
        if not self.laggards(self._timeout):
            self._unstuck_at = now
        return now - self._unstuck_at > self._timeout

    def _reckon_any(self) -> None:
        store, ack_policy, needed = self._store, self._broker.ack_policy, self._needed
        acks = sorted((slave.acked for slave in self.slaves.values()), reverse=True)
        if len(acks) >= needed:
            ack_policy.copied_offset = max(ack_policy.copied_offset, acks[needed - 1])
        is_accompanied = len(self.keeping_up()) >= needed
        store.watermarks.report_replicated(ack_policy.copied_offset if is_accompanied else NO_LIMIT)
        is_stalled = sum(slave.caught_up_at != _NEVER for slave in self.slaves.values()) >= needed
        ack_policy.uncopied_status = Status.FLUSH_SLAVE_TIMEOUT if is_stalled else Status.SLAVE_NOT_AVAILABLE

    def on_committed(self) -> None:
        for slave in self.slaves.values():
            answer = slave.answer
            if answer is not None and (
                slave.wants < self._store.watermarks.durable_offset
                or slave.deadline <= self._clock.monotonic_ms()
            ):
                slave.answer = None
                try:
                    answer(self._batch_at(slave.wants))
                except OSError as error:
                    answer(Refusal(Status.SYSTEM_ERROR, f"the master cannot read its log: {error}"))

    def _batch_at(self, offset: int) -> LogBatch:
        """Only what is durable, so that a power cut under SYNC_FLUSH cannot leave a slave ahead."""
        store, commit_log = self._store, self._store.log
        segment_end = commit_log.base_of(offset) + commit_log.segment_size
        end, ends_segment = store.watermarks.durable_offset, False
        if end >= segment_end or end - offset > MAX_READ:
            end, ends_segment = self._whole_records(offset, min(end, segment_end))
        records = commit_log.read(offset, end - offset)
        return LogBatch(offset, records, ends_segment, commit_log.start, commit_log.end, store.high_watermark)

    def _whole_records(self, offset: int, limit: int) -> tuple[int, bool]:
        """Where about MAX_READ bytes of records end, and whether their segment's blank comes next."""
        scanner = Scanner(self._store.log, offset, limit, limit)
        end = offset
        while end - offset < MAX_READ:
            found = scanner.next()
            if found is None:
                return end, limit % self._store.log.segment_size == 0
            if isinstance(found, Damage):
                self._store.damaged.report(found.offset, found.size)
                if scanner.offset % self._store.log.segment_size == 0:  # It takes in the blank.
                    return scanner.offset - BLANK_SIZE, True
            end = scanner.offset
        return end, False
