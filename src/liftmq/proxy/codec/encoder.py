"""From a stored record to a gRPC message, written field by field."""

from functools import lru_cache
from typing import Final

from librt.strings import BytesWriter

from liftmq.protocol.message.hosts import host_address
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.message.reserved import RESERVED
from liftmq.protocol.names import DLQ_PREFIX
from liftmq.proxy.codec import fields, wire
from liftmq.proxy.codec.bodies import Body
from liftmq.proxy.codec.decoder import KEY_SEPARATOR
from liftmq.proxy.codec.fields import MessageKind, Metadata
from liftmq.proxy.codec.protobuf import (
    write_bytes,
    write_length,
    write_number,
    write_pair,
    write_text,
    write_time,
)

_LATEST_MS: Final = 253_402_300_799_999  # The SDKs refuse a time after the year 9999.
_MD5: Final[int] = wire.Digest.MD5

_address: Final = lru_cache(maxsize=1024)(host_address)


def wire_time(time_ms: int) -> wire.Time:
    return wire.Time(seconds=time_ms // 1000, nanos=time_ms % 1000 * 1_000_000)


def _in_range(time_ms: int) -> int:
    return min(max(time_ms, 0), _LATEST_MS)


class MessageEncoder:
    """Encodes each message up to its body's bytes. The caller writes those next, which saves copying them."""

    def __init__(self, topic: wire.Name) -> None:
        """`topic` is the one that was asked for: a retry is stored under another."""
        self._topic: bytes = topic.SerializeToString()

    def delivery_head(self, record: Record, body: Body, handle: str, attempt: int) -> bytes:
        """The start of a `ReceiveReplyPart`."""
        head, part = self.message_head(record, body, handle, attempt), BytesWriter()
        write_length(part, fields.ReceiveReplyPart.MESSAGE, len(head) + body.size)
        part.write(head)
        return part.getvalue()

    def message_head(self, record: Record, body: Body, handle: str = "", attempt: int = 0) -> bytes:
        """The start of a `Message`. One in a check-back has no receipt handle."""
        message, metadata = BytesWriter(), BytesWriter()
        write_bytes(message, fields.Message.TOPIC, self._topic)
        properties = record.properties()
        for name, value in properties.items():
            if name not in RESERVED:
                write_pair(message, fields.Message.PROPERTIES, name, value)
        _write_senders_metadata(metadata, properties)
        _write_storage_metadata(metadata, record, properties)
        if handle:
            write_text(metadata, Metadata.RECEIPT_HANDLE, handle)
            write_number(metadata, Metadata.ATTEMPT, attempt)
        _write_body_metadata(metadata, body)
        write_bytes(message, fields.Message.METADATA, metadata.getvalue())
        write_length(message, fields.Message.BODY, body.size)
        return message.getvalue()


def id_of(record: Record, properties: dict[str, str]) -> str:
    return properties.get(Property.UNIQ_KEY) or record.offset_id()


def _write_senders_metadata(out: BytesWriter, properties: dict[str, str]) -> None:
    if tag := properties.get(Property.TAGS):
        write_text(out, Metadata.TAG, tag)
    if keys := properties.get(Property.KEYS):
        whole = properties.get(Property.WHOLE_KEYS, "")
        is_current = whole.replace(KEY_SEPARATOR, " ") == keys  # A Remoting client may have changed KEYS.
        for key in whole.split(KEY_SEPARATOR) if is_current else keys.split(" "):
            if key:
                write_text(out, Metadata.KEYS, key)
    if context := properties.get(Property.TRACE_CONTEXT):
        write_text(out, Metadata.TRACE_CONTEXT, context)
    kind: int = MessageKind.NORMAL
    if group := properties.get(Property.SHARDING_KEY):
        write_text(out, Metadata.MESSAGE_GROUP, group)
        kind = MessageKind.FIFO
    due_ms = properties.get(Property.DELIVER_AT) or properties.get(Property.DUE)
    if due_ms and due_ms.isascii() and due_ms.isdecimal() and len(due_ms) < 20 and int(due_ms) > 0:
        write_time(out, Metadata.DUE_TIME, _in_range(int(due_ms)))
        kind = MessageKind.DELAY
    if Property.TRANSACTION_ID in properties:
        kind = MessageKind.TRANSACTION
    write_number(out, Metadata.KIND, kind)


def _write_storage_metadata(out: BytesWriter, record: Record, properties: dict[str, str]) -> None:
    message_id = id_of(record, properties)
    write_text(out, Metadata.MESSAGE_ID, message_id)
    write_time(out, Metadata.BORN_TIME, _in_range(record.born_time_ms))
    write_text(out, Metadata.BORN_HOST, properties.get(Property.BORN_HOST) or _address(record.born_host))
    write_time(out, Metadata.STORE_TIME, _in_range(record.store_time_ms))
    write_text(out, Metadata.STORE_HOST, _address(record.store_host))
    write_number(out, Metadata.QUEUE_ID, record.queue_id)
    write_number(out, Metadata.QUEUE_OFFSET, record.queue_offset)
    if record.topic.startswith(DLQ_PREFIX) and Property.RETRY_TOPIC in properties:
        origin = properties.get(Property.ORIGIN_MESSAGE_ID, message_id)
        write_pair(out, Metadata.DEAD_LETTER_OF, properties[Property.RETRY_TOPIC], origin)


def _write_body_metadata(out: BytesWriter, body: Body) -> None:
    digest = BytesWriter()
    write_number(digest, fields.Digest.ALGORITHM, _MD5)
    write_text(digest, fields.Digest.HEX, body.md5)
    write_bytes(out, Metadata.DIGEST, digest.getvalue())
    write_number(out, Metadata.ENCODING, body.encoding)
