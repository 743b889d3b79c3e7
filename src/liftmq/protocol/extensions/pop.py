"""Receiving on lease: what is asked and answered, as values and as liftmq's own Remoting requests."""

from typing import Annotated, Final, Literal, NamedTuple, TypeVar

import msgspec

from liftmq.protocol.codes import Request
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.remoting.command import Command

T = TypeVar("T")

ALL_QUEUES: Final = -1
MAX_POPPED: Final = 256  # Messages in one receive, and receipts in one settlement.
MAX_INVISIBLE_MS: Final = 12 * 3_600_000
# A ticket tells one delivery of a message from another. It is the time of the receive, in these units.
TICKETS_PER_MS: Final = 512

# Where a group that is new to a topic starts. Any other number is a time in milliseconds.
EARLIEST: Final = 0
LATEST: Final = -1
EARLIEST_IF_YOUNG: Final = -2  # RocketMQ's rule: the start of a young queue, and the end of an old one.

# ack:     the message is done with.
# renew:   it stays with the holder for `delay` from now.
# retry:   it failed, and returns after `delay`, or is a dead letter if that was its last attempt.
# release: it returns after `delay`, and this attempt does not count.
# bury:    it is a dead letter.
AckAction = Literal["ack", "renew", "retry", "release", "bury"]


class ReceiptHandle(NamedTuple):
    """Names one delivery of a message, within a broker, group and topic. Renewal does not change it."""

    queue_id: int  # Below -1 for a queue of the group's retry topic.
    offset: int
    ticket: int
    # With 0 it holds until the message is handed out again. With a time, only until the lease runs out.
    expires: int = 0


class PopRequest(msgspec.Struct, rename="camel", omit_defaults=True):
    group: str
    topic: str
    max_count: int = 32  # 0 takes nothing, and only finds out whether there is something to take.
    invisible: int = 60_000
    wait: int = 0
    expression: str = "*"
    expression_type: str = "TAG"
    queue_id: int = ALL_QUEUES
    start: int = EARLIEST_IF_YOUNG
    ordered: bool = False  # The group's consumeMessageOrderly has the same effect.
    attempt_id: str = ""  # An ask that repeats the id gets the same messages, while their leases last.
    max_retries: int = -1  # In place of the group's retryMaxTimes.
    max_bytes: int = 0
    with_retry_topic: bool = True  # Also what the group's retry topic holds of this topic.


class PoppedMessage(NamedTuple):
    queue_id: int
    offset: int
    attempt: int  # From 1.
    record: bytes  # As stored. One from the retry topic has that topic's name.


class PopResult(msgspec.Struct, rename="camel"):
    deliveries: list[PoppedMessage]
    ticket: int = 0
    until: int = 0  # When the leases run out.
    has_more: bool = False  # For an ask with `max_count` 0: a receive has something to take or pass over.


class AckRequest(msgspec.Struct, rename="camel", omit_defaults=True):
    group: str
    topic: str
    action: AckAction
    receipts: Annotated[list[ReceiptHandle], msgspec.Meta(max_length=MAX_POPPED)]
    delay: int = 0
    max_retries: int = -1


def pop_command(ask: PopRequest) -> Command:
    return Command(Request.RECEIVE_ON_LEASE, body=encode(ask))


def ack_command(settlement: AckRequest) -> Command:
    """The reply's body says of each receipt whether it still held: a `list[bool]`."""
    return Command(Request.SETTLE_LEASES, body=encode(settlement))


encode: Final = msgspec.msgpack.Encoder().encode


def decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"the MessagePack body is not valid: {error}") from None
