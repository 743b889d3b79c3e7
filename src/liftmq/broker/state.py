"""How state follows from the log: applying changes, snapshots, and restating ahead of retention."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import msgspec

from liftmq.broker.consume.long_polling import Wakeups
from liftmq.broker.consume.pop.packing import packed_state_of
from liftmq.broker.consume.pop.retention import PopRetention
from liftmq.broker.consume.pop.state import PopState
from liftmq.broker.core import journal
from liftmq.broker.core.epochs import Epochs
from liftmq.broker.core.journal import Change, GroupQueue, Journal
from liftmq.broker.deferred.snapshot_state import HalfState, TimersState
from liftmq.broker.deferred.timers import TIMER_TOPIC, Timers
from liftmq.broker.deferred.transactions import HALF_TOPIC, Transactions
from liftmq.broker.growth.growths import Growths
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.locks import QueueLocks
from liftmq.broker.metadata.offsets import ConsumerOffsets, Cursor
from liftmq.broker.metadata.request_modes import RequestModes
from liftmq.broker.metadata.topics import Topics
from liftmq.broker.state_tables import (
    HalfRows,
    Table,
    encode_captured,
    encode_row,
    keys_naming,
    rewrite_table,
)
from liftmq.protocol.codes import SysFlag
from liftmq.protocol.message.record import Record
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.io.identity import Identity
from liftmq.store.io.rows import Part, Steps, as_array, spliced
from liftmq.store.store import END_OF_TIME, Store


class _State(msgspec.Struct):
    changes: list[journal.Change]
    halves: list[HalfState]
    timers_carried_through: int
    timers_superseded: int
    timers: TimersState | None = None


@dataclass
class BrokerState:
    """The store's `Owner`. A live broker, recovery and a slave all change state through it.

    A snapshot is encoded over many turns, so a row in it may be newer than its log offset. That does no harm
    where each change states the row whole. A lease book's changes do not, so it is encoded before the next.
    """

    store: Store
    identity: Identity
    changes: Journal
    epochs: Epochs
    topics: Topics
    growths: Growths
    groups: Groups
    offsets: ConsumerOffsets
    locks: QueueLocks
    pop_state: PopState
    pop_retention: PopRetention
    wakeups: Wakeups
    request_modes: RequestModes
    timers: Timers
    transactions: Transactions

    def __post_init__(self) -> None:
        rows = self.changes.rows
        self._books = Table(rows.pop_queues, lambda place: packed_state_of(self.pop_state, *place))
        self._growths = Table(rows.growths, lambda key: _some(self.growths.find(*key)), rows_per_step=1)
        self._offsets = Table(rows.offsets, lambda place: _some(self.offsets.state_of(*place)))
        self._locks = Table(rows.locks, lambda place: _some(self.locks.state_of(*place)))
        self._modes = Table(rows.modes, lambda key: _some(self.request_modes.state_of(*key)))
        # In the order in which they are restored. The books follow, since they need their offsets.
        self._tables = [
            Table(rows.epochs, lambda epoch: _some(self.epochs.state_of(epoch))),
            Table(rows.topics, lambda name: _some(self.topics.state_of(name))),
            self._growths,
            Table(rows.groups, lambda name: _some(self.groups.state_of(name))),
            self._offsets,
            self._locks,
            self._modes,
        ]
        self._halves = HalfRows()
        self._has_captured_books = False
        self._carrying_parked_before: int | None = None
        self._restating: tuple[int, Steps] | None = None

    def apply(self, change: journal.Change) -> None:
        match change:
            case journal.PopChangeBase():
                if self._has_captured_books:
                    self._encode_book_if_captured((change.group, change.topic, change.queue_id))
                self.pop_state.apply(change)
            case journal.OffsetSet():
                self.offsets.apply(change)
                if change.is_reset:
                    self.pop_state.apply_reset(change)
                    self.wakeups.wake_pops(change.topic)
            case journal.RequestModeSet():
                self.request_modes.apply(change)
            case journal.TopicSet():
                self.topics.apply_set(change)
            case journal.TopicDeleted(name, at):
                self.topics.apply_deleted(name, at)
                self.offsets.drop_topic(name)
                self.locks.drop_topic(name)
                self.growths.forget(name)
                self.pop_state.drop_topic(name)
                self.request_modes.drop_topic(name)
                self.timers.drop_topic(name)
                self.transactions.drop_topic()
                self.wakeups.wake_pops(name)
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
                    self.pop_state.drop_group(name)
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

    def capture(self) -> Generator[None, None, list[Part]]:
        rows, timers = self.changes.rows, self.timers
        for table in (*self._tables, self._books):
            table.rows.capture()
        self._has_captured_books = True
        deleted, rows.deleted_names = rows.deleted_names, set()
        closed, rows.names_of_closed_books = rows.names_of_closed_books, set()
        steps = [
            self._encode_books(closed),
            self._capture_offsets(self.offsets.take_changed()),
            self._capture_naming(deleted),
            *map(encode_captured, self._tables),
            self._halves.update(self.transactions, self.transactions.take_changed()),
        ]
        small = _State(
            self.pop_state.clock_state(), [], timers.rewritten_through, timers.superseded, timers.state()
        )
        return self._encode(steps, small)

    def _encode(self, steps: list[Steps], small: _State) -> Generator[None, None, list[Part]]:
        for each in steps:
            yield from each
        changes = as_array(*(table.rows for table in (*self._tables, self._books)), also=small.changes)
        return spliced(small, changes=changes, halves=as_array(self._halves))

    def _encode_books(self, names_of_closed: set[str]) -> Steps:
        rows = self._books.rows
        for place in rows.captured():
            self._encode_book_if_captured(place)
            yield
        self._has_captured_books = False
        for place in keys_naming(rows, names_of_closed):
            if place is not None and self.pop_state.pop_queue(*place) is None:
                self._encode_book(place)
            yield

    def _encode_book_if_captured(self, place: GroupQueue) -> None:
        if self._books.rows.is_captured(place):
            self._encode_book(place)

    def _encode_book(self, place: GroupQueue) -> None:
        encode_row(self._books, place)
        if place[2] >= 0:  # A book moves its group's offset, with no record of that.
            self._offsets.rows.add_captured(place)
            if self.pop_state.pop_queue(*place) is None:
                self._offsets.rows.note_stated(place, 0)

    def _capture_offsets(self, changed: dict[Cursor, None]) -> Steps:
        """Those that have changed ahead of the log."""
        for cursor in changed:
            self._offsets.rows.add_captured((cursor.group, cursor.topic, cursor.queue_id))
            yield

    def _capture_naming(self, deleted: set[str]) -> Steps:
        for table in (self._growths, self._offsets, self._locks, self._modes):
            for key in keys_naming(table.rows, deleted):
                if key is not None:
                    table.rows.add_captured(key)
                yield

    def restore(self, snapshot: bytes) -> None:
        state = msgspec.msgpack.decode(snapshot, type=_State)
        self.changes.load(state.changes)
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

    def expired(self, queue: ConsumeQueue) -> Steps:
        yield from self.pop_retention.overtake(queue)
        self.offsets.report_overtaken(queue)

    def rewrite_pending(self, before: int) -> bool:
        """Leases go first, since they have copies among the timers. Each look at them passes every book."""
        is_resumed = self._carrying_parked_before == before
        if not is_resumed and not self.pop_retention.rewrite_pending(before):
            return False
        self._carrying_parked_before = before
        if not (self.timers.rewrite_pending(before) and self.transactions.rewrite_pending(before)):
            return False
        self._carrying_parked_before = None
        return not is_resumed  # Else old messages may have been leased meanwhile.

    def rewrite_state(self, before: int = END_OF_TIME) -> bool:
        under_way, self._restating = (
            self._restating,
            None,
        )  # After a refusal it starts again, with less to do.
        steps = under_way[1] if under_way and under_way[0] == before else self._restate_all(before)
        while not self.store.budget.is_spent():
            if next(steps, True):
                return True
        self._restating = before, steps
        return False

    def _restate_all(self, before: int) -> Steps:
        self.changes.rewrite([journal.StoreIdentified(self.identity), *self.pop_state.clock_state()])
        offsets = self._offsets._replace(state_of=self._offset_with_books)
        for table in (
            *(offsets if each is self._offsets else each for each in self._tables),
            self._books._replace(state_of=self._book_with_offset),
            Table(self.store.queues.rows, _queue_end),
        ):
            yield from rewrite_table(self.store, self.changes, table, before)

    def _offset_with_books(self, place: GroupQueue) -> Iterator[Change]:
        """Whoever replays a reset closes the queue's books, so any that were opened since must follow."""
        change = self.offsets.state_of(*place)
        if change is not None:
            yield change
            queue = self.store.queues.find(change.topic, change.queue_id) if change.is_reset else None
            for pop_queue in self.pop_state.pop_queues_of(queue, change.group) if queue is not None else ():
                yield from self._books.state_of((change.group, pop_queue.pop_topic.topic, pop_queue.queue_id))

    def _book_with_offset(self, place: GroupQueue) -> Iterator[Change]:
        if place[2] >= 0:
            yield from _some(self.offsets.state_of(*place))
        yield from self._books.state_of(place)


def _some(change: Change | None) -> tuple[Change, ...]:
    return () if change is None else (change,)


def _queue_end(queue: ConsumeQueue) -> tuple[Change, ...]:
    if queue.is_dropped or queue.end == 0 or queue.topic == journal.JOURNAL_TOPIC:
        return ()
    return (journal.QueueReached(queue.topic, queue.queue_id, queue.end),)
