"""The values that a producer's user passes in and gets back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import TypedDict

import msgspec

from liftmq.client.times import check_count, seconds
from liftmq.protocol.bodies.common import MessageQueue

Body = bytes | bytearray | memoryview | str
Selector = Callable[[Sequence[MessageQueue]], MessageQueue]


class MessageOptions(TypedDict, total=False):
    tag: str | None
    keys: str | Iterable[str] | None
    properties: Mapping[str, str] | None
    order_key: str | None
    selector: Selector | None
    message_id: str | None


class SendOptions(MessageOptions, total=False):
    delay: float | timedelta | None
    deliver_at: datetime | None
    delay_level: int | None


@dataclass(frozen=True)
class BatchEntry:
    """A message of `send_batch` that is more than a body."""

    body: Body
    _: KW_ONLY
    tag: str | None = None
    keys: str | Iterable[str] | None = None
    properties: Mapping[str, str] | None = None
    message_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How messages that are sent at about the same time come to share a request."""

    max_messages: int = 1024
    max_bytes: int = 256 * 1024
    # How long `submit` may hold a message back for company. `send` never waits.
    linger: float = 0.0
    # With this much unconfirmed, senders wait.
    buffer_bytes: int = 4 * 1024 * 1024

    def __post_init__(self) -> None:
        check_count("max_messages", self.max_messages, 1, 8192)
        check_count("max_bytes", self.max_bytes, 1, 4 * 1024 * 1024)
        check_count("buffer_bytes", self.buffer_bytes, 1)
        seconds("linger", self.linger)


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """The broker's word that it has stored a message."""

    message_id: str
    topic: str
    queue: MessageQueue
    # The place in the queue. A delayed or transactional message gets its real one later.
    offset: int
    offset_id: str
    recall_handle: str | None = None
