"""The headers of gRPC calls: those that the proxy reads, and those that it answers with."""

from enum import IntEnum
from typing import Final
from urllib.parse import quote

from mypy_extensions import mypyc_attr

Fields = tuple[tuple[bytes, bytes], ...]

OPENING: Final[Fields] = ((b":status", b"200"), (b"content-type", b"application/grpc"))
SUCCESS: Final[Fields] = ((b"grpc-status", b"0"),)
_OVERHEAD: Final = 128
_UNIT_SECONDS: Final = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


class GrpcStatus(IntEnum):
    """How a call ends when the protocol's own status cannot say it."""

    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


def trailers_of(status: GrpcStatus, text: str) -> Fields:
    return (b"grpc-status", b"%d" % status), (b"grpc-message", quote(text, " ,:/`'()").encode())


@mypyc_attr(acyclic=True)
class Headers:
    """A missing one is empty."""

    def __init__(self, fields: Fields) -> None:
        self.size = 0  # Of them all, as the bounds count it.
        self.path = b""
        self.client_id = b""
        self.language = b""
        self.version = b""
        self.date = b""
        self.authorization = b""
        self._timeout = b""
        for name, value in fields:
            self.size += len(name) + len(value) + _OVERHEAD
            if name == b":path":
                self.path = value
            elif name == b"x-mq-client-id":
                self.client_id = value
            elif name == b"x-mq-language":
                self.language = value
            elif name == b"x-mq-client-version":
                self.version = value
            elif name == b"x-mq-date-time":
                self.date = value
            elif name == b"authorization":
                self.authorization = value
            elif name == b"grpc-timeout":
                self._timeout = value

    def timeout(self) -> float | None:
        text = self._timeout
        if not (len(text) <= 9 and text[:-1].isdigit() and text[-1:] in _UNIT_SECONDS):
            return None
        return int(text[:-1]) * _UNIT_SECONDS[text[-1:]]
