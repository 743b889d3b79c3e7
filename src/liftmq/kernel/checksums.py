# cython: boundscheck=False, wraparound=False, cdivision=True
"""The checksum that ends each record: the property `__CRC32#`, which covers all the bytes before it."""

import cython

if not cython.compiled:
    from liftmq.kernel.raw import In, Out, copy, crc, equal, i64, put_word, spells

# The property takes 20 bytes: its name, a separator, ten digits and a separator. The digits come least
# significant first, as Apache's broker writes them. This table has them in threes.
_DIGITS = cython.declare(bytes, b"".join([(b"%03d" % number)[::-1] for number in range(1000)]))


def put_checksum(out: Out, start: i64, at: i64) -> i64:
    """Close the record that begins at `start` and has been written up to `at`."""
    value: i64 = crc(out, start, at)
    digits: In = _DIGITS
    at = put_word(out, at, b"__CRC32#\x01")
    _: i64
    for _ in range(3):
        at = copy(out, at, digits, 3 * (value % 1000), 3 * (value % 1000) + 3)
        value //= 1000
    out[at] = 48 + value
    out[at + 1] = 2
    return at + 2


def has_checksum(data: In, start: i64, end: i64) -> bool:
    """Whether a record matches its checksum. The caller has found it to lie in `data`."""
    at: i64 = end - 20
    if at - start < 91 or not spells(data, at, at + 9, b"__CRC32#\x01"):  # No record is shorter.
        return False
    value: i64 = crc(data, start, at)
    digits: In = _DIGITS
    group: i64
    for group in range(3):
        if not equal(data, at + 9 + 3 * group, digits, 3 * (value % 1000), 3):
            return False
        value //= 1000
    return data[end - 2] == 48 + value and data[end - 1] == 2


def is_intact_at(data: bytes, start: i64, end: i64) -> bool:
    """`has_checksum` for callers outside the kernel."""
    return 0 <= start <= end <= len(data) and has_checksum(data, start, end)
