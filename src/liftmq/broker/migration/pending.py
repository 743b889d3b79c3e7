"""Works out from Apache's log which of its delayed, timer and half messages, and its pops, are still open.

Apache saves its progress apart from the log and seconds late, so after a kill only the log tells the truth.
"""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from liftmq.broker.migration.apache_files import (
    FIRST_POP_TIME,
    HALF_TOPIC,
    LEVEL_TOPIC,
    OUTCOME_TOPIC,
    REVIVE_PREFIX,
    TIMER_TOPIC,
    GroupOffsets,
    is_rolled,
)
from liftmq.broker.migration.pops_in_flight import PopCheckpoints
from liftmq.protocol.codes import SysFlag
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import ABANDONED_TOPIC, RETRY_PREFIX
from liftmq.store.store import END_OF_TIME

_PENDING_MARK = Property.REAL_TOPIC.encode() + b"\x01"
_TIMER_MARK = Property.DUE.encode() + b"\x01"
_POP_PREFIXES = (REVIVE_PREFIX, RETRY_PREFIX)
_ROCKSDB_PREFIX = "RMQ_SYS_ROCKSDB_"
# Apache rounds a timer's time down to a second, and fires it once that second is over.
_TIMER_TICK_MS = 1000
_MAX_RESOLVED = 1_000_000

# The topic that it is for, its id, and its born time.
_Key = tuple[str, str, int]


class PendingRecord(NamedTuple):
    """A record of Apache's that has yet to be delivered."""

    log_offset: int
    due_ms: int | None  # None for a half message.


class _Copy(NamedTuple):
    log_offset: int
    queue_offset: int


class _Waiting:
    """Pending records by key, oldest first. Packed, since there may be millions."""

    _ENTRY = struct.Struct(">4q")  # Log offset, due time, queue offset, level.

    def __init__(self) -> None:
        self._entries: dict[bytes, bytes] = {}

    def add(self, key: object, record: Record, due_ms: int) -> None:
        entry = self._ENTRY.pack(
            record.log_offset, min(due_ms, END_OF_TIME), record.queue_offset, record.queue_id + 1
        )
        digest = _digest(key)
        self._entries[digest] = self._entries.get(digest, b"") + entry

    def take_oldest(self, key: object) -> bool:
        digest = _digest(key)
        entries = self._entries.pop(digest, b"")
        if len(entries) > self._ENTRY.size:
            self._entries[digest] = entries[self._ENTRY.size :]
        return bool(entries)

    def all_but(self, left_out: Collection[bytes] = ()) -> Iterator[tuple[int, ...]]:
        for digest, entries in self._entries.items():
            if digest not in left_out:
                yield from self._ENTRY.iter_unpack(entries)


def _digest(key: object) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


