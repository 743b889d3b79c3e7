"""From a stored record to a gRPC message, written field by field."""

from typing import Final

from librt.strings import BytesWriter, read_i8
from mypy_extensions import i64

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
_KEY_SEPARATOR: Final = KEY_SEPARATOR.encode()
_RESERVED: Final = {name.encode(): name for name in RESERVED}

_MAX_ADDRESSES: Final = 1024
_addresses: Final[dict[bytes, bytes]] = {}  # Hosts that were written lately, as text.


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
        reserved, users = _split_properties(record.encoded_properties)
        for name, value in users.items():
            write_pair(message, fields.Message.PROPERTIES, name, value)
        _write_senders_metadata(metadata, reserved)
        _write_storage_metadata(metadata, record, reserved)
        if handle:
            write_text(metadata, Metadata.RECEIPT_HANDLE, handle)
            write_number(metadata, Metadata.ATTEMPT, attempt)
        _write_body_metadata(metadata, body)
        write_bytes(message, fields.Message.METADATA, metadata.getvalue())
        write_length(message, fields.Message.BODY, body.size)
        return message.getvalue()


def id_of(record: Record) -> str:
    return record.properties().get(Property.UNIQ_KEY) or record.offset_id()


def _split_properties(data: bytes) -> tuple[dict[str, bytes], dict[bytes, bytes]]:
    """RocketMQ's own and the user's, as `parse_properties` reads them, but left in UTF-8."""
    reserved: dict[str, bytes] = {}
    users: dict[bytes, bytes] = {}
    if not data.isascii():  # An SDK would drop a whole reply for one text that is not UTF-8.
        data = data.decode("utf-8", "replace").encode()
    start, size = i64(0), i64(len(data))
    while start < size:
        name_end = start
        while name_end < size and not 1 <= read_i8(data, name_end) <= 2:
            name_end += 1
        at = name_end
        while at < size and read_i8(data, at) != 2:
            at += 1
        if start < name_end < at - 1:
            name = data[start:name_end]
            if (known := _RESERVED.get(name)) is None:
                users[name] = data[name_end + 1 : at]
            else:
                reserved[known] = data[name_end + 1 : at]
        start = at + 1
    return reserved, users


def _write_senders_metadata(out: BytesWriter, reserved: dict[str, bytes]) -> None:
    if tag := reserved.get(Property.TAGS):
        write_bytes(out, Metadata.TAG, tag)
    if keys := reserved.get(Property.KEYS):
        whole = reserved.get(Property.WHOLE_KEYS, b"")
        is_current = whole.replace(_KEY_SEPARATOR, b" ") == keys  # A Remoting client may have changed KEYS.
        for key in whole.split(_KEY_SEPARATOR) if is_current else keys.split(b" "):
            if key:
                write_bytes(out, Metadata.KEYS, key)
    if context := reserved.get(Property.TRACE_CONTEXT):
        write_bytes(out, Metadata.TRACE_CONTEXT, context)
    kind: int = MessageKind.NORMAL
    if group := reserved.get(Property.SHARDING_KEY):
        write_bytes(out, Metadata.MESSAGE_GROUP, group)
        kind = MessageKind.FIFO
    due_ms = reserved.get(Property.DELIVER_AT) or reserved.get(Property.DUE)
    if due_ms and due_ms.isdigit() and len(due_ms) < 20 and int(due_ms) > 0:
        write_time(out, Metadata.DUE_TIME, _in_range(int(due_ms)))
        kind = MessageKind.DELAY
    if Property.TRANSACTION_ID in reserved:
        kind = MessageKind.TRANSACTION
    write_number(out, Metadata.KIND, kind)


def _write_storage_metadata(out: BytesWriter, record: Record, reserved: dict[str, bytes]) -> None:
    message_id = reserved.get(Property.UNIQ_KEY) or record.offset_id().encode()
    write_bytes(out, Metadata.MESSAGE_ID, message_id)
    write_time(out, Metadata.BORN_TIME, _in_range(record.born_time_ms))
    write_bytes(out, Metadata.BORN_HOST, reserved.get(Property.BORN_HOST) or _address(record.born_host))
    write_time(out, Metadata.STORE_TIME, _in_range(record.store_time_ms))
    write_bytes(out, Metadata.STORE_HOST, _address(record.store_host))
    write_number(out, Metadata.QUEUE_ID, record.queue_id)
    write_number(out, Metadata.QUEUE_OFFSET, record.queue_offset)
    if record.topic.startswith(DLQ_PREFIX) and Property.RETRY_TOPIC in reserved:
        origin = reserved.get(Property.ORIGIN_MESSAGE_ID, message_id)
        write_pair(out, Metadata.DEAD_LETTER_OF, reserved[Property.RETRY_TOPIC], origin)


def _address(host: bytes) -> bytes:
    address = _addresses.get(host)
    if address is None:
        if len(_addresses) >= _MAX_ADDRESSES:
            _addresses.clear()
        address = _addresses[host] = host_address(host).encode()
    return address


def _write_body_metadata(out: BytesWriter, body: Body) -> None:
    digest = BytesWriter()
    write_number(digest, fields.Digest.ALGORITHM, _MD5)
    write_text(digest, fields.Digest.HEX, body.md5)
    write_bytes(out, Metadata.DIGEST, digest.getvalue())
    write_number(out, Metadata.ENCODING, body.encoding)
