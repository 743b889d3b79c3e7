"""What Apache's broker keeps beside its log: JSON settings and offsets, and consume queues."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

import contextlib
import struct
from typing import NamedTuple, TypeVar

import msgspec

from liftmq.errors import StartError
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.admin import GroupTable
from liftmq.protocol.bodies.common import Body
from liftmq.protocol.bodies.pop import ModeSetting
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.names import APACHE_HALF_TOPIC, RETRY_PREFIX, is_stored_topic_name
from liftmq.store.index.consume_queue import NO_RECORD
from liftmq.store.io.disk import Disk
from liftmq.store.io.layout import ENTRY_SIZE, Layout, numbered, numbers_in

T = TypeVar("T")

LEVEL_TOPIC = "SCHEDULE_TOPIC_XXXX"
TIMER_TOPIC = "rmq_sys_wheel_timer"
HALF_TOPIC = APACHE_HALF_TOPIC
OUTCOME_TOPIC = "RMQ_SYS_TRANS_OP_HALF_TOPIC"
TRANSACTION_GROUP = "CID_RMQ_SYS_TRANS"
REVIVE_PREFIX = "rmq_sys_REVIVE_LOG_"
REVIVE_GROUP = "CID_RMQ_SYS_REVIVE_GROUP"

# A pop retry's properties. Releases up to 5.3.3 do not name the group.
FIRST_POP_TIME = "1ST_POP_TIME"
ORIGIN_GROUP = "ORIGIN_GROUP"

TOPICS_FILE = "topics.json"
GROUPS_FILE = "subscriptionGroup.json"
OFFSETS_FILE = "consumerOffset.json"
LMQ_OFFSETS_FILE = "lmqConsumerOffset.json"  # In its place, with enableLmq.
LEVELS_FILE = "delayOffset.json"
MODES_FILE = "messageRequestMode.json"
ORDERED_POPS_FILE = "consumerOrderInfo.json"
STATIC_TOPICS_FILE = "topicQueueMapping.json"
CONFIG_FILES = (
    *(TOPICS_FILE, GROUPS_FILE, OFFSETS_FILE, LMQ_OFFSETS_FILE),
    *(LEVELS_FILE, MODES_FILE, ORDERED_POPS_FILE, STATIC_TOPICS_FILE),
)
KEPT_CONFIG_PREFIX = "apache-config-"  # Of the folders with copies of those, among liftmq's own files.

_ENTRY = struct.Struct(">qiq")


class GroupOffsets(Body):
    """consumerOffset.json."""

    offset_table: dict[str, dict[int, int]]  # By "topic@group" and queue id.
    written_by: str = ""  # liftmq's own, which Apache's broker drops when it saves the file.

    def by_place(self) -> dict[tuple[str, str, int], int]:
        """By group, topic and queue id."""
        return {
            (key.partition("@")[2], key.partition("@")[0], queue_id): offset
            for key, queues in self.offset_table.items()
            for queue_id, offset in queues.items()
            if offset >= 0
        }


class GroupSettings(GroupTable):
    """subscriptionGroup.json."""

    forbidden_table: dict[str, dict[str, int]] = {}  # By group and topic.


class Modes(Body):
    """messageRequestMode.json: which groups pop and which pull."""

    message_request_mode_map: dict[str, dict[str, ModeSetting]] = {}  # By topic and group.


class StaticTopics(Body):
    """topicQueueMapping.json."""

    topic_queue_mapping_info_map: dict[str, object] | None = None


class OrderedBatch(msgspec.Struct):
    """The last ordered pop of one queue."""

    pop_time_ms: int = msgspec.field(name="popTime", default=0)
    invisible_ms: int | None = msgspec.field(name="i", default=None)
    first_and_distances: list[int] = msgspec.field(name="o", default_factory=list)
    visible_at_ms: dict[int, int] | None = msgspec.field(name="ot", default=None)
    repeats: dict[int, int] | None = msgspec.field(name="oc", default=None)
    acked_bits: int = msgspec.field(name="cm", default=0)

    def offsets(self) -> list[int]:
        first = self.first_and_distances[:1]
        return first + [first[0] + each for each in self.first_and_distances[1:]]


class OrderedBatches(Body):
    """consumerOrderInfo.json."""

    table: dict[str, dict[int, OrderedBatch]] = {}  # By "topic@group" and queue id.


class LevelOffsets(Body):
    """delayOffset.json: the next queue offset to deliver at each delay level."""

    offset_table: dict[int, int]


class QueueSpan(NamedTuple):
    """What the files of one of Apache's consume queues show."""

    end: int
    file_size: int
    first_log_offset: int | None
    log_end: int  # Of its last record.


