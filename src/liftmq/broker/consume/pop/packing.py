"""A snapshot must encode each pop queue in one step, so a large one's rows go straight to MessagePack."""

import inspect
from collections.abc import Iterator
from typing import Any, Final

import msgspec
from librt.strings import BytesWriter, write_i16_be, write_i32_be, write_i64_be
from mypy_extensions import i16, i32, i64, u8

from liftmq.broker.consume.pop.queues import TrackedMessage, voided_of
from liftmq.broker.consume.pop.state import ROWS_PER_CHANGE, PopState
from liftmq.broker.core.journal import Change, InFlightRewritten

_LARGE: Final = 1024


def packed_state_of(state: PopState, group: str, topic: str, queue_id: int) -> Iterator[Change]:
    """It decodes to what `PopState.state_of` gives, and is only good for encoding."""
    pop_queue, changes = state.pop_queue(group, topic, queue_id), state.state_of(group, topic, queue_id)
    # Uncompiled, packing is slower than building the rows.
    if pop_queue is None or len(pop_queue.messages) < _LARGE or inspect.isfunction(_pack):
        yield from changes
        return
    yield next(changes)  # The opening.
    messages, copies = list(pop_queue.messages.values()), list(pop_queue.copies.values())
    set_back_ms = state.clock.set_back_ms
    rewritten: Any = InFlightRewritten  # Its rows are not the list that its type promises.
    for start in range(0, len(messages), ROWS_PER_CHANGE):
        some = messages[start : start + ROWS_PER_CHANGE]
        rows = msgspec.Raw(_pack(some, set_back_ms))
        yield rewritten(group, topic, queue_id, rows, set_back_ms, voided_of(some))
    for start in range(0, len(copies), ROWS_PER_CHANGE):
        yield state.copy_change(pop_queue, [], copies[start : start + ROWS_PER_CHANGE])


def _pack(messages: list[TrackedMessage], set_back_ms: i64) -> bytes:
    """A list of `InFlightRow`."""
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
        _write(out, i64(message.until_ms) - set_back_ms)
    return out.getvalue()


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
