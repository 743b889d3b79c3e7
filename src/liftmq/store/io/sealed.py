"""Sealed files: the checksummed format of liftmq's own small files.

One holds `LMQ` and a zero byte, a CRC-32 of the rest, a 16-bit format version, and MessagePack.
"""

from collections.abc import Iterator
from typing import Final, TypeVar

import msgspec
from isal.isal_zlib import crc32

from liftmq.errors import StartError
from liftmq.protocol.errors import MalformedError
from liftmq.store.io.rows import Part, encode, pieces_of

FORMAT_VERSION: Final = 1
_MAGIC: Final = b"LMQ\0"

T = TypeVar("T")


def seal(value: object) -> bytes:
    covered = FORMAT_VERSION.to_bytes(2) + encode(value)
    return _head(crc32(covered)) + covered


def seal_synced(log_offset: int) -> bytes:
    """What `Layout.synced` holds: a log offset up to which the commit log is on the disk."""
    return seal(log_offset.to_bytes(8))  # Of one length, so that it can be overwritten in place.


def seal_in_pieces(parts: list[Part]) -> Iterator[bytes]:
    """For a value that is already encoded, and too large to be held twice."""
    covered = [FORMAT_VERSION.to_bytes(2), *parts]
    crc = 0
    for piece in pieces_of(covered):
        crc = crc32(piece, crc)
    return pieces_of([_head(crc), *covered])


def _head(crc: int) -> bytes:
    return _MAGIC + (crc & 0x7FFF_FFFF).to_bytes(4)  # Without the sign bit, as in a record.


def unseal(data: bytes, shape: type[T]) -> T:
    if len(data) <= 10 or data[:8] != _head(crc32(data[8:])):
        raise MalformedError("it is damaged")
    require_known_format(int.from_bytes(data[8:10]))
    return msgspec.msgpack.decode(data[10:], type=shape)


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise StartError(
            f"The store has format {version}, and this liftmq reads up to {FORMAT_VERSION}: upgrade liftmq."
        )
