"""Changes to topics, groups, offsets, locks and leases. Each is in the log, in order with the messages."""

from collections.abc import Callable

import msgspec

from liftmq.protocol.bodies.common import GroupConfig, TopicConfig
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.growth import Phase, Plan
from liftmq.protocol.message.record import Message, Record
from liftmq.protocol.names import RETRY_PREFIX
from liftmq.store.index.consume_queue import QueueTable
from liftmq.store.io.identity import Identity
from liftmq.store.io.rows import Rows
from liftmq.store.io.sealed import FORMAT_VERSION, require_known_format
from liftmq.store.store import INTERNAL_PREFIX, Store

JOURNAL_TOPIC = INTERNAL_PREFIX + "journal"


class _Change(msgspec.Struct):
    """Tags and field names are stored in the log. Pin a field's old name before renaming it."""


class StoreIdentified(_Change, tag="StoreIdentified"):
    """It is also the log's first record, so that no message has offset 0, which means "no source"."""

    identity: Identity


class TopicSet(_Change, tag="TopicSet"):
    config: TopicConfig
    born: int  # Records before this log offset belong to an earlier topic of the same name.


class TopicDeleted(_Change, tag="TopicDeleted"):
    name: str
    at: int  # The log's end at that moment.


class QueueReached(_Change, tag="QueueReached"):
    """Keeps a queue's next offset once all its messages have expired."""

    topic: str
    queue_id: int
    end: int


class GroupSet(_Change, tag="GroupSet"):
    config: GroupConfig


class GroupDeleted(_Change, tag="GroupDeleted"):
    name: str
    with_offsets: bool


class OffsetSet(_Change, tag="OffsetSet", omit_defaults=True):
    """A group's offset in a queue, or -1 for none.

    Two forms have the queue id -1, and mean nothing to a build that lacks the later fields. One says that the
    group read an earlier topic of this name. The other has no group, and says where a master's run began.
    """

    group: str
    topic: str
    queue_id: int
    offset: int
    is_reset: bool = False  # No consumer has taken up the last reset yet.
    reset_at: int = 0  # The log's end at the last reset.
    is_doubted: bool = False  # Members may still hold positions from before a reset, or of an earlier topic.
    run_start: int = 0  # The log offset at which the last run began that the group has pulled in.
    run_id: str = ""


class LockSet(_Change, tag="LockSet"):
    group: str
    topic: str
    queue_id: int
    client_id: str | None


class HalfChecked(_Change, tag="HalfChecked"):
    log_offset: int
    checks: int


class EpochBegan(_Change, tag="EpochBegan"):
    """Under failover: the log from `at` on is written by the master of this epoch."""

    epoch: int
    at: int
    is_doubtful: bool = False  # That master may have lacked messages that were acknowledged before.


class PopChangeBase(_Change, omit_defaults=True):
    group: str
    topic: str
    queue_id: int  # Below -1 for what a queue of the group's retry topic holds of this topic.


class PopQueueOpened(PopChangeBase, tag="LeasesOpened"):
    next: int
    is_fresh: bool  # Otherwise it restates, and leases that are known stay.
    count: int = 0  # Of the leases that it goes on to restate.
    after_pop_id: int = msgspec.field(name="after_ticket", default=0)  # Older receipt handles are void.


class MessagesFound(PopChangeBase, tag="LeasesFound"):
    """Of the offsets from `start` to `end`, the group wants these."""

    start: int
    end: int
    offsets: list[int]
    keys: list[int]  # Of their message groups, or none.
    attempts: list[int]  # That they have had before, or none.


class MessagesPopped(PopChangeBase, tag="LeasesGiven"):
    offsets: list[int]
    pop_id: int = msgspec.field(name="ticket")
    until_ms: int = msgspec.field(name="until")
    at_ms: int = 0  # The calendar when it was written.
    set_back_ms: int = 0  # How far the calendar had been set back in all. See `LeaseClock`.


class InvisibleTimeChanged(PopChangeBase, tag="LeasesMoved"):
    offsets: list[int]
    until_ms: int = msgspec.field(name="until")
    is_returned: bool = False
    is_counted: bool = True
    at_ms: int = 0
    set_back_ms: int = 0


CopyRow = tuple[int, int, int, int, int, int, int]  # A `InFlightRow`, and the log offset of the parked copy.


class MessagesFinished(PopChangeBase, tag="LeasesSettled"):
    offsets: list[int]
    copies: list[CopyRow] = []  # Those that live on in copies that retention has made.
    set_back_ms: int = 0


class InFlightCut(PopChangeBase, tag="LeasesCut"):
    first: int


InFlightRow = tuple[int, int, int, int, int, int]  # Offset, key, attempts, state, ticket and end.


class InFlightRewritten(PopChangeBase, tag="LeasesStated"):
    rows: list[InFlightRow]
    set_back_ms: int = 0
    voided: list[int] = []  # For each row, or none: deliveries that did not count as attempts.


class RequestModeSet(_Change, tag="RequestModeSet"):
    group: str
    topic: str
    is_pop: bool


class GrowthSet(_Change, tag="GrowthSet"):
    """A growth's phase, and the marks that it has left in this broker's queues, by queue id."""

    plan: Plan
    phase: Phase
    newer_from: dict[int, int]  # From here on, messages wait for the older ones of their lane.
    older_until: dict[int, int]  # Those before here are the ones that others wait for.


class GrowthForgotten(_Change, tag="GrowthForgotten"):
    topic: str
    id: int


PopChange = (
    PopQueueOpened
    | MessagesFound
    | MessagesPopped
    | InvisibleTimeChanged
    | MessagesFinished
    | InFlightCut
    | InFlightRewritten
)

