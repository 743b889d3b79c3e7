"""A large book's state, which has to be encoded within one step. Its rows go straight to MessagePack."""

import inspect
from collections.abc import Iterator
from typing import Any, Final

import msgspec
from librt.strings import BytesWriter, write_i16_be, write_i32_be, write_i64_be
from mypy_extensions import i16, i32, i64, u8

from liftmq.broker.consume.pop.queues import TrackedMessage, voided_of
from liftmq.broker.consume.pop.state import PopState
from liftmq.broker.core.journal import Change, InFlightRewritten

_LARGE: Final = 1024
_ROWS_PER_CHANGE: Final = 48  # So that a change fits the smallest segment.


def packed_state_of(leases: PopState, group: str, topic: str, queue_id: int) -> Iterator[Change]:
    """It decodes to what `PopState.state_of` gives, and is only good for encoding."""
    pop_queue, changes = leases.pop_queue(group, topic, queue_id), leases.state_of(group, topic, queue_id)
    # Uncompiled, packing is slower than building the rows.
    if pop_queue is None or len(pop_queue.leases) < _LARGE or inspect.isfunction(_pack):
        yield from changes
        return
    yield next(changes)  # The opening.
    held, copies, set_back_ms = (
        list(pop_queue.leases.values()),
        list(pop_queue.copies.values()),
        leases.clock.set_back_ms,
    )
    stated: Any = InFlightRewritten  # Its rows are not the list that its type promises.
    for start in range(0, len(held), _ROWS_PER_CHANGE):
        some = held[start : start + _ROWS_PER_CHANGE]
        rows = msgspec.Raw(_pack(some, set_back_ms))
        yield stated(group, topic, queue_id, rows, set_back_ms, voided_of(some))
    for start in range(0, len(copies), _ROWS_PER_CHANGE):
        yield leases.copying(pop_queue, [], copies[start : start + _ROWS_PER_CHANGE])


def _pack(leases: list[TrackedMessage], set_back_ms: i64) -> bytes:
    """A list of `LeaseRow`."""
    out = BytesWriter()
    out.append(0xDC)
    write_i16_be(out, i16(len(leases)))
    for lease in leases:
        out.append(0x96)
        _write(out, lease.offset)
        _write(out, lease.key)
        _write(out, lease.attempts)
        _write(out, lease.state)
        _write(out, lease.ticket)
        _write(out, i64(lease.until) - set_back_ms)
    return out.getvalue()


def _write(out: BytesWriter, value: i64) -> None:
    if -32 <= value < 128:
        out.append(u8(value & 0xFF))
    elif -0x8000_0000 <= value <= 0x7FFF_FFFF:
        out.append(0xD2)
        write_i32_be(out, i32(value))
    else:
        out.append(0xD3)
        write_i64_be(out, value)