class PendingTracker:
    """Adds a record when the log stores it for later, and drops it when the log delivers or cancels it."""

    def __init__(self, delays_ms: tuple[int, ...], offsets: GroupOffsets) -> None:
        self.uses_rocksdb = False
        self.checkpoints = PopCheckpoints(offsets)
        self.pop_retry_queues: set[tuple[str, int]] = set()
        self._delays_ms = delays_ms
        self._levels = _Waiting()
        self._timers = _Waiting()
        self._recalled: set[bytes] = set()
        # Each check-back stores a half message again, and an outcome may name any one of its copies.
        self._halves: dict[_Key, list[_Copy]] = {}
        self._half_at_log_offset: dict[int, _Key] = {}
        self._half_at_queue_offset: dict[int, _Key] = {}
        self._resolved: OrderedDict[_Key, None] = OrderedDict()

    def note(self, record: Record) -> None:
        """Call it for every record, in the log's order."""
        if record.topic.startswith(_ROCKSDB_PREFIX):
            self.uses_rocksdb = True
        elif record.topic == OUTCOME_TOPIC:
            for number in filter(bytes.isdigit, record.body.split(b",")):
                self._resolve(self._half_at_queue_offset.get(int(number)))
        elif record.sys_flag & SysFlag.TRANSACTION_MASK == SysFlag.COMMIT:
            self._resolve(self._half_at_log_offset.get(record.source))
        encoded = record.encoded_properties
        if not (_PENDING_MARK in encoded or _TIMER_MARK in encoded or record.topic.startswith(_POP_PREFIXES)):
            return
        properties = record.properties()
        # A timer that was kept in RocksDB no longer names its topic once it is delivered.
        real_topic = properties.get(Property.REAL_TOPIC, record.topic)
        if real_topic.startswith(REVIVE_PREFIX):
            self.checkpoints.note(record, properties)
            return
        if FIRST_POP_TIME in properties:
            is_pending = record.topic in (LEVEL_TOPIC, TIMER_TOPIC)
            self.pop_retry_queues.add(
                (real_topic, _number(properties, Property.REAL_QUEUE_ID))
                if is_pending
                else (record.topic, record.queue_id)
            )
        identity = (real_topic, properties.get(Property.UNIQ_KEY, ""), record.born_time_ms)
        level_key = (*identity, record.reconsume_times)
        timer_key = (identity[0], identity[1], _number(properties, Property.DUE))
        if record.topic == LEVEL_TOPIC:
            due_ms = record.store_time_ms + self._delays_ms[min(record.queue_id, len(self._delays_ms) - 1)]
            self._levels.add(level_key, record, due_ms)
        elif record.topic == TIMER_TOPIC:
            self._note_timer(record, properties, timer_key)
        elif record.topic == HALF_TOPIC:
            self._note_half(record, properties, identity)
        elif record.topic == ABANDONED_TOPIC:
            self._resolve(identity)
        elif (
            record.topic == real_topic
            and not self._timers.take_oldest(timer_key)
            and _PENDING_MARK in encoded
        ):
            self._levels.take_oldest(level_key)

    def _note_timer(self, record: Record, properties: dict[str, str], key: tuple[str, str, int]) -> None:
        topic, _, tick_ms = key
        recalled = properties.get("TIMER_DEL_UNIQKEY")
        if recalled is not None:
            self._recalled.add(_digest((topic, recalled.removeprefix(f"{topic}+"), tick_ms)))
            return
        if is_rolled(properties):
            self._timers.take_oldest(key)
        exact_ms = _number(properties, Property.DELIVER_AT)
        self._timers.add(
            key,
            record,
            exact_ms if tick_ms <= exact_ms <= tick_ms + _TIMER_TICK_MS else tick_ms + _TIMER_TICK_MS,
        )

    def _note_half(self, record: Record, properties: dict[str, str], key: _Key) -> None:
        first_copy = properties.get("TRAN_PREPARED_QUEUE_OFFSET", "")
        is_copy = Property.CHECK_TIMES in properties or first_copy != ""
        if is_copy and key in self._resolved:
            return
        copies = self._halves.setdefault(key, [])
        if not copies and first_copy.isdecimal():  # It has expired, but an outcome may still name it.
            copies.append(_Copy(-1, int(first_copy)))
        copies.append(_Copy(record.log_offset, record.queue_offset))
        self._half_at_log_offset[record.log_offset] = key
        for copy in copies[-2:]:
            self._half_at_queue_offset[copy.queue_offset] = key

    def _resolve(self, key: _Key | None) -> None:
        if key is None:
            return
        for copy in self._halves.pop(key, ()):
            self._half_at_log_offset.pop(copy.log_offset, None)
            self._half_at_queue_offset.pop(copy.queue_offset, None)
        self._resolved[key] = None
        if len(self._resolved) > _MAX_RESOLVED:
            self._resolved.popitem(last=False)

    def delayed(self, next_offsets: dict[int, int]) -> list[PendingRecord]:
        """`next_offsets` is Apache's saved progress, by level."""
        return sorted(
            PendingRecord(log_offset, due_ms)
            for log_offset, due_ms, queue_offset, level in self._levels.all_but()
            if queue_offset >= next_offsets.get(level, 0)
        )

    def timers(self) -> list[PendingRecord]:
        return sorted(
            PendingRecord(log_offset, due_ms)
            for log_offset, due_ms, _, _ in self._timers.all_but(self._recalled)
        )

    def half_messages(self, next_offset: int) -> list[PendingRecord]:
        newest = (copies[-1] for copies in self._halves.values())
        return sorted(
            PendingRecord(copy.log_offset, None) for copy in newest if copy.queue_offset >= next_offset
        )


def _number(properties: dict[str, str], name: str) -> int:
    value = properties.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 19 else 0
