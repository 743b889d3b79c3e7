"""What Apache's broker had handed to pop consumers, and they had not acknowledged.

Its group offset moves on at the pop, so such a message is known only from a checkpoint in the log that no
acknowledgement answers. Ordered pops write no checkpoints, and are listed in a file.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from liftmq.broker.core import journal
from liftmq.broker.migration import apache_files as apache
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.extensions.pop import POP_IDS_PER_MS
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record

_ORDERED_REVIVE_QUEUE = 999
_POPS_PER_CHANGE = 128  # So that a change fits the smallest segment.

GroupQueue = tuple[str, str, int]  # Group, topic and queue id.


class Pop(NamedTuple):
    """One in-flight message."""

    offset: int
    attempts: int  # Of the message at this offset, this one included if it counts.
    pop_id: int  # What a Java client's handle holds, so that it can still acknowledge.
    invisible_until_ms: int
    is_ordered: bool = False
    due_from: int = 0  # The log offset after which Apache may have made a retry of it, or 0.


class PoppedQueue(msgspec.Struct):
    """One group's in-flight messages in one queue."""

    group: str
    topic: str
    queue_id: int
    end: int  # Each offset before it is among `pops`, or is done with.
    pops: list[Pop]  # In order of offset.


class _Entry(msgspec.Struct):
    """A pop checkpoint or an ack, as Apache's broker writes it to the revive topic."""

    topic: str = msgspec.field(name="t")
    group: str = msgspec.field(name="c")
    queue_id: int = msgspec.field(name="q")
    start: int = msgspec.field(name="so")
    pop_time_ms: int = msgspec.field(name="pt")
    broker_name: str | None = msgspec.field(name="bn", default=None)
    invisible_ms: int = msgspec.field(name="it", default=0)
    count: int = msgspec.field(name="n", default=0)
    distances: list[int] | None = msgspec.field(name="d", default=None)
    acked_bits: int = msgspec.field(name="bm", default=0)
    is_uncounted: bool = msgspec.field(name="sp", default=False)
    acked: int = msgspec.field(name="ao", default=-1)
    all_acked: list[int] = msgspec.field(name="aol", default_factory=list)


class _Checkpoint(msgspec.Struct):
    """Apache's record of one pop. It is no checkpoint of the store."""

    entry: _Entry
    offsets: set[int]
    log_offset: int
    revive_queue: int
    due_from: int = 0


class PopCheckpoints:
    """Follows the log, and keeps the checkpoints that Apache's broker has yet to act on."""

    def __init__(self, offsets: apache.GroupOffsets) -> None:
        self.unreadable: list[int] = []  # Log offsets.
        self._offsets = offsets.offset_table
        self._open: dict[tuple[object, ...], _Checkpoint] = {}

    def note(self, record: Record, properties: dict[str, str]) -> None:
        """For a record in the revive topic, or a timer that is bound for it."""
        try:
            entry = fastjson.decode(record.body, _Entry)
        except MalformedError:
            self.unreadable.append(record.log_offset)
            return
        key = (entry.group, entry.topic, entry.queue_id, entry.start, entry.pop_time_ms, entry.broker_name)
        if properties.get(Property.TAGS) != "ck":
            known = self._open.get(key)
            if known is not None:
                known.offsets.difference_update(entry.all_acked or [entry.acked])
                if not known.offsets:
                    del self._open[key]
            return
        is_due = record.topic != apache.TIMER_TOPIC
        is_copy = Property.DUE in properties if is_due else apache.is_rolled(properties)
        if not is_copy:
            distances = enumerate(entry.distances or range(entry.count))
            offsets = {entry.start + each for bit, each in distances if not entry.acked_bits >> bit & 1}
            revive_queue = record.queue_id if is_due else int(properties.get(Property.REAL_QUEUE_ID, "0"))
            self._open[key] = _Checkpoint(entry, offsets, record.log_offset, revive_queue)
        if is_due and key in self._open:
            # This group's offset names the last checkpoint that is done, and not the next.
            done = self._offsets.get(f"{record.topic}@{apache.REVIVE_GROUP}", {}).get(record.queue_id, -1)
            if record.queue_offset <= done:
                del self._open[key]
            else:
                self._open[key].due_from = self._open[key].due_from or record.log_offset

    def broker_names(self) -> set[str]:
        return {each.entry.broker_name for each in self._open.values() if each.entry.broker_name}

    def pops(self, deleted_before: dict[str, int]) -> dict[GroupQueue, dict[int, Pop]]:
        """By offset. The latest pop of a message counts."""
        found: dict[GroupQueue, dict[int, Pop]] = {}
        for each in sorted(self._open.values(), key=lambda each: each.entry.pop_time_ms):
            entry = each.entry
            if each.log_offset < deleted_before.get(entry.topic, 0):
                continue
            pop_id = entry.pop_time_ms * POP_IDS_PER_MS + each.revive_queue
            invisible_until_ms, attempts = entry.pop_time_ms + entry.invisible_ms, int(not entry.is_uncounted)
            for offset in each.offsets:
                pop = Pop(offset, attempts, pop_id, invisible_until_ms, due_from=each.due_from)
                found.setdefault((entry.group, entry.topic, entry.queue_id), {})[offset] = pop
        return found


