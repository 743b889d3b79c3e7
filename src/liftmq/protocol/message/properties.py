"""Message properties: `name 0x01 value 0x02`, repeated, in UTF-8 and with no escaping."""

from collections.abc import Mapping
from typing import Final

from librt.strings import read_i8, read_i32_le
from mypy_extensions import i64

from liftmq.kernel.properties import PropertyIndex as PropertyIndex
from liftmq.kernel.text import hash_text as hash_text

MAX_PROPERTIES: Final = 32_767
# The rest is kept for what a broker adds when it delays, retries or dead-letters a message.
MAX_SENT_PROPERTIES: Final = 32_000


class Property:
    """The property names that have a meaning to a broker or a client."""

    TAGS: Final = "TAGS"
    KEYS: Final = "KEYS"
    UNIQ_KEY: Final = "UNIQ_KEY"
    WAIT: Final = "WAIT"
    SHARDING_KEY: Final = "__SHARDINGKEY"
    CLUSTER: Final = "CLUSTER"
    REGION: Final = "MSG_REGION"
    TRACE_ON: Final = "TRACE_ON"
    CHECKSUM: Final = "__CRC32#"
    POP_HANDLE: Final = "POP_CK"
    DELAY_LEVEL: Final = "DELAY"
    DELAY_SECONDS: Final = "TIMER_DELAY_SEC"
    DELAY_MILLIS: Final = "TIMER_DELAY_MS"
    DELIVER_AT: Final = "TIMER_DELIVER_MS"
    ONS_DELIVER_AT: Final = "__STARTDELIVERTIME"
    DUE: Final = "TIMER_OUT_MS"  # When a stored timer fires.
    REAL_TOPIC: Final = "REAL_TOPIC"
    REAL_QUEUE_ID: Final = "REAL_QID"
    RETRY_TOPIC: Final = "RETRY_TOPIC"
    ORIGIN_MESSAGE_ID: Final = "ORIGIN_MESSAGE_ID"
    TRANSACTIONAL: Final = "TRAN_MSG"
    PRODUCER_GROUP: Final = "PGROUP"
    TRANSACTION_ID: Final = "__transactionId__"
    CHECK_TIMES: Final = "TRANSACTION_CHECK_TIMES"
    IMMUNITY: Final = "CHECK_IMMUNITY_TIME_IN_SECONDS"
    ONS_IMMUNITY: Final = "CheckImmunityTimeInSeconds"
    CORRELATION_ID: Final = "CORRELATION_ID"
    REPLY_TO_CLIENT: Final = "REPLY_TO_CLIENT"
    TTL: Final = "TTL"
    MESSAGE_TYPE: Final = "MSG_TYPE"
    BORN_HOST: Final = "__BORNHOST"
    TRACE_CONTEXT: Final = "TRACE_CONTEXT"
    WHOLE_KEYS: Final = "__WHOLE_KEYS"
    FIRST_PLACE: Final = "__FIRST_PLACE"  # On a rewritten copy: the original's offsets and store time.
    DELAY_STARTED_AT: Final = "__PARKED_MS"
    MOVED_FROM: Final = "__MOVED_FROM"  # On an imported pop retry: the original's log offset.
    PRIORITY: Final = "_SYS_MSG_PRIORITY_"
    LITE_TOPIC: Final = "__LITE_TOPIC"
    MULTI_DISPATCH: Final = "INNER_MULTI_DISPATCH"


def parse_properties(data: bytes, errors: str = "replace") -> dict[str, str]:
    """As Java reads them: a pair with no name or no value is dropped, and the last of a name wins."""
    properties: dict[str, str] = {}
    for pair in data.decode("utf-8", errors).split("\x02"):
        name, _, value = pair.partition("\x01")
        if name and value:
            properties[name] = value
    return properties


def encode_properties(properties: Mapping[str, str], errors: str = "strict") -> bytes:
    return "".join([name + "\x01" + value + "\x02" for name, value in properties.items()]).encode(
        "utf-8", errors
    )


# A name as a little-endian number.
_TAGS: Final = 0x5347_4154


def _name_end(data: bytes, start: i64, size: i64) -> i64:
    at = start
    while at < size and not 1 <= read_i8(data, at) <= 2:
        at += 1
    return at


def _value_end(data: bytes, start: i64, size: i64) -> i64:
    """`start` is the end of the name."""
    at = start
    if at < size and read_i8(data, at) == 1:
        at += 1
    while at + 4 <= size:  # Four at a time, while none of them is below 3.
        word = i64(read_i32_le(data, at))
        if (word - 0x0303_0303) & ~word & 0x8080_8080:
            break
        at += 4
    while at < size and read_i8(data, at) != 2:
        at += 1
    return at


def has_tag_among(data: bytes, start: i64, size: i64, tags: set[bytes]) -> bool:
    """Whether the encoded properties between `start` and `size` have one of these tags."""
    while start < size:
        name_end = _name_end(data, start, size)
        end = _value_end(data, name_end, size)
        if name_end - start == 4 and read_i32_le(data, start) == _TAGS and data[name_end + 1 : end] in tags:
            return True
        start = end + 1
    return False


def is_at(data: bytes, at: i64, word: bytes) -> bool:
    """Whether a word of four bytes or more is at `at`. The caller makes sure that it would fit there."""
    last = i64(len(word)) - 4
    index: i64 = 0
    while index < last:
        if read_i32_le(data, at + index) != read_i32_le(word, index):
            return False
        index += 4
    return read_i32_le(data, at + last) == read_i32_le(word, last)
