"""Every group's leases, as they follow from the log."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from liftmq.broker.consume.pop.clock import PopClock, PopIds
from liftmq.broker.consume.pop.queues import (
    STEP,
    Expiries,
    PopQueue,
    PopTopic,
    PopUsage,
    TrackedMessage,
    lease_from,
    rows_of,
    voided_of,
)
from liftmq.broker.core import journal
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.clock import Clock
from liftmq.protocol.names import RETRY_PREFIX, retry_topic
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

_ROWS_PER_CHANGE: Final = 48  # So that a change fits the smallest segment.
_BOOKS_PER_STEP: Final = 256

log = logging.getLogger(__name__)


def retry_queue_id(queue_id: int) -> int:
    """From an id in the group's retry topic to the one that receipts carry, and back."""
    return -2 - queue_id


@dataclass(frozen=True, slots=True)
class PopCounts:
    first_unfinished: int  # The first offset that is unfinished.
    next: int  # The first offset that the group has not looked at.
    unfinished: int  # Before `next`: those in flight, retrying, and behind another of their message group.
    in_flight: int
    retrying: int


class PopState:
    """Owns the books, and applies the journal's changes to them. No call here goes through all the leases."""

    def __init__(self, store: Store, offsets: ConsumerOffsets, clock: Clock) -> None:
        self.table: dict[str, dict[str, PopTopic]] = {}  # By topic and group. Closed ones stay for a moment.
        self.usage = PopUsage()
        self.expiries = Expiries(self.usage)
        self.clock = PopClock(store, clock)
        self.pop_ids = PopIds()
        self.orphans: deque[int] = deque()  # The log offsets of copies whose topic or group is deleted.
        self._store = store
        self._offsets = offsets
        self._by_group: dict[str, dict[str, PopTopic]] = {}  # The same desks, by group and topic.
        self._shares: dict[str, PopUsage] = {}
        # Closed desks leave the tables and the tallies a few at a time, and then their books are freed.
        self._closed: deque[PopTopic] = deque()
        self._unlisted: deque[PopTopic] = deque()

    def pop_topic(self, group: str, topic: str) -> PopTopic | None:
        desks = self.table.get(topic)
        pop_topic = None if desks is None else desks.get(group)
        return None if pop_topic is None or pop_topic.is_closed else pop_topic

    def pop_queue(self, group: str, topic: str, queue_id: int) -> PopQueue | None:
        pop_topic = self.pop_topic(group, topic)
        return None if pop_topic is None else pop_topic.pop_queues.get(queue_id)

    def share_of(self, group: str) -> PopUsage:
        return self._shares.get(group) or PopUsage()

    def all(self) -> Iterator[PopQueue]:
        """The tables may change meanwhile, so a book may have been closed."""
        for desks in list(self.table.values()):
            for pop_topic in list(desks.values()):
                yield from list(pop_topic.pop_queues.values())

    def pop_queues_of(self, queue: ConsumeQueue, group: str | None = None) -> list[PopQueue]:
        """A queue of a retry topic has one for each topic that the group receives."""
        if group is None:
            found = [
                pop_topic.pop_queues.get(queue.queue_id)
                for pop_topic in self.table.get(queue.topic, {}).values()
            ]
        else:
            found = [self.pop_queue(group, queue.topic, queue.queue_id)]
        owner = queue.topic.removeprefix(RETRY_PREFIX)
        if owner != queue.topic and group in (None, owner):
            queue_id = retry_queue_id(queue.queue_id)
            found += [
                pop_topic.pop_queues.get(queue_id) for pop_topic in self._by_group.get(owner, {}).values()
            ]
        return [
            pop_queue for pop_queue in found if pop_queue is not None and not pop_queue.pop_topic.is_closed
        ]

    def counts(self, group: str, queue: ConsumeQueue) -> PopCounts | None:
        """None unless the group receives this queue on lease."""
        pop_queues = [pop_queue for pop_queue in self.pop_queues_of(queue, group) if pop_queue.is_current]
        if not pop_queues:
            return None
        self.expiries.collect(self.clock.now_ms())
        first = queue.first
        unfinished = in_flight = retrying = 0
        for pop_queue in pop_queues:
            if pop_queue.next > first:
                unfinished += len(pop_queue.leases) - pop_queue.acked
                in_flight += pop_queue.in_flight
                retrying += pop_queue.tried - pop_queue.in_flight
        first_unfinished = min(
            pop_queue.first_unfinished if pop_queue.leases else pop_queue.scanned_offset
            for pop_queue in pop_queues
        )
        scanned_offset = min(pop_queue.scanned_offset for pop_queue in pop_queues)
        return PopCounts(
            max(first_unfinished, first), max(scanned_offset, first), unfinished, in_flight, retrying
        )

    def giving(self, pop_queue: PopQueue, offsets: list[int], ticket: int, until: int) -> journal.Change:
        pop_topic, set_back_ms = pop_queue.pop_topic, self.clock.set_back_ms
        until, at_ms = until - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.MessagesPopped(
            pop_topic.group, pop_topic.topic, pop_queue.queue_id, offsets, ticket, until, at_ms, set_back_ms
        )

    def moving(
        self,
        pop_queue: PopQueue,
        offsets: list[int],
        until: int,
        is_returned: bool = False,
        is_counted: bool = True,
    ) -> journal.Change:
        pop_topic, set_back_ms = pop_queue.pop_topic, self.clock.set_back_ms
        until, at_ms = until - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.InvisibleTimeChanged(
            pop_topic.group,
            pop_topic.topic,
            pop_queue.queue_id,
            offsets,
            until,
            is_returned,
            is_counted,
            at_ms,
            set_back_ms,
        )

    def copying(
        self, pop_queue: PopQueue, settled: list[int], copies: list[TrackedMessage]
    ) -> journal.Change:
        set_back_ms = self.clock.set_back_ms
        rows = [(*row, each.copy) for row, each in zip(rows_of(copies, set_back_ms), copies, strict=True)]
        pop_topic = pop_queue.pop_topic
        return journal.MessagesFinished(
            pop_topic.group, pop_topic.topic, pop_queue.queue_id, settled, rows, set_back_ms
        )

    def cutting(self, pop_queue: PopQueue) -> journal.InFlightCut:
        """One step towards what retention has left of the queue."""
        first = pop_queue.queue.first
        expired = pop_queue.leases_before(first, STEP + 1)
        until = expired[STEP].offset if len(expired) > STEP else first
        return journal.InFlightCut(
            pop_queue.pop_topic.group, pop_queue.pop_topic.topic, pop_queue.queue_id, until
        )

    def apply(self, change: journal.PopChange) -> None:
        pop_queue, clock = self.pop_queue(change.group, change.topic, change.queue_id), self.clock
        if isinstance(change, journal.MessagesPopped):
            clock.follow(change.at_ms, change.set_back_ms)
            self.pop_ids.follow(change.pop_id)
            if pop_queue is not None:
                pop_queue.hand_out(
                    change.offsets,
                    change.pop_id,
                    clock.from_record(change.until_ms, change.at_ms, change.set_back_ms),
                )
        elif isinstance(change, journal.PopQueueOpened):
            if pop_queue is None or change.is_fresh or _is_partial(pop_queue, change):
                self._open(change)
        elif pop_queue is None:  # Its opening has expired, and a restatement follows.
            return
        elif isinstance(change, journal.MessagesFinished):
            pop_queue.settle(change.offsets)
            for row in change.copies:
                clock.follow(0, change.set_back_ms)
                lease = lease_from(row[:6], change.set_back_ms)
                lease.copy = row[6]
                pop_queue.add_copy(lease)
        elif isinstance(change, journal.MessagesFound):
            if change.start == pop_queue.next:
                pop_queue.add_found(change.end, change.offsets, change.keys, change.attempts)
            else:
                log.error(
                    "a record of group %s's leases in queue %s is lost: it resumes from offset %d",
                    *(change.group, pop_queue.queue.name, pop_queue.first_unfinished),
                )
                self._close(pop_queue)
        elif isinstance(change, journal.InvisibleTimeChanged):
            clock.follow(change.at_ms, change.set_back_ms)
            until = clock.from_record(change.until_ms, change.at_ms, change.set_back_ms)
            pop_queue.move(change.offsets, until, change.is_returned, change.is_counted)
        elif isinstance(change, journal.InFlightCut):
            pop_queue.cut(change.first)
        else:
            clock.follow(0, change.set_back_ms)
            pop_queue.restore(change.rows, change.voided, change.set_back_ms)
            self.pop_ids.follow(max([row[4] for row in change.rows], default=0))

    def _open(self, change: journal.PopQueueOpened) -> None:
        group, topic, queue_id = change.group, change.topic, change.queue_id
        pop_topic = self.pop_topic(group, topic) or self._add_desk(group, topic)
        if queue_id < 0:
            queue, cursor = self._store.queues.get(retry_topic(group), retry_queue_id(queue_id)), None
        else:
            if change.is_fresh:
                self._offsets.apply(journal.OffsetSet(group, topic, queue_id, change.next))
            queue, cursor = (
                self._store.queues.get(topic, queue_id),
                self._offsets.find(group, topic, queue_id),
            )
        if queue_id in pop_topic.pop_queues:
            self._remove(pop_topic.pop_queues[queue_id])
        pop_topic.pop_queues[queue_id] = PopQueue(
            pop_topic, queue_id, queue, cursor, change.next, change.after_pop_id
        )
        pop_topic.count_books(1)

    def _add_desk(self, group: str, topic: str) -> PopTopic:
        pop_topic = PopTopic(
            group, topic, self._shares.setdefault(group, PopUsage()), self.usage, self.expiries
        )
        self.table.setdefault(topic, {})[group] = self._by_group.setdefault(group, {})[topic] = pop_topic
        return pop_topic

    def _remove(self, pop_queue: PopQueue) -> None:
        pop_topic = pop_queue.pop_topic
        del pop_topic.pop_queues[pop_queue.queue_id]
        pop_topic.count(-len(pop_queue.leases) - len(pop_queue.copies))
        pop_topic.count_books(-1)
        pop_topic.copy_count -= len(pop_queue.copies)
        self._forget_copies(pop_queue)

    def _forget_copies(self, pop_queue: PopQueue) -> None:
        for lease in pop_queue.copies.values():
            self.expiries.lapsed.pop(lease, None)
            if pop_queue.pop_topic.is_deleted and self._store.write_refusal is None:
                self.orphans.append(lease.copy)

    def _close(self, pop_queue: PopQueue) -> None:
        self._remove(pop_queue)
        if not pop_queue.pop_topic.pop_queues:
            self._drop([pop_queue.pop_topic], is_deleted=False)

    def _drop(self, desks: Iterable[PopTopic], is_deleted: bool) -> None:
        for pop_topic in desks:
            if not pop_topic.is_closed:
                pop_topic.is_closed, pop_topic.is_deleted = True, is_deleted
                self._closed.append(pop_topic)
        self.free_dropped()

    def free_dropped(self) -> bool:
        """True if there is more."""
        for _ in range(min(len(self._closed), _BOOKS_PER_STEP)):
            self._unlist(self._closed.popleft())
        quota = _BOOKS_PER_STEP
        while self._unlisted and quota > 0:
            pop_queues = self._unlisted[0].pop_queues
            quota -= 1
            if pop_queues:
                pop_queue = pop_queues.popitem()[1]
                quota -= len(pop_queue.leases) // 16
                self._forget_copies(pop_queue)
            else:
                self._unlisted.popleft()
        return len(self._closed) + len(self._unlisted) > 0

    def _unlist(self, pop_topic: PopTopic) -> None:
        pop_topic.count(-pop_topic.size)
        pop_topic.count_books(-len(pop_topic.pop_queues))
        self._unlisted.append(pop_topic)
        if (
            self.table[pop_topic.topic][pop_topic.group] is pop_topic
        ):  # Otherwise a new one has taken its place.
            del self.table[pop_topic.topic][pop_topic.group], self._by_group[pop_topic.group][pop_topic.topic]
            if not self.table[pop_topic.topic]:
                del self.table[pop_topic.topic]
            if not self._by_group[pop_topic.group]:
                del self._by_group[pop_topic.group], self._shares[pop_topic.group]

    def apply_reset(self, change: journal.OffsetSet) -> None:
        queue = self._store.queues.find(change.topic, change.queue_id)
        for pop_queue in self.pop_queues_of(queue, change.group) if queue is not None else ():
            self._close(pop_queue)

    def drop_topic(self, topic: str) -> None:
        self._drop(self.table.get(topic, {}).values(), is_deleted=True)
        if topic.startswith(RETRY_PREFIX):
            for pop_topic in list(self._by_group.get(topic.removeprefix(RETRY_PREFIX), {}).values()):
                for pop_queue in [each for each in pop_topic.pop_queues.values() if each.queue_id < 0]:
                    if not pop_queue.is_closed:
                        self._close(pop_queue)

    def drop_group(self, group: str) -> None:
        self._drop(self._by_group.get(group, {}).values(), is_deleted=True)

    def clock_state(self) -> list[journal.Change]:
        """The last ticket and the lease time, which outlast the books, as a receive of nothing by nobody."""
        clock, ticket = self.clock, self.pop_ids.last
        if ticket == 0:
            return []
        at_ms = clock.to_calendar(clock.latest_ms)
        return [journal.MessagesPopped("", "", 0, [], ticket, 0, at_ms=at_ms, set_back_ms=clock.set_back_ms)]

    def state_of(self, group: str, topic: str, queue_id: int) -> Iterator[journal.Change]:
        """None of it undoes anything, so a restatement that a crash cuts short does no harm."""
        pop_queue, set_back_ms = self.pop_queue(group, topic, queue_id), self.clock.set_back_ms
        if pop_queue is None:
            return
        yield journal.PopQueueOpened(
            group,
            topic,
            queue_id,
            pop_queue.next,
            False,
            count=len(pop_queue.leases),
            after_pop_id=pop_queue.after_ticket,
        )
        leases, copies = iter(pop_queue.leases.values()), iter(pop_queue.copies.values())
        while some := list(itertools.islice(leases, _ROWS_PER_CHANGE)):
            rows = rows_of(some, set_back_ms)
            yield journal.InFlightRewritten(group, topic, queue_id, rows, set_back_ms, voided_of(some))
        while some := list(itertools.islice(copies, _ROWS_PER_CHANGE)):
            yield self.copying(pop_queue, [], some)

    def state(self) -> list[journal.Change]:
        changes = self.clock_state()
        for pop_queue in self.all():
            changes += self.state_of(pop_queue.pop_topic.group, pop_queue.pop_topic.topic, pop_queue.queue_id)
        return changes


def _is_partial(pop_queue: PopQueue, restated: journal.PopQueueOpened) -> bool:
    """It was opened by a restatement that lost its end to a crash, or its start to retention."""
    return len(pop_queue.leases) < restated.count or (pop_queue.cursor is None and pop_queue.queue_id >= 0)