def popped_queues(
    pops: dict[GroupQueue, dict[int, Pop]], batches: apache.OrderedBatches, committed: dict[GroupQueue, int]
) -> list[PoppedQueue]:
    """A pop at or past the saved offset is left out, since the group will come to that message anyway."""
    queues = {}
    for place, by_offset in pops.items():
        # A broker that was killed may never have saved the offset.
        end = committed.get(place, min(by_offset))
        queues[place] = PoppedQueue(
            *place, end, sorted(pop for pop in by_offset.values() if pop.offset < end)
        )
    for key, by_queue in batches.table.items():
        topic, _, group = key.partition("@")
        for queue_id, batch in by_queue.items():
            place, held = (group, topic, queue_id), list(_unacknowledged(batch))
            # Otherwise the two files were saved at different moments, or the group has been reset.
            if held and held[0].offset == committed.get(place):
                earlier = queues[place].pops if place in queues else []
                queues[place] = PoppedQueue(*place, batch.offsets()[-1] + 1, earlier + held)
    return list(queues.values())


def _unacknowledged(batch: apache.OrderedBatch) -> Iterator[Pop]:
    pop_id = batch.pop_time_ms * POP_IDS_PER_MS + _ORDERED_REVIVE_QUEUE
    for bit, offset in enumerate(batch.offsets()):
        if not batch.acked_bits >> bit & 1:
            invisible_until_ms = (batch.visible_at_ms or {}).get(
                offset, batch.pop_time_ms + (batch.invisible_ms or 0)
            )
            yield Pop(
                offset, (batch.repeats or {}).get(offset, 0) + 1, pop_id, invisible_until_ms, is_ordered=True
            )


def as_journal_changes(queue: PoppedQueue, keys: list[int]) -> Iterator[journal.Change]:
    """The changes that put these in flight. `keys` has the message group of each pop."""
    place, pops = (queue.group, queue.topic, queue.queue_id), queue.pops
    yield journal.PopQueueOpened(*place, pops[0].offset if pops else queue.end, is_fresh=True)
    for start in range(0, len(pops), _POPS_PER_CHANGE):
        stop = start + _POPS_PER_CHANGE
        some, end = pops[start:stop], pops[stop].offset if stop < len(pops) else queue.end
        before = [max(pop.attempts - 1, 0) for pop in some]
        yield journal.MessagesFound(
            *place, some[0].offset, end, [pop.offset for pop in some], keys[start:stop], before
        )
        for (pop_id, invisible_until_ms, is_counted), alike in itertools.groupby(
            some, lambda pop: (pop.pop_id, pop.invisible_until_ms, pop.attempts > 0)
        ):
            offsets = [pop.offset for pop in alike]
            yield journal.MessagesPopped(*place, offsets, pop_id, invisible_until_ms)
            if not is_counted:
                yield journal.InvisibleTimeChanged(
                    *place, offsets, invisible_until_ms, is_returned=True, is_counted=False
                )
