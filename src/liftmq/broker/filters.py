"""A subscription's expression, turned once into a test of stored records."""

import functools
from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from liftmq.broker.sql92 import MAX_LENGTH, Sql92Error, compile_sql92
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.properties import has_tag_among, hash_text, parse_properties
from liftmq.protocol.record import properties_start
from liftmq.store.selection import Selector


class Filter(Selector):
    def __init__(self, size: int) -> None:
        super().__init__(size == 0)
        self.size = size  # Its expression's length, which its memory grows with.


EVERYTHING: Final = Filter(0)


class _TagFilter(Filter):
    def __init__(self, tags: frozenset[str], size: int) -> None:
        super().__init__(size)
        self._tags = {tag.encode() for tag in tags}
        self._codes = {hash_text(tag) for tag in tags}
        # A bit for the low end of each code, which rules most others out without a look-up.
        self._code_bits: i64 = sum({1 << (code & 31) for code in self._codes})

    def may_want(self, tag_code: i64) -> bool:
        return self._code_bits >> (tag_code & 31) & 1 != 0 and tag_code in self._codes

    def wants(self, data: bytes, start: i64, end: i64) -> bool:
        """Different tags can share a code."""
        return has_tag_among(data, properties_start(data, start), end, self._tags)


class _SqlFilter(Filter):
    def __init__(self, matches: Callable[[dict[str, str]], bool], size: int) -> None:
        super().__init__(size)
        self.is_costly = True
        self._matches = matches

    def wants(self, data: bytes, start: i64, end: i64) -> bool:
        return self._matches(parse_properties(data[properties_start(data, start) : end]))


def tags_of(expression: str) -> frozenset[str]:
    """None of them for an expression that takes every message."""
    if expression.strip() == "*":
        return frozenset()
    return frozenset([tag.strip(" \t\r\n") for tag in expression.split("||")]) - {""}


def filter_for(kind: str | None, expression: str | None, allow_sql: bool) -> Filter:
    if expression is not None and len(expression) > MAX_LENGTH:
        raise Refusal(Status.SUBSCRIPTION_PARSE_FAILED, f"a filter has at most {MAX_LENGTH} characters")
    is_sql = kind == "SQL92"
    if kind and kind != "TAG" and not is_sql:
        raise Refusal(Status.SUBSCRIPTION_PARSE_FAILED, f"a filter is TAG or SQL92, and not {quoted(kind)}")
    if is_sql and not allow_sql:
        raise Refusal(Status.SYSTEM_ERROR, "SQL92 filters are off: set enablePropertyFilter=true")
    text = expression or ""
    compiled = _cached_short(is_sql, text) if len(text) <= 1024 else _cached_long(is_sql, text)
    if isinstance(compiled, str):
        raise Refusal(Status.SUBSCRIPTION_PARSE_FAILED, compiled)
    return compiled


def _tag_filter(expression: str) -> Filter:
    tags = tags_of(expression)
    return _TagFilter(tags, len(expression)) if tags else EVERYTHING


def _sql_filter(expression: str) -> Filter | str:
    """The error's text is a result too, so that a client that repeats a bad expression costs little."""
    try:
        matches = compile_sql92(expression)
    except Sql92Error as error:
        return str(error)
    return _SqlFilter(matches, max(len(expression), 1))


def _filter(is_sql: bool, expression: str) -> Filter | str:
    return _sql_filter(expression) if is_sql else _tag_filter(expression)


# Two caches, so that long expressions cannot take much memory.
_cached_short: Final = functools.lru_cache(maxsize=2048)(_filter)
_cached_long: Final = functools.lru_cache(maxsize=64)(_filter)
