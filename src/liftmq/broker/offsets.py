"""How far each group has consumed each queue."""

import logging
import os
from collections.abc import Iterator
from typing import Final

from liftmq.broker.filters import Filter
from liftmq.broker.journal import Change, Journal, OffsetSet
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.queues import Queue
from liftmq.store.store import Store

MAX_CURSORS: Final = 1_000_000
# RocketMQ's measure of a young queue: its first message is within 40% of RAM from the log's end.
_YOUNG_BYTES: Final = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 5
_MAX_KEPT_FILTER: Final = 256

log = logging.getLogger(__name__)


class Seen:
    """The last unbroken run of offsets that a group has been served from, with one filter."""

    def __init__(self) -> None:
        self.start = 0
        self.end = 0
        self.wanted: Filter | None = None

    def add(self, start: int, end: int, wanted: Filter) -> None:
        if wanted.size > _MAX_KEPT_FILTER:
            self.start, self.end, self.wanted = 0, 0, None
        elif wanted is not self.wanted or not self.start <= start <= self.end:
            self.start, self.end, self.wanted = start, end, wanted
        elif end > self.end:
            self.end = end


class Cursor:
    def __init__(self, group: str, topic: str, queue_id: int) -> None:
        self.group = group
        self.topic = topic
        self.queue_id = queue_id
        self.committed = -1  # None yet.
        # Until a consumer has been sent to `committed`, its own commits are from before the reset.
        self.is_reset = False
        # Since the broker started.
        self.pulled = 0
        self.seen = Seen()
        self.delivered = 0
        self.delivered_bytes = 0
        self.missed = 0  # Messages that expired before the group got to them.
        self.missed_before = 0

    def change(self) -> OffsetSet:
        return OffsetSet(self.group, self.topic, self.queue_id, self.committed, self.is_reset)

    def report_missed(self, queue: Queue, count: int) -> None:
        self.missed_before = queue.first
        if count > 0:
            self.missed += count
            log.warning(
                "group %s missed %d messages of queue %s, which expired before it consumed them",
                self.group,
                count,
                queue.name,
            )


class Offsets:
    def __init__(self, store: Store, journal: Journal) -> None:
        # By topic, group and queue id.
        self.table: dict[str, dict[str, dict[int, Cursor]]] = {}
        self._store = store
        self._journal = journal
        self._count = 0
        self._unjournalled: dict[Cursor, None] = {}
        self._changed: dict[Cursor, None] = {}

    def find(self, group: str, topic: str, queue_id: int) -> Cursor | None:
        groups = self.table.get(topic)
        cursors = None if groups is None else groups.get(group)
        return None if cursors is None else cursors.get(queue_id)

    def cursor(self, group: str, topic: str, queue_id: int) -> Cursor:
        cursor = self.find(group, topic, queue_id)
        if cursor is None and self._count >= MAX_CURSORS:
            raise Refusal(
                Status.ILLEGAL_OPERATION, f"a broker holds at most {MAX_CURSORS} offsets: delete some groups"
            )
        return cursor or self._add(group, topic, queue_id)

    def _add(self, group: str, topic: str, queue_id: int) -> Cursor:
        cursor = Cursor(group, topic, queue_id)
        self.table.setdefault(topic, {}).setdefault(group, {})[queue_id] = cursor
        self._count += 1
        return cursor

    def all(self) -> Iterator[Cursor]:
        for groups in self.table.values():
            for cursors in groups.values():
                yield from cursors.values()

    def starting_point(self, group: str, queue: Queue, zero_if_young: bool) -> int | None:
        """None leaves it to the consumer's own setting.

        A new group starts a young queue at 0, so that it misses nothing sent before its first rebalance.
        """
        cursor = self.find(group, queue.topic, queue.queue_id)
        if cursor is not None and cursor.committed >= 0:
            return cursor.committed
        if not zero_if_young or queue.first > 0:
            return None
        return 0 if queue.end == 0 or self._store.log.end - queue.entry(0)[0] < _YOUNG_BYTES else None

    def commit(self, cursor: Cursor, offset: int) -> None:
        """Takes effect at once, and reaches the log with the next `save`."""
        if offset < 0:
            raise Refusal(Status.INVALID_PARAMETER, f"an offset cannot be negative, as {offset} is")
        if not cursor.is_reset and cursor.committed != offset:
            cursor.committed = offset
            self._unjournalled[cursor] = self._changed[cursor] = None

    def reset(self, group: str, queue: Queue, offset: int) -> int:
        """Move a group, online or not, and return where to. `Pulls.reset` also tells a waiting consumer."""
        offset = min(max(offset, queue.first), queue.visible)
        cursor = self.cursor(group, queue.topic, queue.queue_id)
        cursor.seen.end = min(cursor.seen.end, cursor.committed)  # What a reset skips was not consumed.
        self._journal.record(OffsetSet(group, queue.topic, queue.queue_id, offset, is_reset=True))
        return offset

    def end_reset(self, cursor: Cursor) -> None:
        cursor.is_reset = False
        self._unjournalled[cursor] = self._changed[cursor] = None

    def report_overtaken(self, queue: Queue) -> None:
        for cursors in self.table.get(queue.topic, {}).values():
            cursor = cursors.get(queue.queue_id)
            if cursor is not None and cursor.committed >= 0:
                cursor.report_missed(queue, queue.first - max(cursor.committed, cursor.missed_before))

    def save(self) -> None:
        self._journal.restate([cursor.change() for cursor in self._unjournalled])
        self._unjournalled.clear()

    def apply(self, change: OffsetSet) -> None:
        cursor = self.find(change.group, change.topic, change.queue_id)
        cursor = cursor or self._add(change.group, change.topic, change.queue_id)
        cursor.committed = change.offset
        cursor.is_reset = change.is_reset

    def drop_topic(self, topic: str) -> None:
        for cursors in self.table.pop(topic, {}).values():
            self._forget(cursors)

    def drop_group(self, group: str) -> None:
        for groups in self.table.values():
            self._forget(groups.pop(group, {}))

    def _forget(self, cursors: dict[int, Cursor]) -> None:
        self._count -= len(cursors)
        for cursor in cursors.values():
            cursor.is_reset = False
            self._unjournalled.pop(cursor, None)

    def take_changed(self) -> dict[Cursor, None]:
        """The rows that have changed with no record of their own, since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    def state_of(self, group: str, topic: str, queue_id: int) -> OffsetSet | None:
        cursor = self.find(group, topic, queue_id)
        return cursor.change() if cursor is not None and cursor.committed >= 0 else None

    def state(self) -> list[Change]:
        return [cursor.change() for cursor in self.all() if cursor.committed >= 0]
