"""Writes protobuf fields, for the replies that go with every message. The library is slow to build those."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from liftmq.proxy.codec import fields

_LOW_57_BITS: Final = 0x01FF_FFFF_FFFF_FFFF  # Makes a shift by 7 unsigned, so a negative number ends too.
_LENGTH_DELIMITED: Final = 2


def _write_varint(out: BytesWriter, number: i64) -> None:
    while number < 0 or number > 0x7F:
        out.append(u8(number & 0x7F | 0x80))
        number = number >> 7 & _LOW_57_BITS
    out.append(u8(number))


def write_number(out: BytesWriter, field: i64, number: i64) -> None:
    _write_varint(out, field << 3)
    _write_varint(out, number)


def write_length(out: BytesWriter, field: i64, size: i64) -> None:
    """The start of a field whose `size` bytes follow."""
    _write_varint(out, field << 3 | _LENGTH_DELIMITED)
    _write_varint(out, size)


def write_bytes(out: BytesWriter, field: i64, data: bytes) -> None:
    """Also for a message that is encoded already."""
    write_length(out, field, len(data))
    out.write(data)


def write_text(out: BytesWriter, field: i64, text: str) -> None:
    write_bytes(out, field, text.encode())


def write_pair(out: BytesWriter, field: i64, first: bytes, second: bytes) -> None:
    """A message whose first two fields are texts: a `Pair` or a `DeadLetterOrigin`."""
    pair = BytesWriter()
    write_bytes(pair, 1, first)
    write_bytes(pair, 2, second)
    write_bytes(out, field, pair.getvalue())


def write_time(out: BytesWriter, field: i64, time_ms: i64) -> None:
    write_length(out, field, 0)
    start = i64(len(out))
    write_number(out, fields.Time.SECONDS, time_ms // 1000)
    write_number(out, fields.Time.NANOS, time_ms % 1000 * 1_000_000)
    out[start - 1] = u8(len(out) - start)  # Two numbers are short enough for a length of one byte.
