"""A message in RocketMQ's record layout, which is the same in the commit log and in a pull's reply.

  i32 size | i32 magic | i32 body checksum | i32 queue id | i32 flag | i64 queue offset | i64 log offset
  i32 sys flag | i64 born time | born host | i64 store time | store host | i32 reconsume times | i64 source
  i32 n, body | u8 n, topic | i16 n, properties

Numbers are big-endian. A host takes 8 bytes, or 20 for IPv6. With MAGIC_LONG_TOPIC the topic's length is an
i16.
"""

from typing import Final

from isal.isal_zlib import crc32
from librt.strings import (
    read_i16_be,
    read_i32_be,
    read_i64_be,
)
from mypy_extensions import i64, mypyc_attr

from liftmq.kernel.checksums import is_intact_at as is_intact_at
from liftmq.kernel.drafts import Drafts
from liftmq.kernel.layout import properties_of as properties_of
from liftmq.kernel.records import RecordWriter as RecordWriter
from liftmq.protocol.codes import SysFlag
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.hosts import NO_HOST, offset_message_id
from liftmq.protocol.message.properties import Property, PropertyIndex, parse_properties

MAGIC: Final = -626_843_481  # 0xDAA320A7
MAGIC_LONG_TOPIC: Final = -626_843_477  # 0xDAA320AB
MAGIC_BLANK: Final = -875_286_124  # 0xCBD43194
MIN_RECORD: Final = 91


@mypyc_attr(acyclic=True)
class Message:
    """What a record holds before the store gives it a topic, offsets and a store time."""

    def __init__(
        self,
        body: bytes,
        properties: bytes,
        flag: int = 0,
        sys_flag: int = 0,
        born_time_ms: int = 0,
        born_host: bytes = NO_HOST,
        reconsume_times: int = 0,
        source: int = 0,
    ) -> None:
        self.body = body
        self.property_index = PropertyIndex(properties)
        self.flag = flag
        self.sys_flag = sys_flag
        self.born_time_ms = born_time_ms
        self.born_host = born_host
        self.reconsume_times = reconsume_times
        # The log offset of the timer or half message that this record ends, or 0. It is stored in RocketMQ's
        # prepared-transaction offset.
        self.source = source


_crc32: Final = crc32  # A final name is not looked up again at each call.


def checksum(data: bytes) -> i64:
    """CRC-32 as RocketMQ keeps it: without the sign bit."""
    value: i64 = _crc32(data)
    return value & 0x7FFF_FFFF


def add_draft(drafts: Drafts, message: Message, queue_id: int = 0) -> None:
    """Drafts that all go to one queue need no `queue_id`: their queue is named when they are written."""
    drafts.add(
        message.body,
        message.property_index.data,
        message.flag,
        message.sys_flag,
        message.born_time_ms,
        message.born_host,
        message.reconsume_times,
        message.source,
        queue_id,
    )


def drafted_message(drafts: Drafts, index: int) -> Message:
    body, properties, flag, sys_flag, born_time_ms, born_host, reconsume_times = drafts.fields(index)
    return Message(body, properties, flag, sys_flag, born_time_ms, born_host, reconsume_times)


def encode_record(
    writer: RecordWriter,
    message: Message,
    topic: bytes,
    queue_id: int,
    queue_offset: int,
    log_offset: int,
    store_time_ms: int,
) -> bytes:
    """The record that a message would be at this place. Nothing is stored."""
    drafts, record = Drafts(), bytearray()
    add_draft(drafts, message)
    writer.write(drafts, topic, 0, [(queue_id, queue_offset, bytearray())], record, log_offset, store_time_ms)
    return bytes(record)


def is_intact(record: bytes) -> bool:
    """Whether one record, written by RecordWriter, still matches its checksum."""
    return is_intact_at(record, 0, len(record))


@mypyc_attr(acyclic=True)  # Untracked, so a consumer's backlog costs the collector nothing.
class Record:
    """A decoded record. Raises MalformedError if its lengths disagree, but checks no checksum."""

    def __init__(self, data: bytes, start: int = 0) -> None:
        if len(data) - start < MIN_RECORD:
            raise MalformedError("a message record is cut short")
        self.size = int(read_i32_be(data, start))
        magic = int(read_i32_be(data, start + 4))
        if magic != MAGIC and magic != MAGIC_LONG_TOPIC:
            raise MalformedError("the bytes are not a message record")
        self.body_checksum = int(read_i32_be(data, start + 8))
        self.queue_id = int(read_i32_be(data, start + 12))
        self.flag = int(read_i32_be(data, start + 16))
        self.queue_offset = int(read_i64_be(data, start + 20))
        self.log_offset = int(read_i64_be(data, start + 28))
        self.sys_flag = int(read_i32_be(data, start + 36))
        self.born_time_ms = int(read_i64_be(data, start + 40))
        born_end = start + (68 if self.sys_flag & SysFlag.BORN_HOST_V6 else 56)
        store_end = born_end + (28 if self.sys_flag & SysFlag.STORE_HOST_V6 else 16)
        end = start + self.size
        _require(store_end + 19 <= end <= len(data))
        self.born_host = data[start + 48 : born_end]
        self.store_time_ms = int(read_i64_be(data, born_end))
        self.store_host = data[born_end + 8 : store_end]
        self.reconsume_times = int(read_i32_be(data, store_end))
        self.source = int(read_i64_be(data, store_end + 4))
        body_end = store_end + 16 + int(read_i32_be(data, store_end + 12))
        _require(store_end + 16 <= body_end <= end - 3)
        self.body = data[store_end + 16 : body_end]
        topic_start = body_end + (1 if magic == MAGIC else 2)
        topic_end = topic_start + (data[body_end] if magic == MAGIC else int(read_i16_be(data, body_end)))
        _require(topic_start <= topic_end <= end - 2)
        _require(topic_end + 2 + int(read_i16_be(data, topic_end)) == end)
        self.topic = data[topic_start:topic_end].decode("utf-8", "replace")
        self.encoded_properties = data[topic_end + 2 : end]

    def properties(self) -> dict[str, str]:
        properties = parse_properties(self.encoded_properties)
        properties.pop(Property.CHECKSUM, None)
        return properties

    def offset_id(self) -> str:
        return offset_message_id(self.store_host, self.log_offset)


def _require(lengths_agree: bool) -> None:
    if not lengths_agree:
        raise MalformedError("the lengths in a message record do not agree")


def decode_records(data: bytes) -> list[Record]:
    records: list[Record] = []
    at = 0
    while at < len(data):
        record = Record(data, at)
        records.append(record)
        at += record.size
    return records


def _hosts_end(data: bytes, start: i64) -> i64:
    sys_flag = read_i32_be(data, start + 36)
    end = start + 72
    if sys_flag & SysFlag.BORN_HOST_V6:
        end += 12
    if sys_flag & SysFlag.STORE_HOST_V6:
        end += 12
    return end


def with_reconsume_times(record: bytes, count: int) -> bytes:
    """Only for sending to a client: the record no longer matches its checksum."""
    at = _hosts_end(record, 0)
    return record[:at] + min(count, 0x7FFF_FFFF).to_bytes(4, "big") + record[at + 4 :]
