"""The body of a batch send: `i32 size | i32 0 | i32 0 | i32 flag | i32 n, body | i16 n, properties`."""

from typing import Final

from librt.strings import BytesWriter, read_i32_be, read_u16_be, write_i16_be, write_i32_be, write_i64_be
from mypy_extensions import i64

from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.properties import MAX_PROPERTIES
from liftmq.protocol.message.record import Message

ENTRY_OVERHEAD: Final = 22
# The reply lists an id for each, and must fit a header.
MAX_BATCH_COUNT: Final = 65_536


def write_batch_entry(out: BytesWriter, body: bytes, properties: bytes, flag: int = 0) -> None:
    write_i32_be(out, ENTRY_OVERHEAD + len(body) + len(properties))
    write_i64_be(out, 0)
    write_i32_be(out, flag)
    write_i32_be(out, len(body))
    out.write(body)
    write_i16_be(out, len(properties))
    out.write(properties)


def has_more_entries_than(data: bytes, count: int) -> bool:
    """Count without unpacking. It does not check that the batch is well formed."""
    at: i64 = 0
    for _ in range(count):
        if len(data) - at < ENTRY_OVERHEAD:
            return False
        at += max(i64(read_i32_be(data, at)), i64(ENTRY_OVERHEAD))
    return at < len(data)


def decode_batch(data: bytes, sys_flag: int, born_time_ms: int, born_host: bytes) -> list[Message]:
    messages: list[Message] = []
    at: i64 = 0
    while at < len(data):
        if len(messages) == MAX_BATCH_COUNT:
            raise MalformedError(f"a batch holds at most {MAX_BATCH_COUNT} messages")
        if len(data) - at < ENTRY_OVERHEAD:
            raise MalformedError(f"entry {len(messages) + 1} of the batch is cut short")
        end = at + i64(read_i32_be(data, at))
        body_end = at + 20 + i64(read_i32_be(data, at + 16))
        if not at + 20 <= body_end <= end - 2 or end > len(data):
            raise MalformedError(f"the lengths in entry {len(messages) + 1} of the batch do not agree")
        # Clients let the i16 length overflow, so only the entry's size tells how long the properties are.
        length = end - body_end - 2
        if length > MAX_PROPERTIES:
            raise MalformedError(
                f"the properties of entry {len(messages) + 1} of the batch take {length} bytes, "
                f"over the limit of {MAX_PROPERTIES}"
            )
        if length != i64(read_u16_be(data, body_end)):
            raise MalformedError(f"the lengths in entry {len(messages) + 1} of the batch do not agree")
        flag = int(read_i32_be(data, at + 12))
        body = data[at + 20 : body_end]
        messages.append(Message(body, data[body_end + 2 : end], flag, sys_flag, born_time_ms, born_host))
        at = end
    return messages
