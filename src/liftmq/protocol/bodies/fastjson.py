"""JSON bodies in fastjson's dialect, whose map keys may be bare integers or whole objects."""

import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from liftmq.protocol.errors import MalformedError
from liftmq.protocol.remoting.json_header import JSON_ERRORS, encode_json

T = TypeVar("T")

_STRING = rb'"(?:[^"\\]|\\.)*+"'
# A string is matched first, closed or not, so that nothing inside it is taken for a key.
# An object that is a key begins with a quoted name, which tells it from a map with integer keys.
_ODD_KEY = re.compile(
    rb"(?s)"
    + _STRING[:-1]
    + rb'"?|(?P<key>-?\d++|\{(?=\s*+")(?:'
    + _STRING
    + rb'|[^{}"])*+\})(?P<colon>\s*+:)?'
)


def _quote_key(match: re.Match[bytes]) -> bytes:
    return encode_json(match["key"].decode()) + b":" if match["colon"] else match[0]


def decode(data: bytes, shape: type[T]) -> T:
    """Read a body into `shape`. An object that is a key arrives as its JSON text: see `decode_key`."""
    try:
        try:
            return msgspec.json.decode(data, type=shape, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_ODD_KEY.sub(_quote_key, data), type=shape, strict=False)
    except JSON_ERRORS as error:
        raise MalformedError(f"the JSON body is not valid: {error}") from None


def decode_small(data: bytes, shape: type[T], max_size: int = 1 << 19) -> T:
    """For a request that never needs more. Decoding a whole frame would keep a server's loop too long."""
    if len(data) > max_size:
        raise MalformedError(f"the body takes {len(data)} bytes, and this request takes at most {max_size}")
    return decode(data, shape)


def decode_key(key: str, shape: type[T]) -> T:
    return decode(key.encode(), shape)


def encode(value: object) -> bytes:
    """Standard JSON with no whitespace, which the Go client depends on."""
    return encode_json(value)


def bare_keys(table: Mapping[T, object]) -> msgspec.Raw:
    """A map for `encode` to write with its integer or object keys unquoted."""
    pairs = (encode_json(key) + b":" + encode_json(value) for key, value in table.items())
    return msgspec.Raw(b"{" + b",".join(pairs) + b"}")
