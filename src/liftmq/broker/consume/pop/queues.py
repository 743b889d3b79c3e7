"""One group's leases in one queue. Only journal changes alter them, so a replay arrives at the same.

All times here are lease time: see `LeaseClock`.
"""

import heapq
from collections import deque
from typing import Final

from mypy_extensions import mypyc_attr

from liftmq.broker.core.journal import InFlightRow
from liftmq.broker.metadata.offsets import Cursor, ServedRange
from liftmq.store.index.consume_queue import ConsumeQueue

UNORDERED: Final = -1
# Leases that one step of a long task may go through.
STEP: Final = 1024

# A lease's states. The numbers are in the log.
WAITING: Final = 0  # Found, and not handed out.
IN_FLIGHT: Final = 1
RETURNED: Final = 2  # Its holder has given it back.
ACKED: Final = 3  # It counts only once those before it in its line are acknowledged too.


@mypyc_attr(acyclic=True)
class TrackedMessage:
    __slots__ = ("attempts", "copy", "key", "offset", "state", "ticket", "until", "voided", "watch")

    def __init__(self, offset: int, key: int, attempts: int) -> None:
        self.offset = offset
        self.key = key  # Of its message group, if it is received in order.
        self.attempts = attempts
        self.voided = 0  # Deliveries that are not among its attempts, because one before it failed.
        self.state = WAITING
        self.ticket = 0
        self.until = 0
        self.watch = 0  # The number of its entry in `Expiries`, for as long as it hides its message.
        self.copy = 0  # The log offset of the copy that retention has parked.


def rows_of(leases: list[TrackedMessage], set_back_ms: int) -> list[InFlightRow]:
    return [
        (each.offset, each.key, each.attempts, each.state, each.ticket, each.until - set_back_ms)
        for each in leases
    ]


def voided_of(leases: list[TrackedMessage]) -> list[int]:
    for lease in leases:
        if lease.voided > 0:
            return [each.voided for each in leases]
    return []


def lease_from(row: InFlightRow, set_back_ms: int) -> TrackedMessage:
    offset, key, attempts, state, ticket, until = row
    lease = TrackedMessage(offset, key, attempts)
    lease.state, lease.ticket, lease.until = state, ticket, until + set_back_ms
    return lease


class PopUsage:
    """How much of the broker's bounds is taken, by one group or by all."""

    def __init__(self) -> None:
        self.leases = 0
        self.pop_queues = 0


class Expiries:
    """When each of a broker's leases runs out.

    Entries of settled and moved leases stay until they far outnumber the leases. The heap is then set aside,
    and each new entry brings over a few that still hold, so no call goes through them all.
    """

    def __init__(self, total: PopUsage) -> None:
        self.size = 0  # How many leases the entries name.
        self.freed: dict[PopTopic, None] = {}  # Where a waiting receive may now find something.
        self.lapsed: dict[TrackedMessage, PopQueue] = {}  # Leases on copies that have run out.
        self._total = total
        self._heap: list[tuple[int, int, PopQueue, list[TrackedMessage]]] = []
        self._aside: list[tuple[int, int, PopQueue, list[TrackedMessage]]] = []
        self._last_number = 0

    def add(self, pop_queue: "PopQueue", leases: list[TrackedMessage], until: int) -> None:
        if len(leases) == 0:
            return
        self._last_number += 1
        for lease in leases:
            lease.watch = self._last_number
        heapq.heappush(self._heap, (until, self._last_number, pop_queue, leases))
        self.size += len(leases)
        if len(self._aside) == 0 and self.size > 3 * self._total.leases + 64:
            self._aside, self._heap = self._heap, []
        if len(self._aside) > 0:
            self._bring_over(4 * len(leases))

    def _bring_over(self, quota: int) -> None:
        while quota > 0 and len(self._aside) > 0:
            until, number, pop_queue, leases = (
                self._aside.pop()
            )  # A heap without its last entry is still one.
            kept = [each for each in leases if each.watch == number and not pop_queue.is_closed]
            quota -= len(leases)
            self.size -= len(leases) - len(kept)
            if len(kept) > 0:
                heapq.heappush(self._heap, (until, number, pop_queue, kept))

    def collect(self, now: int) -> bool:
        """Make due some of what has run out. True if there is more."""
        quota = STEP
        for heap in (self._aside, self._heap):
            while len(heap) > 0 and heap[0][0] <= now:
                if quota <= 0:
                    return True
                _, number, pop_queue, leases = heapq.heappop(heap)
                quota -= len(leases) + 1
                self.size -= len(leases)
                for lease in leases:
                    if lease.watch == number and not pop_queue.is_closed:
                        self._run_out(pop_queue, lease)
        return False

    def _run_out(self, pop_queue: "PopQueue", lease: TrackedMessage) -> None:
        if lease.copy != 0:
            lease.watch = 0
            self.lapsed[lease] = pop_queue
        else:
            pop_queue.make_due(lease)
            self.freed[pop_queue.pop_topic] = None


