"""Every group's pop state, as it follows from the journal."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Final

from liftmq.broker.consume.long_polling import Wakeups
from liftmq.broker.consume.pop.clock import PopClock, PopIds
from liftmq.broker.consume.pop.messages import TrackedMessage, packed_rows_of, rows_of, voided_of
from liftmq.broker.consume.pop.queues import STEP, Expiries, PopQueue, PopTopic, PopUsage
from liftmq.broker.consume.progress import PopCounts
from liftmq.broker.core import journal
from liftmq.broker.core.journal import Change
from liftmq.broker.core.role import Role
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.clock import Clock
from liftmq.protocol.names import RETRY_PREFIX, retry_topic
from liftmq.store.index.consume_queue import ConsumeQueue, QueueTable

_ROWS_PER_CHANGE: Final = 48  # So that a change fits the smallest segment.
_LARGE: Final = 1024  # Messages in a pop queue.
_FREED_PER_STEP: Final = 256

log = logging.getLogger(__name__)


def retry_queue_id(queue_id: int) -> int:
    """From an id in the group's retry topic to the one that receipt handles carry, and back."""
    return -2 - queue_id


class PopState:
    """Owns the pop queues, and applies the journal's changes to them.

    The rest of the package builds changes with the `*_change` methods and records them. They come back
    through `apply`, as they do in recovery and on a slave. No request goes through all the messages.
    """

    def __init__(
        self, queues: QueueTable, role: Role, offsets: ConsumerOffsets, wakeups: Wakeups, clock: Clock
    ) -> None:
        self.table: dict[str, dict[str, PopTopic]] = {}  # By topic and group. Closed ones stay for a moment.
        self.usage = PopUsage()
        self.expiries = Expiries(self.usage, wakeups)
        self.clock = PopClock(role, clock)
        self.pop_ids = PopIds()
        self.orphans: deque[int] = deque()  # The log offsets of copies whose topic or group is deleted.
        self._queues = queues
        self._role = role
        self._offsets = offsets
        self._by_group: dict[str, dict[str, PopTopic]] = {}  # The same as `table`, by group and topic.
        self._shares: dict[str, PopUsage] = {}
        # Closed pop topics leave the tables and the usage a few at a time. Then their queues are freed.
        self._closed: deque[PopTopic] = deque()
        self._unlisted: deque[PopTopic] = deque()

    def pop_topic(self, group: str, topic: str) -> PopTopic | None:
        groups = self.table.get(topic)
        pop_topic = None if groups is None else groups.get(group)
        return None if pop_topic is None or pop_topic.is_closed else pop_topic

    def pop_queue(self, group: str, topic: str, queue_id: int) -> PopQueue | None:
        pop_topic = self.pop_topic(group, topic)
        return None if pop_topic is None else pop_topic.pop_queues.get(queue_id)

    def share_of(self, group: str) -> PopUsage:
        return self._shares.get(group) or PopUsage()

    def all(self) -> Iterator[PopQueue]:
        """The tables may change meanwhile, so one that it gives may have been closed."""
        for groups in list(self.table.values()):
            for pop_topic in list(groups.values()):
                yield from list(pop_topic.pop_queues.values())

    def pop_queues_of(self, queue: ConsumeQueue, group: str | None = None) -> list[PopQueue]:
        """Of one group, or of all. A queue of a retry topic has one for each topic that its group pops."""
        if group is None:
            found = [each.pop_queues.get(queue.queue_id) for each in self.table.get(queue.topic, {}).values()]
        else:
            found = [self.pop_queue(group, queue.topic, queue.queue_id)]
        retry_group = queue.topic.removeprefix(RETRY_PREFIX)
        if retry_group != queue.topic and group in (None, retry_group):
            queue_id = retry_queue_id(queue.queue_id)
            found += [each.pop_queues.get(queue_id) for each in self._by_group.get(retry_group, {}).values()]
        return [each for each in found if each is not None and not each.pop_topic.is_closed]

    def counts(self, group: str, queue: ConsumeQueue) -> PopCounts | None:
        """None unless the group pops this queue."""
        pop_queues = [each for each in self.pop_queues_of(queue, group) if each.is_current]
        if not pop_queues:
            return None
        self.expiries.collect(self.clock.now_ms())
        first = queue.first
        unfinished = in_flight = retrying = 0
        for pop_queue in pop_queues:
            if pop_queue.next_offset > first:
                unfinished += len(pop_queue.messages) - pop_queue.acked
                in_flight += pop_queue.in_flight
                retrying += pop_queue.tried - pop_queue.in_flight
        start = min(each.first_unfinished if each.messages else each.scanned_offset for each in pop_queues)
        end = min(each.scanned_offset for each in pop_queues)
        return PopCounts(max(start, first), max(end, first), unfinished, in_flight, retrying)

    # Changes for the journal. They hold calendar times.

    def popped_change(self, pop_queue: PopQueue, offsets: list[int], pop_id: int, until_ms: int) -> Change:
        set_back_ms = self.clock.set_back_ms
        until_ms, at_ms = until_ms - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.MessagesPopped(*pop_queue.row_key, offsets, pop_id, until_ms, at_ms, set_back_ms)

    def invisible_change(
        self, pop_queue: PopQueue, offsets: list[int], until_ms: int, action: str = "renew"
    ) -> Change:
        """For the `AckAction`s that leave a message unfinished: renew, retry and release."""
        is_returned, is_counted, set_back_ms = action != "renew", action != "release", self.clock.set_back_ms
        until_ms, at_ms = until_ms - set_back_ms, self.clock.latest_ms - set_back_ms
        return journal.InvisibleTimeChanged(
            *pop_queue.row_key, offsets, until_ms, is_returned, is_counted, at_ms, set_back_ms
        )

    def copy_change(self, pop_queue: PopQueue, ended: list[int], copies: list[TrackedMessage]) -> Change:
        """Stop tracking the offsets in `ended`, and track `copies` in their place."""
        set_back_ms = self.clock.set_back_ms
        rows = [(*rows_of([each], set_back_ms)[0], each.copy_at) for each in copies]
        return journal.MessagesFinished(*pop_queue.row_key, ended, rows, set_back_ms)

    def cut_change(self, pop_queue: PopQueue) -> Change:
        """One step towards what retention has left of the queue."""
        first = pop_queue.queue.first
        removed = pop_queue.offsets_before(first, STEP + 1)
        return journal.InFlightCut(*pop_queue.row_key, removed[STEP] if len(removed) > STEP else first)

    # Applying them.

    def apply(self, change: journal.PopChange) -> None:
        pop_queue, clock = self.pop_queue(change.group, change.topic, change.queue_id), self.clock
        if isinstance(change, journal.MessagesPopped):
            until_ms = clock.from_record_ms(change.until_ms, change.at_ms, change.set_back_ms)
            self.pop_ids.follow(change.pop_id)
            if pop_queue is not None:
                pop_queue.hand_out(change.offsets, change.pop_id, until_ms)
        elif isinstance(change, journal.PopQueueOpened):
            if pop_queue is None or change.is_fresh or _is_partial(pop_queue, change):
                self._open(change)
        elif pop_queue is None:  # Retention has removed its opening, so a rewrite follows in the log.
            return
        elif isinstance(change, journal.MessagesFinished):
            pop_queue.finish(change.offsets)
            for row in change.copies:
                clock.follow(0, change.set_back_ms)
                message = TrackedMessage.from_row(row[:6], change.set_back_ms)
                message.copy_at = row[6]
                pop_queue.add_copy(message)
        elif isinstance(change, journal.MessagesFound):
            if change.start == pop_queue.next_offset:
                pop_queue.add_found(change.end, change.offsets, change.keys, change.attempts)
            else:
                log.error(
                    "a record of group %s's pops in queue %s is lost: it resumes from offset %d",
                    *(change.group, pop_queue.queue.name, pop_queue.first_unfinished),
                )
                self._close(pop_queue)
        elif isinstance(change, journal.InvisibleTimeChanged):
            until_ms = clock.from_record_ms(change.until_ms, change.at_ms, change.set_back_ms)
            pop_queue.set_invisible(change.offsets, until_ms, change.is_returned, change.is_counted)
        elif isinstance(change, journal.InFlightCut):
            pop_queue.cut(change.first)
        else:
            clock.follow(0, change.set_back_ms)
            pop_queue.restore(change.rows, change.voided, change.set_back_ms)
            self.pop_ids.follow(max([row[4] for row in change.rows], default=0))

    def _open(self, change: journal.PopQueueOpened) -> None:
        group, topic, queue_id, start = change.group, change.topic, change.queue_id, change.next
        pop_topic = self.pop_topic(group, topic) or self._add_pop_topic(group, topic)
        if queue_id < 0:
            queue, cursor = self._queues.get(retry_topic(group), retry_queue_id(queue_id)), None
        else:
            if change.is_fresh:
                self._offsets.apply(journal.OffsetSet(group, topic, queue_id, start))
            queue, cursor = self._queues.get(topic, queue_id), self._offsets.find(group, topic, queue_id)
        if queue_id in pop_topic.pop_queues:
            self._remove(pop_topic.pop_queues[queue_id])
        pop_queue = PopQueue(pop_topic, queue_id, queue, cursor, start, change.after_pop_id)
        pop_topic.pop_queues[queue_id] = pop_queue
        pop_topic.count(0, 1)

    def _add_pop_topic(self, group: str, topic: str) -> PopTopic:
        added = PopTopic(group, topic, self._shares.setdefault(group, PopUsage()), self.usage, self.expiries)
        self.table.setdefault(topic, {})[group] = self._by_group.setdefault(group, {})[topic] = added
        return added

    def apply_reset(self, change: journal.OffsetSet) -> None:
        """A reset forgets the group's unfinished messages. Its next pop opens the queue at the new offset."""
        queue = self._queues.find(change.topic, change.queue_id)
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

    def _close(self, pop_queue: PopQueue) -> None:
        self._remove(pop_queue)
        if not pop_queue.pop_topic.pop_queues:
            self._drop([pop_queue.pop_topic], is_deleted=False)

    def _remove(self, pop_queue: PopQueue) -> None:
        pop_topic = pop_queue.pop_topic
        del pop_topic.pop_queues[pop_queue.queue_id]
        pop_topic.count(-len(pop_queue.messages) - len(pop_queue.copies), -1)
        pop_topic.copy_count -= len(pop_queue.copies)
        self._forget_copies(pop_queue)

    def _forget_copies(self, pop_queue: PopQueue) -> None:
        for message in pop_queue.copies.values():
            self.expiries.expired_copies.pop(message, None)
            if pop_queue.pop_topic.is_deleted and self._role.is_active_master:
                self.orphans.append(message.copy_at)

    def _drop(self, pop_topics: Iterable[PopTopic], is_deleted: bool) -> None:
        for pop_topic in pop_topics:
            if not pop_topic.is_closed:
                pop_topic.is_closed, pop_topic.is_deleted = True, is_deleted
                self._closed.append(pop_topic)
        self.free_dropped()

    def free_dropped(self) -> bool:
        """Freeing everything at once could take too long for one turn. True if there is more."""
        for _ in range(min(len(self._closed), _FREED_PER_STEP)):
            self._unlist(self._closed.popleft())
        quota = _FREED_PER_STEP
        while self._unlisted and quota > 0:
            pop_queues = self._unlisted[0].pop_queues
            quota -= 1
            if pop_queues:
                pop_queue = pop_queues.popitem()[1]
                quota -= len(pop_queue.messages) // 16
                self._forget_copies(pop_queue)
            else:
                self._unlisted.popleft()
        return len(self._closed) + len(self._unlisted) > 0

    def _unlist(self, pop_topic: PopTopic) -> None:
        group, topic = pop_topic.group, pop_topic.topic
        pop_topic.count(-pop_topic.size, -len(pop_topic.pop_queues))
        self._unlisted.append(pop_topic)
        if self.table[topic][group] is pop_topic:  # Otherwise a new one has taken its place.
            del self.table[topic][group], self._by_group[group][topic]
            if not self.table[topic]:
                del self.table[topic]
            if not self._by_group[group]:
                del self._by_group[group], self._shares[group]

    # The state as changes, for snapshots and for rewriting ahead of retention.

    def clock_state(self) -> list[Change]:
        """The last pop id and the pop clock, which outlast the queues, as a pop of nothing by nobody."""
        clock, pop_id = self.clock, self.pop_ids.last
        if pop_id == 0:
            return []
        at_ms = clock.to_calendar_ms(clock.latest_ms)
        return [journal.MessagesPopped("", "", 0, [], pop_id, 0, at_ms=at_ms, set_back_ms=clock.set_back_ms)]

    def state_of(self, group: str, topic: str, queue_id: int, *, packed: bool = False) -> Iterator[Change]:
        """None of it undoes anything, so a rewrite that a crash cuts short does no harm.

        With `packed`, the changes are only good for encoding.
        """
        pop_queue, set_back_ms = self.pop_queue(group, topic, queue_id), self.clock.set_back_ms
        if pop_queue is None:
            return
        count, after = len(pop_queue.messages), pop_queue.after_pop_id
        yield journal.PopQueueOpened(group, topic, queue_id, pop_queue.next_offset, False, count, after)
        messages, copies = iter(pop_queue.messages.values()), iter(pop_queue.copies.values())
        while some := list(itertools.islice(messages, _ROWS_PER_CHANGE)):
            rows = (packed_rows_of if packed and count >= _LARGE else rows_of)(some, set_back_ms)
            yield journal.InFlightRewritten(group, topic, queue_id, rows, set_back_ms, voided_of(some))
        while some := list(itertools.islice(copies, _ROWS_PER_CHANGE)):
            yield self.copy_change(pop_queue, [], some)


def _is_partial(pop_queue: PopQueue, rewritten: journal.PopQueueOpened) -> bool:
    """It was opened by a rewrite that lost its end to a crash, or its start to retention."""
    return len(pop_queue.messages) < rewritten.count or (pop_queue.cursor is None and pop_queue.queue_id >= 0)
