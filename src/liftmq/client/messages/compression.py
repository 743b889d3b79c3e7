"""The body codecs that RocketMQ's clients share."""

import mmap
import zlib
from typing import Final, Literal

from liftmq.protocol.codes import SysFlag
from liftmq.protocol.errors import MalformedError

Compression = Literal["zlib", "lz4", "zstd"]

CODECS: Final = {"zlib": SysFlag.ZLIB, "lz4": SysFlag.LZ4, "zstd": SysFlag.ZSTD}
COMPRESS_FROM: Final = 4096
MAX_UNPACKED: Final = 128 * 1024 * 1024
PIECE: Final = 512 * 1024


def compress(body: bytes, codec: str) -> tuple[bytes, int]:
    """The bytes to send and their sysFlag. A body that does not shrink goes as it is."""
    if codec == "zlib":
        packed = zlib.compress(body, 3)
    else:
        import cramjam

        if codec == "lz4":
            # Java cannot read linked blocks, which are the default, and drops such a message silently.
            frame = cramjam.lz4.Compressor(level=0, block_linked=False)
            frame.compress(body)
            packed = bytes(frame.finish())
        else:
            packed = bytes(cramjam.zstd.compress(body))
    return (packed, SysFlag.COMPRESSED | CODECS[codec]) if len(packed) < len(body) else (body, 0)


def decompress(body: bytes, sys_flag: int) -> bytes:
    return b"".join(unpack(body, sys_flag, MAX_UNPACKED)) if sys_flag & SysFlag.COMPRESSED else body


def unpack(body: bytes, sys_flag: int, limit: int) -> list[bytes]:
    """The plain body, in pieces of up to PIECE bytes. Unpacking stops at `limit`."""
    if not sys_flag & SysFlag.COMPRESSED:
        return [body[at : at + PIECE] for at in range(0, len(body), PIECE)]
    codec = sys_flag & SysFlag.CODEC_MASK
    if codec in (0, SysFlag.ZLIB):
        pieces = _inflate(body, limit)
    elif codec in (SysFlag.LZ4, SysFlag.ZSTD):
        pieces = _unframe(body, codec, limit)
    else:
        raise MalformedError(f"the body is compressed with codec {codec >> 8}, which is unknown")
    if pieces is None:
        raise MalformedError(f"the compressed body is damaged, or unpacks to over {limit} bytes")
    return pieces


def _inflate(body: bytes, limit: int) -> list[bytes] | None:
    stream = zlib.decompressobj()
    pieces: list[bytes] = []
    while not stream.eof and limit > 0:
        try:
            piece = stream.decompress(body, min(PIECE, limit))
        except zlib.error:
            return None
        if not piece:
            break
        pieces.append(piece)
        body, limit = stream.unconsumed_tail, limit - len(piece)
    return pieces if stream.eof else None


def _unframe(body: bytes, codec: int, limit: int) -> list[bytes] | None:
    import cramjam

    unpack_into = cramjam.lz4.decompress_into if codec == SysFlag.LZ4 else cramjam.zstd.decompress_into
    # A frame need not say how long it is, and only a fixed buffer bounds the library's output.
    # A mapping takes memory only where it is written.
    with mmap.mmap(-1, limit, access=mmap.ACCESS_COPY) as buffer:
        try:
            size = unpack_into(body, buffer)
        except (cramjam.DecompressionError, OSError):
            return None
        return [buffer[at : min(at + PIECE, size)] for at in range(0, size, PIECE)]