def refusal(layout: Layout, what: str, remedy: str) -> StartError:
    return StartError(f"Cannot take over the RocketMQ store {layout.root}, because {what}: {remedy}.")


def is_rolled(properties: dict[str, str]) -> bool:
    """Apache's broker stores a distant timer again every two days, or every hour with RocksDB."""
    return "TIMER_ROLL_TIMES" in properties or "TIMER_ROLL_LABEL" in properties


def pop_retry_readings(name: str) -> list[tuple[str, str]]:
    """Each (group, topic) that this could be the pop retry topic of. `%RETRY%a_b_c` has two."""
    if not name.startswith(RETRY_PREFIX):
        return []
    rest = name.removeprefix(RETRY_PREFIX)
    separator = "+" if "+" in rest else "_"
    return [(rest[:at], rest[at + 1 :]) for at in range(1, len(rest) - 1) if rest[at] == separator]


def read_offsets(disk: Disk, layout: Layout, enable_lmq: bool) -> GroupOffsets:
    """From whichever of its two files Apache's broker used last."""
    usual = read_config(disk, layout, OFFSETS_FILE, GroupOffsets)
    lmq = read_config(disk, layout, LMQ_OFFSETS_FILE, GroupOffsets)
    if usual is None or lmq is None:
        return usual or lmq or GroupOffsets({})
    if lmq.written_by:
        return usual
    if usual.written_by or enable_lmq or usual.offset_table == lmq.offset_table:
        return lmq
    raise refusal(
        layout,
        f"{OFFSETS_FILE} and {LMQ_OFFSETS_FILE} in {layout.apache_config} hold different offsets",
        f"set enableLmq=true if Apache's broker last ran with it, or else move {LMQ_OFFSETS_FILE}* away",
    )


def read_kept_config(disk: Disk, layout: Layout, name: str, shape: type[T]) -> T | None:
    """The file as it was at the last import, if the copy is still there."""
    folders = [each for each in disk.names(layout.own) if each.startswith(KEPT_CONFIG_PREFIX)]
    with contextlib.suppress(IndexError, FileNotFoundError, MalformedError):
        return fastjson.decode(disk.read_file(f"{layout.own}/{folders[-1]}/{name}"), shape)
    return None


def read_config(disk: Disk, layout: Layout, name: str, shape: type[T]) -> T | None:
    """The file, or else the copy that Apache's broker keeps of its previous contents."""
    path = f"{layout.apache_config}/{name}"
    problem = None
    for candidate in (path, path + ".bak"):
        try:
            return fastjson.decode(disk.read_file(candidate), shape)
        except FileNotFoundError:
            continue
        except MalformedError as error:
            problem = problem or f"{candidate} cannot be read ({error})"
    if problem is not None:
        raise refusal(layout, problem, "repair it, or restore it from a backup")
    return None


def read_queues(disk: Disk, layout: Layout) -> dict[tuple[str, int], QueueSpan]:
    spans = {}
    for topic in filter(is_stored_topic_name, disk.names(layout.apache_queues)):
        for name in disk.names(f"{layout.apache_queues}/{topic}"):
            span = _read_span(disk, f"{layout.apache_queues}/{topic}/{name}") if name.isdecimal() else None
            if span is not None:
                spans[topic, int(name)] = span
    return spans


def _read_span(disk: Disk, folder: str) -> QueueSpan | None:
    numbers = numbers_in(disk, folder)
    for number in reversed(numbers):
        data = disk.read_file(numbered(folder, number))
        count = _count_entries(data)
        if count > 0:
            log_offset, size, _ = _ENTRY.unpack_from(data, (count - 1) * ENTRY_SIZE)
            log_end = 0 if size == NO_RECORD else log_offset + size
            first = _first_log_offset(disk.read_file(numbered(folder, numbers[0])), numbers[0])
            return QueueSpan(number // ENTRY_SIZE + count, len(data), first, log_end)
    return None


def _count_entries(data: bytes) -> int:
    low, high = 0, len(data) // ENTRY_SIZE
    while low < high:
        middle = (low + high) // 2
        if _ENTRY.unpack_from(data, middle * ENTRY_SIZE)[1] > 0:
            low = middle + 1
        else:
            high = middle
    return low


def _first_log_offset(data: bytes, number: int) -> int | None:
    """Of the queue's very first message, if its entry is still there."""
    if number > 0 or len(data) < ENTRY_SIZE:
        return None
    log_offset, size, _ = _ENTRY.unpack_from(data)
    return log_offset if 0 < size < NO_RECORD else None
