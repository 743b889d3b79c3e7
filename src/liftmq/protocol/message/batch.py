"""The body of a batch send: `i32 size | i32 0 | i32 0 | i32 flag | i32 n, body | i16 n, properties`."""

from typing import Final

from librt.strings import BytesWriter, read_i32_be, write_i16_be, write_i32_be, write_i64_be
from mypy_extensions import i64

from liftmq.kernel.drafts import Drafts
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.properties import MAX_PROPERTIES
from liftmq.protocol.message.record import Message, drafted_message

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
    drafts = Drafts()
    at, properties_size = drafts.unpack(data, sys_flag, born_time_ms, born_host, MAX_BATCH_COUNT)
    if at == len(data):
        return [drafted_message(drafts, index) for index in range(drafts.count)]
    entry = f"entry {drafts.count + 1} of the batch"
    if drafts.count == MAX_BATCH_COUNT:
        raise MalformedError(f"a batch holds at most {MAX_BATCH_COUNT} messages")
    if len(data) - at < ENTRY_OVERHEAD:
        raise MalformedError(f"{entry} is cut short")
    # Clients let the i16 length overflow, so only the entry's size tells how long the properties are.
    if properties_size > MAX_PROPERTIES:
        raise MalformedError(
            f"the properties of {entry} take {properties_size} bytes, over the limit of {MAX_PROPERTIES}"
        )
    raise MalformedError(f"the lengths in {entry} do not agree")
