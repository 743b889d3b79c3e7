# cython: boundscheck=False, wraparound=False, cdivision=True
"""Checks a header's signature, which `protocol.remoting.signature` defines."""

from hashlib import sha1

import cython

if not cython.compiled:
    from liftmq.kernel.headers import Header
    from liftmq.kernel.raw import In, Out, copy, i64, put_sha1, resize, spells


class Verifier:
    """HMAC-SHA1 with one secret: two hashes, each of which begins with a block made from the key."""

    def __init__(self, secret: bytes) -> None:
        key: bytes = (sha1(secret).digest() if len(secret) > 64 else secret).ljust(64, b"\0")
        self._inner = bytes([byte ^ 0x36 for byte in key])
        self._outer = bytes([byte ^ 0x5C for byte in key])
        self._order = [0] * 48  # The header's fields, by name.

    def verifies(self, header: Header, frames: In, work: bytearray) -> bool:
        """Whether the frame that `header` has read is signed with the secret. `work` is room to work in."""
        if not self._sort(header):
            return False
        signature: i64 = -1
        token: i64 = -1
        field: i64
        for field in range(header.field_count):
            if spells(header.text, header.name_start[field], header.name_end[field], b"Signature"):
                signature = field
            elif spells(header.text, header.name_start[field], header.name_end[field], b"SecurityToken"):
                token = field
        if signature < 0:
            return False
        if self._matches(header, frames, work, signature, -1):
            return True
        return token >= 0 and self._matches(header, frames, work, signature, token)  # Go leaves it unsigned.

    def _matches(self, header: Header, frames: In, work: bytearray, signature: i64, left_out: i64) -> bool:
        text: In = header.text
        out: Out = resize(work, 64 + 20 + len(header.text) + header.frame_end - header.body_start)
        at: i64 = copy(out, 0, self._inner, 0, 64)
        index: i64
        for index in range(header.field_count):  # The values are separate parts of `text`, so they fit.
            field: i64 = self._order[index]
            if field != signature and field != left_out:
                at = copy(out, at, text, header.value_start[field], header.value_end[field])
        put_sha1(out, 64, out, 0, copy(out, at, frames, header.body_start, header.frame_end))
        copy(out, 0, self._outer, 0, 64)
        out[put_sha1(out, 0, out, 0, 64 + 20)] = 0
        return _is_base64_of(text, header.value_start[signature], header.value_end[signature], out)

    def _sort(self, header: Header) -> bool:
        """False if a name comes twice. UTF-8 sorts by its bytes as text does by its characters."""
        text: In = header.text
        field: i64
        for field in range(header.field_count):
            place: i64 = field
            while place > 0:
                difference: i64 = _compare(header, text, self._order[place - 1], field)
                if difference == 0:
                    return False
                if difference < 0:
                    break
                self._order[place] = self._order[place - 1]
                place -= 1
            self._order[place] = field
        return True


@cython.cfunc
def _is_base64_of(text: In, start: i64, end: i64, digest: In) -> bool:
    """A zero byte follows the digest's twenty. The time taken does not tell where the two differ."""
    if end - start != 28:
        return False
    alphabet: In = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
    difference: i64 = text[end - 1] ^ ord("=")
    index: i64
    for index in range(27):
        bit: i64 = 6 * index
        pair: i64 = digest[bit // 8] << 8 | digest[bit // 8 + 1]
        difference |= text[start + index] ^ alphabet[pair >> (10 - bit % 8) & 63]
    return difference == 0


@cython.cfunc
@cython.inline
def _compare(header: Header, text: In, first: i64, second: i64) -> i64:
    one: i64 = header.name_start[first]
    other: i64 = header.name_start[second]
    while one < header.name_end[first] and other < header.name_end[second]:
        if text[one] != text[other]:
            return text[one] - text[other]
        one, other = one + 1, other + 1
    return (header.name_end[first] - one) - (header.name_end[second] - other)