class PopTopic:
    """A group's books in one topic, by the queue id that receipts carry."""

    def __init__(self, group: str, topic: str, share: PopUsage, total: PopUsage, expiries: Expiries) -> None:
        self.group = group
        self.topic = topic
        self.share = share  # The group's, over all its topics.
        self.total = total
        self.expiries = expiries
        self.pop_queues: dict[int, PopQueue] = {}
        self.size = 0
        self.copy_count = 0
        self.is_closed = False
        self.is_deleted = False  # It was closed along with its topic or group.
        self.turn = 0
        self.opened = 0  # The topic's queues before this id have had their books opened.
        # While a group that is new to the topic opens them: its start setting, and the stable log's end then.
        self.arrival: tuple[int, int] | None = None

    def count(self, added: int) -> None:
        self.size += added
        self.share.leases += added
        self.total.leases += added

    def count_books(self, added: int) -> None:
        self.share.pop_queues += added
        self.total.pop_queues += added


class PopQueue:
    """Each offset before `next` is in `leases`, is in `copies`, or is done with."""

    def __init__(
        self,
        pop_topic: PopTopic,
        queue_id: int,
        queue: ConsumeQueue,
        cursor: Cursor | None,
        start: int,
        after_ticket: int,
    ) -> None:
        self.pop_topic = pop_topic
        self.queue_id = queue_id
        self.queue = queue
        self.cursor = cursor  # None in the retry topic, whose queues the group's topics share.
        self.after_ticket = after_ticket  # Receipts up to this one are from before a reset or a deletion.
        self.next = start
        self.scanned_offset = (
            start  # The filter has ruled out all from `next` to here, which the log has yet to say.
        )
        self.first_unfinished = start
        self.seen = ServedRange()
        self.leases: dict[int, TrackedMessage] = {}  # In order of offset.
        # By key. Those that have been handed out come first.
        self.lines: dict[int, deque[TrackedMessage]] = {}
        # Offsets that may be ready to hand out. Of a line, only the first is ever here.
        self.due: dict[int, None] = {}
        self.copies: dict[int, TrackedMessage] = {}  # Those whose messages retention has parked as timers.
        self.copied_keys: dict[int, int] = {}  # How many of them each key has.
        self.copied_before = 0
        # Of `leases`: those that are ACKED, those that are not and have had attempts, and those still OUT.
        self.acked = 0
        self.tried = 0
        self.in_flight = 0

    @property
    def is_current(self) -> bool:
        """False once a consumer that pulls has moved the group's offset."""
        return self.cursor is None or self.cursor.committed == self.first_unfinished

    @property
    def is_closed(self) -> bool:
        return self.pop_topic.is_closed or self.pop_topic.pop_queues.get(self.queue_id) is not self

    def _count(self, lease: TrackedMessage, sign: int) -> None:
        if lease.state == ACKED:
            self.acked += sign
        elif lease.attempts > 0:
            self.tried += sign

    def _unwatch(self, lease: TrackedMessage) -> None:
        """Call it before the lease's state changes."""
        if lease.watch != 0:
            lease.watch = 0
            if lease.state == IN_FLIGHT:
                self.in_flight -= 1

    def _watch(self, leases: list[TrackedMessage], until: int) -> None:
        for lease in leases:
            if lease.state == IN_FLIGHT:
                self.in_flight += 1
        self.pop_topic.expiries.add(self, leases, until)

    def add_found(self, end: int, offsets: list[int], keys: list[int], attempts: list[int]) -> None:
        for index, offset in enumerate(offsets):
            self._add(
                TrackedMessage(offset, keys[index] if keys else UNORDERED, attempts[index] if attempts else 0)
            )
        self.pop_topic.count(len(offsets))
        self._move_to(end)

    def _add(self, lease: TrackedMessage) -> None:
        self.leases[lease.offset] = lease
        self._count(lease, 1)
        if lease.key == UNORDERED:
            if lease.state == WAITING:
                self.due[lease.offset] = None
            return
        line = self.lines.get(lease.key)
        if line is None:
            line = self.lines[lease.key] = deque()
            self.due[lease.offset] = None
        line.append(lease)

    def hand_out(self, offsets: list[int], ticket: int, until: int) -> None:
        given: list[TrackedMessage] = []
        for offset in offsets:
            lease = self.leases.get(offset)
            if lease is not None:
                if lease.key != UNORDERED and self.lines[lease.key][0] is lease:
                    self._start_line_again(lease)
                self.due.pop(offset, None)
                self._unwatch(lease)
                self._count(lease, -1)
                lease.attempts += 1
                lease.state, lease.ticket, lease.until = IN_FLIGHT, ticket, until
                self._count(lease, 1)
                given.append(lease)
        self._watch(given, until)

    def _start_line_again(self, first: TrackedMessage) -> None:
        """Those behind it have not failed, so they are as new, and follow it once more."""
        for lease in self.handed_out_of(first.key)[1:]:
            self._unwatch(lease)
            self._count(lease, -1)
            lease.voided += lease.attempts
            lease.state, lease.ticket, lease.until, lease.attempts = WAITING, 0, 0, 0

    def is_line_hidden(self, key: int) -> bool:
        for lease in self.lines[key]:
            if lease.state == WAITING:
                break
            if lease.watch != 0:
                return True
        return key in self.copied_keys

    def handed_out_of(self, key: int) -> list[TrackedMessage]:
        found: list[TrackedMessage] = []
        for lease in self.lines[key]:
            if lease.state == WAITING:
                break
            found.append(lease)
        return found

    def move(self, offsets: list[int], until: int, is_returned: bool, is_counted: bool) -> None:
        moved: list[TrackedMessage] = []
        for offset in dict.fromkeys(offsets):
            lease = self.leases.get(offset)
            if lease is not None and lease.state in (IN_FLIGHT, RETURNED):
                self._unwatch(lease)
                self._count(lease, -1)
                if not is_counted and lease.state == IN_FLIGHT:
                    lease.attempts -= 1
                if is_returned:
                    lease.state = RETURNED
                if lease.key == UNORDERED:
                    self.due.pop(offset, None)
                lease.until = until
                self._count(lease, 1)
                moved.append(lease)
        self._watch(moved, until)

    def make_due(self, lease: TrackedMessage) -> None:
        self._unwatch(lease)
        self.due[lease.offset if lease.key == UNORDERED else self.lines[lease.key][0].offset] = None

    def settle(self, offsets: list[int]) -> None:
        before = len(self.leases)
        for offset in offsets:
            lease = self.leases.get(offset)
            if lease is None:
                self._remove_copy(offset)
                continue
            self._unwatch(lease)
            if lease.key == UNORDERED:
                self._remove(lease)
                continue
            self._count(lease, -1)
            lease.state = ACKED
            self._count(lease, 1)
            line = self.lines[lease.key]
            while len(line) > 0 and line[0].state == ACKED:
                self._remove(line.popleft())
            if len(line) > 0:
                self.due[line[0].offset] = None
            else:
                del self.lines[lease.key]
        self.pop_topic.count(len(self.leases) - before)
        self._move_to(self.next)

    def _remove(self, lease: TrackedMessage) -> None:
        del self.leases[lease.offset]
        self._count(lease, -1)
        self.due.pop(lease.offset, None)

    def add_copy(self, lease: TrackedMessage) -> None:
        """A book that has followed the log has a restated one already."""
        if lease.offset in self.copies:
            return
        self.copies[lease.offset] = lease
        self.copied_before = max(self.copied_before, lease.offset + 1)
        if lease.key != UNORDERED:
            self.copied_keys[lease.key] = self.copied_keys.get(lease.key, 0) + 1
        self.pop_topic.count(1)
        self.pop_topic.copy_count += 1
        self.pop_topic.expiries.add(self, [lease], lease.until)

    def _remove_copy(self, offset: int) -> None:
        lease = self.copies.pop(offset, None)
        if lease is None:
            return
        lease.watch = 0
        self.pop_topic.expiries.lapsed.pop(lease, None)
        self.pop_topic.count(-1)
        self.pop_topic.copy_count -= 1
        if lease.key != UNORDERED:
            self.copied_keys[lease.key] -= 1
            if self.copied_keys[lease.key] == 0:
                del self.copied_keys[lease.key]
            if lease.key in self.lines:
                self.due[self.lines[lease.key][0].offset] = None

    def leases_before(self, offset: int, limit: int) -> list[TrackedMessage]:
        found: list[TrackedMessage] = []
        for lease in self.leases.values():
            if lease.offset >= offset or len(found) >= limit:
                break
            found.append(lease)
        return found

    def cut(self, first: int) -> None:
        self.settle([each.offset for each in self.leases_before(first, len(self.leases))])
        self._move_to(max(first, self.next))

    def _move_to(self, end: int) -> None:
        self.next = end
        self.scanned_offset = max(self.scanned_offset, end)
        if self.first_unfinished not in self.leases:
            first_unfinished = (
                self.first_unfinished + 1
                if self.first_unfinished + 1 in self.leases
                else next(iter(self.leases), end)
            )
            if self.cursor is not None and self.cursor.committed == self.first_unfinished:
                self.cursor.committed = first_unfinished
            self.first_unfinished = first_unfinished

    def restore(self, rows: list[InFlightRow], voided: list[int], set_back_ms: int) -> None:
        """A book that has followed the log has them already."""
        last = next(reversed(self.leases), -1)
        hidden: dict[int, list[TrackedMessage]] = {}
        for index, row in enumerate(rows):
            if row[0] > last:
                lease = lease_from(row, set_back_ms)
                lease.voided = voided[index] if voided else 0
                self._add(lease)
                self.pop_topic.count(1)
                self.first_unfinished = min(self.first_unfinished, lease.offset)
                if lease.state in (IN_FLIGHT, RETURNED):
                    hidden.setdefault(lease.until, []).append(lease)
        for until, leases in hidden.items():
            self._watch(leases, until)
