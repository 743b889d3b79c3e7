"""SQL92 filters: how a property's text is read as a number or a boolean."""

import re
from functools import lru_cache
from typing import Final

INT32_LIMIT: Final = 2**31
INT64_LIMIT: Final = 2**63

# Python's int() and float() alone would also take "1_000", "inf" and, for integers, spaces.
_INTEGER: Final = re.compile(r"([+-]?)0*(\d{1,19})")
_DOUBLE: Final = re.compile(
    r"([+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)[fFdD]?|([+-]?Infinity)"
)
_BLANKS: Final = "".join(map(chr, range(0x21)))
# Thousands of terms may read one long property, which must not take time for each.
_REMEMBERED: Final = 256


class NotANumberError(Exception):
    """A value was compared with a number and is not one of that type. This rejects the message."""


def read_int32(text: str) -> int:
    return int(text) if _is_short_integer(text) else _read_integer(text, INT32_LIMIT)


def read_int64(text: str) -> int:
    return int(text) if _is_short_integer(text) else _read_integer(text, INT64_LIMIT)


def _is_short_integer(text: str) -> bool:
    return len(text) <= 9 and text.isdecimal()


@lru_cache(maxsize=_REMEMBERED)
def read_double(text: str) -> float:
    match = _DOUBLE.fullmatch(text.strip(_BLANKS))
    if match is None:
        raise NotANumberError
    return float(match[1] or match[2])


def read_boolean(text: str) -> bool:
    return len(text) == 4 and text.lower() == "true"


@lru_cache(maxsize=_REMEMBERED)
def _read_integer(text: str, limit: int) -> int:
    match = _INTEGER.fullmatch(text)
    if match is None:
        raise NotANumberError
    value = int(match[1] + match[2])
    if not -limit <= value < limit:
        raise NotANumberError
    return value
