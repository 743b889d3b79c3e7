"""The answer to a request. It has a module of its own because compiling would drop its docstring."""

from typing import NamedTuple

from liftmq.client.messages.reserved import RESERVED


class Reply(NamedTuple):
    """The answer to a `request`, with the properties that the application gave it."""

    body: bytes
    properties: dict[str, str]


def reply_of(body: bytes, properties: dict[str, str]) -> Reply:
    return Reply(body, {name: value for name, value in properties.items() if name not in RESERVED})
