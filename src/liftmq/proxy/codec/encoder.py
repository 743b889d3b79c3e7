"""From a stored record to a gRPC message."""

from functools import lru_cache
from typing import Final

from librt.strings import BytesWriter

from liftmq.protocol.message.hosts import host_address
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.message.reserved import RESERVED
from liftmq.protocol.names import DLQ_PREFIX
from liftmq.proxy import wire
from liftmq.proxy.codec.bodies import Body
from liftmq.proxy.codec.decoder import BORN_HOST, KEY_SEPARATOR, TRACE_CONTEXT, WHOLE_KEYS
from liftmq.proxy.codec.protobuf import (
    write_bytes,
    write_length,
    write_number,
    write_pair,
    write_text,
    write_time,
)

_LAST_MILLI: Final = 253_402_300_799_999  # The SDKs refuse a time after the year 9999.

_address: Final = lru_cache(maxsize=1024)(host_address)


def set_time(time: wire.Time, millis: int) -> None:
    time.seconds = millis // 1000
    time.nanos = millis % 1000 * 1_000_000


def _in_range(millis: int) -> int:
    return min(max(millis, 0), _LAST_MILLI)


class MessageEncoder:
    """Encodes the messages of one reply, each up to its body's bytes, which the caller writes after it."""

    def __init__(self, topic: wire.Name) -> None:
        """`topic` is the one that was asked for: a retry is stored under another."""
        self._topic: bytes = topic.SerializeToString()

    def delivery_head(self, record: Record, body: Body, handle: str, attempt: int) -> bytes:
        """Of a Received."""
        head, part = self.message_head(record, body, handle, attempt), BytesWriter()
        write_length(part, 2, len(head) + body.size)
        part.write(head)
        return part.getvalue()

    def message_head(self, record: Record, body: Body, handle: str = "", attempt: int = 0) -> bytes:
        """Of a Message."""
        message, facts = BytesWriter(), BytesWriter()
        write_bytes(message, 1, self._topic)
        properties = record.properties()
        for name, value in properties.items():
            if name not in RESERVED:
                write_pair(message, 2, name, value)
        _write_senders_facts(facts, properties)
        _write_storage_facts(facts, record, properties)
        if handle:
            write_text(facts, 12, handle)
            write_number(facts, 16, attempt)
        _write_body_facts(facts, body.encoding, body.md5)
        write_bytes(message, 3, facts.getvalue())
        write_length(message, 4, body.size)
        return message.getvalue()


def id_of(record: Record, properties: dict[str, str]) -> str:
    return properties.get(Property.UNIQ_KEY) or record.offset_id()


def _write_senders_facts(facts: BytesWriter, properties: dict[str, str]) -> None:
    if tag := properties.get(Property.TAGS):
        write_text(facts, 1, tag)
    if keys := properties.get(Property.KEYS):
        whole = properties.get(WHOLE_KEYS, "")
        is_current = whole.replace(KEY_SEPARATOR, " ") == keys
        for key in whole.split(KEY_SEPARATOR) if is_current else keys.split(" "):
            if key:
                write_text(facts, 2, key)
    if context := properties.get(TRACE_CONTEXT):
        write_text(facts, 18, context)
    kind = wire.NORMAL
    if group := properties.get(Property.SHARDING_KEY):
        write_text(facts, 17, group)
        kind = wire.FIFO
    due = properties.get(Property.DELIVER_AT) or properties.get(Property.DUE)
    if due is not None and due.isascii() and due.isdecimal() and len(due) < 20 and int(due) > 0:
        write_time(facts, 11, _in_range(int(due)))
        kind = wire.DELAY
    if Property.TRANSACTION_ID in properties:
        kind = wire.TRANSACTION
    write_number(facts, 6, kind)


def _write_storage_facts(facts: BytesWriter, record: Record, properties: dict[str, str]) -> None:
    message_id = id_of(record, properties)
    write_text(facts, 3, message_id)
    write_time(facts, 7, _in_range(record.born_time_ms))
    write_text(facts, 8, properties.get(BORN_HOST) or _address(record.born_host))
    write_time(facts, 9, _in_range(record.store_time_ms))
    write_text(facts, 10, _address(record.store_host))
    write_number(facts, 13, record.queue_id)
    write_number(facts, 14, record.queue_offset)
    if record.topic.startswith(DLQ_PREFIX) and Property.RETRY_TOPIC in properties:
        origin = properties.get(Property.ORIGIN_MESSAGE_ID, message_id)
        write_pair(facts, 20, properties[Property.RETRY_TOPIC], origin)


def _write_body_facts(facts: BytesWriter, encoding: int, md5: str) -> None:
    digest = BytesWriter()
    write_number(digest, 1, wire.Digest.MD5)
    write_text(digest, 2, md5)
    write_bytes(facts, 4, digest.getvalue())
    write_number(facts, 5, encoding)
