# cython: boundscheck=False, wraparound=False, cdivision=True
"""Checks a stored record, and finds its parts. `protocol.message.record` shows the layout.

Any byte of a record may be damaged. The caller has found only that `start` to `end` lies in `data`.
"""

import cython

if not cython.compiled:
    from liftmq.kernel.checksums import has_checksum
    from liftmq.kernel.raw import In, crc, get_i16, get_i32, get_i64, i64, take

_MAGIC = cython.declare(i64, -626_843_481)
_MAGIC_LONG_TOPIC = cython.declare(i64, -626_843_477)
_MIN_RECORD = cython.declare(i64, 91)


@cython.cfunc
@cython.inline
def _body_start(data: In, start: i64) -> i64:
    """Each of two bits in the sys flag says that a host is IPv6, and so 12 bytes longer."""
    sys_flag: i64 = get_i32(data, start + 36)
    return start + 88 + 12 * (sys_flag >> 4 & 1) + 12 * (sys_flag >> 5 & 1)


def properties_start(data: In, start: i64, end: i64) -> i64:
    """They reach to `end`. -1 if this is no record, or its lengths disagree."""
    if end - start < _MIN_RECORD:
        return -1
    body: i64 = _body_start(data, start)
    if body > end - 3:
        return -1
    body_end: i64 = body + get_i32(data, body - 4)
    if not body <= body_end <= end - 3:
        return -1
    topic_end: i64 = -1
    if get_i32(data, start + 4) == _MAGIC:
        topic_end = body_end + 1 + data[body_end]
    elif get_i32(data, start + 4) == _MAGIC_LONG_TOPIC and get_i16(data, body_end) >= 0:
        topic_end = body_end + 2 + get_i16(data, body_end)
    if not 0 <= topic_end <= end - 2 or topic_end + 2 + get_i16(data, topic_end) != end:
        return -1
    return topic_end + 2


def is_sound(data: In, start: i64, end: i64, log_offset: i64, is_foreign: bool) -> bool:
    """Whether it is the undamaged record of this log offset.

    A foreign record was written by Apache's broker, and has only its lengths and its body's checksum.
    """
    if end - start < _MIN_RECORD or get_i32(data, start) != end - start:
        return False
    if get_i64(data, start + 28) != log_offset:
        return False
    if not is_foreign:
        return has_checksum(data, start, end)
    if properties_start(data, start, end) < 0:
        return False
    body: i64 = _body_start(data, start)
    return crc(data, body, body + get_i32(data, body - 4)) == get_i32(data, start + 8)


def properties_of(record: bytes) -> bytes:
    """Just the encoded properties of one sound record."""
    start: i64 = properties_start(record, 0, len(record))
    return take(record, start, len(record)) if start >= 0 else b""


def is_sound_record(record: bytes, log_offset: i64, is_foreign: bool) -> bool:
    """`is_sound` for callers outside the kernel."""
    return is_sound(record, 0, len(record), log_offset, is_foreign)
