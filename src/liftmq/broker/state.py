"""How state follows from the log: applying changes, snapshots, and restating ahead of retention."""

from dataclasses import dataclass

import msgspec

from liftmq.broker import journal
from liftmq.broker.epochs import Epochs
from liftmq.broker.groups import Groups
from liftmq.broker.growths import Growths
from liftmq.broker.journal import Journal
from liftmq.broker.lease_outcomes import LeaseOutcomes
from liftmq.broker.leases import Leases
from liftmq.broker.locks import Locks
from liftmq.broker.offsets import Offsets
from liftmq.broker.parked_state import TimersState
from liftmq.broker.pop_waits import PopWaits
from liftmq.broker.request_modes import RequestModes
from liftmq.broker.timers import TIMER_TOPIC, Timers
from liftmq.broker.topics import Topics
from liftmq.broker.transactions import HALF_TOPIC, HalfState, Transactions
from liftmq.protocol.codes import SysFlag
from liftmq.protocol.record import Record
from liftmq.store.identity import Identity
from liftmq.store.queues import Queue
from liftmq.store.store import Store


class _State(msgspec.Struct):
    changes: list[journal.Change]
    halves: list[HalfState]
    timers_carried_through: int
    timers_superseded: int
    timers: TimersState | None = None


@dataclass
class StateMachine:
    """The store's `Owner`. A live broker, recovery and a slave all change state through it."""

    store: Store
    identity: Identity
    changes: Journal
    epochs: Epochs
    topics: Topics
    growths: Growths
    groups: Groups
    offsets: Offsets
    locks: Locks
    leases: Leases
    lease_outcomes: LeaseOutcomes
    pop_waits: PopWaits
    request_modes: RequestModes
    timers: Timers
    transactions: Transactions

    def apply(self, change: journal.Change) -> None:
        match change:
            case journal.LeaseChangeBase():
                self.leases.apply(change)
            case journal.OffsetSet():
                self.offsets.apply(change)
                if change.is_reset:
                    self.leases.apply_reset(change)
                    self.pop_waits.wake_topic(change.topic)
            case journal.RequestModeSet():
                self.request_modes.apply(change)
            case journal.TopicSet():
                self.topics.apply_set(change)
            case journal.TopicDeleted(name, at):
                self.topics.apply_deleted(name, at)
                self.offsets.drop_topic(name)
                self.locks.drop_topic(name)
                self.growths.forget(name)
                self.leases.drop_topic(name)
                self.request_modes.drop_topic(name)
                self.timers.drop_topic(name)
                self.transactions.drop_topic()
                self.pop_waits.wake_topic(name)
            case journal.QueueReached(topic, queue_id, end):
                queue = self.store.queues.get(topic, queue_id)
                if queue.end == 0:
                    queue.start_at(end)
            case journal.GroupSet():
                self.groups.apply_set(change)
            case journal.GroupDeleted(name, with_offsets):
                self.groups.table.pop(name, None)
                self.request_modes.drop_group(name)
                if with_offsets:
                    self.offsets.drop_group(name)
                    self.leases.drop_group(name)
            case journal.LockSet():
                self.locks.apply(change)
            case journal.HalfChecked():
                self.transactions.apply_checked(change)
            case journal.GrowthSet():
                self.growths.apply(change)
            case journal.GrowthForgotten(topic, growth_id):
                self.growths.forget(topic, growth_id)
            case journal.EpochBegan():
                self.epochs.apply(change)

    def _journalled_state(self) -> list[journal.Change]:
        return [
            *self.epochs.state(),
            *self.topics.state(),
            *self.growths.state(),
            *self.groups.state(),
            *self.offsets.state(),
            *self.locks.state(),
            *self.leases.state(),
            *self.request_modes.state(),
        ]

    def snapshot(self) -> bytes:
        state = _State(
            self._journalled_state(),
            self.transactions.state(),
            self.timers.carried_through,
            self.timers.superseded,
            self.timers.state(),
        )
        return msgspec.msgpack.encode(state)

    def restore(self, snapshot: bytes) -> None:
        state = msgspec.msgpack.decode(snapshot, type=_State)
        for change in state.changes:
            self.apply(change)
        self.transactions.restore(state.halves)
        self.timers.restore(
            state.timers or TimersState(state.timers_carried_through, state.timers_superseded)
        )

    def replay(self, record: Record) -> None:
        if record.topic == journal.JOURNAL_TOPIC:
            self.changes.replay(record)
            return
        concerns_half = record.topic == HALF_TOPIC or record.sys_flag & SysFlag.COMMIT != 0
        if concerns_half:
            self.transactions.replay(record)
        if record.topic == TIMER_TOPIC or not concerns_half:
            self.timers.replay(record)

    def expired(self, queue: Queue) -> None:
        self.lease_outcomes.report_overtaken(queue)
        self.offsets.report_overtaken(queue)

    def carry_on(self, before: int) -> bool:
        return (
            self.lease_outcomes.preserve(before)
            and self.timers.preserve(before)
            and self.transactions.preserve(before)
        )

    def restate(self) -> None:
        ends = [
            journal.QueueReached(topic, queue_id, end)
            for topic, queue_id, _, end in self.store.queues.bounds()
            if topic != journal.JOURNAL_TOPIC
        ]
        self.changes.restate([journal.StoreIdentified(self.identity), *self._journalled_state(), *ends])
