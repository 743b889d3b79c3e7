"""One message that a group has yet to finish, and its row in the journal."""

import inspect
from typing import Any, Final

import msgspec
from librt.strings import BytesWriter, write_i16_be, write_i32_be, write_i64_be
from mypy_extensions import i16, i32, i64, mypyc_attr, u8

from liftmq.broker.core.journal import InFlightRow

UNORDERED: Final = -1

# The states of a tracked message. The numbers are in the log.
WAITING: Final = 0  # Found, and not handed out.
IN_FLIGHT: Final = 1  # Popped. It stays so after its invisible time, and a late ack still counts.
RETURNED: Final = 2  # Its consumer has given it back, to be redelivered when its invisible time is over.
ACKED: Final = 3  # It is finished only once those before it in its message group are acked too.


@mypyc_attr(acyclic=True)
class TrackedMessage:
    """A message that a group has found and not finished. Its bytes stay in the commit log."""

    __slots__ = ("attempts", "copy_at", "expiry_id", "key", "offset", "pop_id", "state", "until_ms", "voided")

    def __init__(self, offset: int, key: int, attempts: int) -> None:
        self.offset = offset
        self.key = key  # A hash of its message group, or UNORDERED.
        self.attempts = attempts
        self.voided = 0  # Deliveries that are not among its attempts, because a message before it failed.
        self.state = WAITING
        self.pop_id = 0  # Of its last delivery.
        self.until_ms = 0  # When its invisible time ends.
        self.expiry_id = 0  # Its entry in `Expiries` while it is invisible, and otherwise 0.
        self.copy_at = 0  # The log offset of the timer that retention has copied it to, if any.

    @staticmethod
    def from_row(row: InFlightRow, set_back_ms: int) -> "TrackedMessage":
        offset, key, attempts, state, pop_id, until_ms = row
        message = TrackedMessage(offset, key, attempts)
        message.state, message.pop_id, message.until_ms = state, pop_id, until_ms + set_back_ms
        return message

    def clone(self) -> "TrackedMessage":
        """One that nothing tracks, for describing a change before the log has taken it."""
        clone = TrackedMessage(self.offset, self.key, self.attempts)
        clone.state, clone.pop_id, clone.until_ms = self.state, self.pop_id, self.until_ms
        clone.copy_at = self.copy_at
        return clone


def rows_of(messages: list[TrackedMessage], set_back_ms: int) -> list[InFlightRow]:
    return [
        (each.offset, each.key, each.attempts, each.state, each.pop_id, each.until_ms - set_back_ms)
        for each in messages
    ]


def voided_of(messages: list[TrackedMessage]) -> list[int]:
    """Empty in the usual case, in which none has a voided delivery."""
    return [each.voided for each in messages] if any(each.voided > 0 for each in messages) else []


def packed_rows_of(messages: list[TrackedMessage], set_back_ms: int) -> Any:
    """Encodes to the same as `rows_of`, and is good for nothing else.

    A snapshot must encode each pop queue in one step, so a large one's rows go straight to MessagePack.
    """
    if inspect.isfunction(_write):  # Uncompiled, packing is slower than building the rows.
        return rows_of(messages, set_back_ms)
    out = BytesWriter()
    out.append(0xDC)  # An array with a 16-bit length.
    write_i16_be(out, i16(len(messages)))
    for message in messages:
        out.append(0x96)  # An array of six.
        _write(out, message.offset)
        _write(out, message.key)
        _write(out, message.attempts)
        _write(out, message.state)
        _write(out, message.pop_id)
        _write(out, message.until_ms - set_back_ms)
    return msgspec.Raw(out.getvalue())


def _write(out: BytesWriter, value: i64) -> None:
    """A MessagePack integer of 1, 5 or 9 bytes."""
    if -32 <= value < 128:
        out.append(u8(value & 0xFF))
    elif -0x8000_0000 <= value <= 0x7FFF_FFFF:
        out.append(0xD2)
        write_i32_be(out, i32(value))
    else:
        out.append(0xD3)
        write_i64_be(out, value)
