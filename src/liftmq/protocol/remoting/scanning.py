"""A short cut from the JSON that Java and the SDK write to the fields of the hottest requests.

Decoding a header into a dictionary costs more than storing a message. A scanner takes only the plainest
spelling and gives up on anything else, which the general decoder then reads or refuses.
"""

from typing import Final

from librt.strings import read_i8
from mypy_extensions import i64, mypyc_attr

from liftmq.protocol.message.properties import is_at
from liftmq.protocol.remoting.command import Command

QUOTE: Final = 0x22
BACKSLASH: Final = 0x5C
FAILED: Final = -1

_COMMA: Final = 0x2C
_COLON: Final = 0x3A
_CLOSE: Final = 0x7D
_MAX_DIGITS: Final = 18
_NO_FIELDS: Final[dict[str, str]] = {}


@mypyc_attr(acyclic=True)
class Scanned(Command):
    """A command that a scanner has read. Its `fields` are empty: `frames.with_fields` decodes them."""

    def __init__(self, code: int, data: bytes, start: i64, end: i64) -> None:
        super().__init__(code, _NO_FIELDS, version=0)
        self.data = data
        self.start = start
        self.end = end


class HeaderScanner:
    """Walks one JSON header, and hands each field to a subclass.

    A method that takes a position returns the position after what it has read, or FAILED. `last` is the
    position of the header's closing brace, which ends every number and fails every string.
    """

    def __init__(self, needed: i64) -> None:
        self.number: i64 = 0
        # A bit for each field that the request cannot do without.
        self.found: i64 = 0
        self._needed = needed

    def scan(self, data: bytes, start: i64, end: i64) -> Scanned | None:
        """The command in `data[start:end]`, or None to leave it to the general decoder."""
        raise NotImplementedError

    def field(self, data: bytes, name: i64, at: i64, last: i64) -> i64:
        """The field whose name starts at `name`, and whose text at `at`, three bytes after the name."""
        raise NotImplementedError

    def fill(self, command: Scanned, at: i64) -> bool:
        """Read from the first field to the end. True if all was plain and no needed field was missing."""
        data, last = command.data, command.end - 1
        if data[last] != _CLOSE:
            return False
        self.found = 0
        at = self._fields(data, at, last)
        while at != FAILED and data[at] == _COMMA:
            at = self._outer_entry(data, at + 1, last, command)
        return at == last and self.found == self._needed

    def _fields(self, data: bytes, at: i64, last: i64) -> i64:
        while True:
            value = _after_name(data, at, last)
            if value == FAILED or value + 2 >= last or data[value] != _COLON or data[value + 1] != QUOTE:
                return FAILED
            at = self.field(data, at + 1, value + 2, last)
            if at == FAILED or at >= last:
                return FAILED
            if data[at] == _CLOSE:
                return at + 1
            if data[at] != _COMMA:
                return FAILED
            at += 1

    def _outer_entry(self, data: bytes, at: i64, last: i64, command: Scanned) -> i64:
        value = _after_name(data, at, last)
        if value == FAILED or value + 1 >= last or data[value] != _COLON:
            return FAILED
        name, name_end = at + 1, value - 1
        if data[value + 1] == QUOTE:
            if spells(data, name, name_end, b"language") or spells(
                data, name, name_end, b"serializeTypeCurrentRPC"
            ):
                return after_text(data, value + 2, last)
            return FAILED
        after = self._integer(data, value + 1, last, True)
        if spells(data, name, name_end, b"opaque"):
            command.opaque = self.number
        elif spells(data, name, name_end, b"flag"):
            command.flag = self.number
        elif spells(data, name, name_end, b"version"):
            command.version = self.number
        else:
            return FAILED
        return after

    def quoted_integer(self, data: bytes, at: i64, last: i64, is_int32: bool) -> i64:
        """Read an integer and its closing quote, and leave the value in `number`."""
        after = self._integer(data, at, last, is_int32)
        if after == FAILED or data[after] != QUOTE:
            return FAILED
        return after + 1

    def _integer(self, data: bytes, at: i64, last: i64, is_int32: bool) -> i64:
        is_negative = data[at] == 0x2D
        first = at = at + 1 if is_negative else at
        number: i64 = 0
        while at < last and at - first < _MAX_DIGITS:
            digit = i64(read_i8(data, at)) - 0x30
            if digit < 0 or digit > 9:
                break
            number = number * 10 + digit
            at += 1
        if at == first or (data[first] == 0x30 and at > first + 1) or (is_int32 and number > 0x7FFF_FFFF):
            return FAILED
        self.number = -number if is_negative else number
        return at


def opens_with(data: bytes, start: i64, end: i64, opening: bytes) -> bool:
    return end - start > i64(len(opening)) and is_at(data, start, opening)


def _after_name(data: bytes, at: i64, last: i64) -> i64:
    if data[at] == QUOTE:
        return after_text(data, at + 1, last)
    return FAILED


def after_text(data: bytes, at: i64, last: i64) -> i64:
    """Past the closing quote of ASCII text with no escapes."""
    while at < last:
        byte = i64(read_i8(data, at))  # Signed, so what is not ASCII is below 0x20 too.
        if byte == QUOTE:
            return at + 1
        if byte < 0x20 or byte == BACKSLASH:
            break
        at += 1
    return FAILED


def spells(data: bytes, start: i64, end: i64, word: bytes) -> bool:
    return end - start == i64(len(word)) and is_at(data, start, word)
