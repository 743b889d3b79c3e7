# cython: boundscheck=False, wraparound=False, cdivision=True
"""Tests a record against a consumer's filter, where the record lies. No matcher changes once it is made."""

from collections.abc import Callable, Iterable

import cython

if not cython.compiled:
    from liftmq.kernel.layout import properties_start
    from liftmq.kernel.raw import In, find, get_i64, i64, spells, take_text
    from liftmq.kernel.text import java_hash


class Words:
    """A set that is searched by halves. A client chooses the words, and could make their hashes collide."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted(sorted({word.encode() for word in words}), key=len)

    def index_of(self, data: In, start: i64, end: i64) -> i64:
        """In `words`, or -1."""
        low: i64 = 0
        high: i64 = len(self.words)
        while low < high:
            middle: i64 = (low + high) >> 1
            difference: i64 = _compare(self.words[middle], data, start, end)
            if difference == 0:
                return middle
            if difference < 0:
                low = middle + 1
            else:
                high = middle
        return -1


@cython.cfunc
@cython.inline
def _compare(word: bytes, data: In, start: i64, end: i64) -> i64:
    """By length first, and then by bytes."""
    letters: In = word
    if len(word) != end - start:
        return len(word) - (end - start)
    index: i64
    for index in range(end - start):
        if letters[index] != data[start + index]:
            return letters[index] - data[start + index]
    return 0


class Matcher:
    """This one takes every record."""

    def may_want(self, tag_code: i64) -> bool:
        """The first test, on the consume queue entry alone. False saves reading the record."""
        return True

    def wants(self, data: In, start: i64, end: i64) -> bool:
        """The second test, on the record, which the caller has found to lie in `data`."""
        return True

    def matches(self, record: bytes) -> bool:
        """`wants` for callers outside the kernel."""
        return self.wants(record, 0, len(record))


class TagMatcher(Matcher):
    """Rules most messages out by the tag's hash code. Tags can share a code, so the tag itself decides."""

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = Words(tags)
        codes: set[int] = set()
        tag: bytes
        for tag in self._tags.words:
            codes.add(java_hash(tag, 0, len(tag), 0))
        self._codes = b"".join([code.to_bytes(8, "big", signed=True) for code in sorted(codes)])

    def may_want(self, tag_code: i64) -> bool:
        codes: In = self._codes
        low: i64 = 0
        high: i64 = len(self._codes) >> 3
        while low < high:
            middle: i64 = (low + high) >> 1
            code: i64 = get_i64(codes, 8 * middle)
            if code == tag_code:
                return True
            if code < tag_code:
                low = middle + 1
            else:
                high = middle
        return False

    def wants(self, data: In, start: i64, end: i64) -> bool:
        at: i64 = properties_start(data, start, end)
        while 0 <= at < end:
            stop: i64 = find(data, 2, at, end)
            is_tag: bool = stop - at > 5 and spells(data, at, at + 5, b"TAGS\x01")
            if is_tag and self._tags.index_of(data, at + 5, stop) >= 0:
                return True
            at = stop + 1
        return False


class PropertyMatcher(Matcher):
    """Asks `test`, which is given only the properties that have one of these names."""

    def __init__(self, names: Iterable[str], test: Callable[[dict[str, str]], bool]) -> None:
        self._names = Words(names)
        self._keys = [name.decode() for name in self._names.words]
        self._test = test
        initials: set[bytes] = {name[:1] for name in self._names.words}
        self._is_initial = bytes([bytes([byte]) in initials for byte in range(256)])

    def wants(self, data: In, start: i64, end: i64) -> bool:
        """As Java reads properties: a pair with no value is dropped, and the last of a name wins."""
        at: i64 = properties_start(data, start, end)
        if at < 0:
            return False
        is_initial: In = self._is_initial
        named: dict[str, str] = {}
        while at < end:
            stop: i64 = find(data, 2, at, end)
            if is_initial[data[at]]:  # Most names differ from all that are wanted in their first byte.
                name_end: i64 = find(data, 1, at, stop)
                index: i64 = self._names.index_of(data, at, name_end)
                if index >= 0 and name_end + 1 < stop:
                    named[self._keys[index]] = take_text(data, name_end + 1, stop)
            at = stop + 1
        return self._test(named)