Change = (
    StoreIdentified
    | TopicSet
    | TopicDeleted
    | QueueReached
    | GroupSet
    | GroupDeleted
    | OffsetSet
    | LockSet
    | HalfChecked
    | EpochBegan
    | PopChange
    | RequestModeSet
    | GrowthSet
    | GrowthForgotten
)

_decode = msgspec.msgpack.Decoder(list[Change]).decode
_MAX_RECORD = 256 * 1024


def changes_in(record: Record) -> list[Change]:
    require_known_format(record.flag)
    return _decode(record.body)


GroupQueue = tuple[str, str, int]  # Group, topic and queue id.


class JournalRows:
    """Which rows of the state have changed since the last snapshot, and where the log last stated each whole.

    Every change passes through `note`, whether it is appended, replayed or restored.
    """

    def __init__(self, queues: QueueTable) -> None:
        self.epochs: Rows[int] = Rows()
        self.topics: Rows[str] = Rows()
        self.growths: Rows[tuple[str, int]] = Rows()
        self.groups: Rows[str] = Rows()
        self.offsets: Rows[GroupQueue] = Rows()
        self.locks: Rows[GroupQueue] = Rows()
        self.pop_queues: Rows[GroupQueue] = Rows()
        self.modes: Rows[tuple[str, str]] = Rows()
        # A deletion takes rows of other tables with it. A snapshot finds them by these names.
        self.deleted_names: set[str] = set()
        self.names_of_closed_books: set[str] = set()
        self._queues = queues

    def note(self, change: Change, log_offset: int) -> None:
        """Call it once the change is applied. `log_offset` is its record's, or 0 if it has none."""
        if isinstance(change, PopChangeBase):
            place = (change.group, change.topic, change.queue_id)
            if isinstance(change, PopQueueOpened) and change.is_fresh:
                self.pop_queues.note(place, log_offset)
                if change.queue_id >= 0:  # It sets the offset, but says nothing of the last reset.
                    self.offsets.note(place)
            elif change.group:  # A restated book may have been cut short, so that does not count as whole.
                self.pop_queues.note(place)
        elif isinstance(change, OffsetSet):
            self.offsets.note((change.group, change.topic, change.queue_id), log_offset)
            if change.is_reset:
                self.names_of_closed_books.add(change.group)
        else:
            self._note_other(change, log_offset)

    def _note_other(self, change: Change, log_offset: int) -> None:
        match change:
            case LockSet():
                self.locks.note((change.group, change.topic, change.queue_id), log_offset)
            case TopicSet():
                self.topics.note(change.config.topic_name, log_offset)
            case TopicDeleted(name):
                self.topics.note(name)
                self.deleted_names.add(name)
                self.names_of_closed_books |= {name, name.removeprefix(RETRY_PREFIX)}
            case GroupSet():
                self.groups.note(change.config.group_name, log_offset)
            case GroupDeleted(name):
                self.groups.note(name)
                self.deleted_names.add(name)
                self.names_of_closed_books.add(name)
            case QueueReached():
                queue = self._queues.find(change.topic, change.queue_id)
                if queue is not None and queue.end == change.end:
                    self._queues.rows.note_stated(queue, log_offset)
            case RequestModeSet():
                self.modes.note((change.group, change.topic), log_offset)
            case GrowthSet():
                self.growths.note((change.plan.topic, change.plan.id), log_offset)
            case GrowthForgotten():
                self.growths.note((change.topic, change.id))
            case EpochBegan():
                self.epochs.note(change.epoch, log_offset)


class Journal:
    """The live broker and recovery change state through the same `apply`, so they cannot disagree."""

    def __init__(self, store: Store, apply: Callable[[Change], None]) -> None:
        self.rows = JournalRows(store.queues)
        self._store = store
        self._apply = apply

    @property
    def length(self) -> int:
        return self._store.queues.get(JOURNAL_TOPIC, 0).end

    @property
    def is_writable(self) -> bool:
        return self._store.write_refusal is None

    def require_writable(self) -> None:
        if self._store.write_refusal is not None:
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, self._store.write_refusal)

    def record(self, *changes: Change) -> None:
        """Append the changes, then apply them. One that the log refuses is not applied."""
        self.append_applied(list(changes), then_apply=True)

    def append_applied(self, changes: list[Change], then_apply: bool = False) -> None:
        """Append what already holds."""
        if not changes:
            return
        log_offset = self._append(changes)
        if log_offset is None:
            self.append_applied(changes[: len(changes) // 2], then_apply)
            self.append_applied(changes[len(changes) // 2 :], then_apply)
        elif then_apply:
            self.load(changes, log_offset)
        else:
            for change in changes:
                self.rows.note(change, log_offset)

    def rewrite(self, changes: list[Change]) -> None:
        """Append what the log has said before."""
        if self._append(changes) is None:
            self.rewrite(changes[: len(changes) // 2])
            self.rewrite(changes[len(changes) // 2 :])

    def _append(self, changes: list[Change]) -> int | None:
        """The record's log offset. None if they are too many for one."""
        body = msgspec.msgpack.encode(changes)
        if len(changes) > 1 and len(body) > min(_MAX_RECORD, self._store.log.segment_size // 8):
            return None
        queue = self._store.queues.get(JOURNAL_TOPIC, 0)
        return self._store.append(queue, Message(body, b"", flag=FORMAT_VERSION))

    def replay(self, record: Record) -> None:
        self.load(changes_in(record), record.log_offset)

    def load(self, changes: list[Change], log_offset: int = 0) -> None:
        for change in changes:
            self._apply(change)
            self.rows.note(change, log_offset)
