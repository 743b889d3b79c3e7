"""One group's pop state in one queue: which messages are unfinished, and what state each is in.

        all finished | the unfinished ones are tracked | ruled out by the filter | not looked at
              first_unfinished                    next_offset              scanned_offset

The journal's changes make this state, so a replay arrives at the same. Only what can be worked out again
(`scanned_offset`, `due`, `Expiries`) moves without a record. All times here are on the `PopClock`.
"""

import heapq
from collections import deque
from typing import Final

from liftmq.broker.consume.long_polling import Wakeups
from liftmq.broker.consume.pop.messages import ACKED, IN_FLIGHT, RETURNED, UNORDERED, WAITING, TrackedMessage
from liftmq.broker.core.journal import InFlightRow
from liftmq.broker.metadata.offsets import Cursor, ServedRange
from liftmq.store.index.consume_queue import ConsumeQueue

STEP: Final = 1024  # Messages that one step of a long task may go through.


class PopUsage:
    """How much of the broker's bounds is taken, by one group or by all."""

    def __init__(self) -> None:
        self.messages = 0
        self.pop_queues = 0


class Expiries:
    """A heap of the times at which invisible messages become visible again, for the whole broker.

    An ack or a renewal leaves the old entry in place, and `expiry_id` tells that it no longer applies. Once
    such entries far outnumber the messages, the heap is set aside. Each new entry then brings over a few that
    still apply, so no call goes through them all.
    """

    def __init__(self, total: PopUsage, wakeups: Wakeups) -> None:
        self.size = 0  # How many messages the entries name.
        self.wakeups = wakeups
        self.expired_copies: dict[TrackedMessage, PopQueue] = {}  # `Redelivery` leaves these to their timers.
        self._total = total
        self._heap: list[tuple[int, int, PopQueue, list[TrackedMessage]]] = []
        self._aside: list[tuple[int, int, PopQueue, list[TrackedMessage]]] = []
        self._last_id = 0

    def add(self, pop_queue: "PopQueue", messages: list[TrackedMessage], until_ms: int) -> None:
        if len(messages) == 0:
            return
        self._last_id += 1
        for message in messages:
            message.expiry_id = self._last_id
        heapq.heappush(self._heap, (until_ms, self._last_id, pop_queue, messages))
        self.size += len(messages)
        if len(self._aside) == 0 and self.size > 3 * self._total.messages + 64:
            self._aside, self._heap = self._heap, []
        if len(self._aside) > 0:
            self._bring_over(4 * len(messages))

    def _bring_over(self, quota: int) -> None:
        while quota > 0 and len(self._aside) > 0:
            # A heap without its last entry is still a heap.
            until_ms, expiry_id, pop_queue, messages = self._aside.pop()
            kept = [each for each in messages if each.expiry_id == expiry_id and not pop_queue.is_closed]
            quota -= len(messages)
            self.size -= len(messages) - len(kept)
            if len(kept) > 0:
                heapq.heappush(self._heap, (until_ms, expiry_id, pop_queue, kept))

    def collect(self, now_ms: int) -> bool:
        """Make due some of the messages whose invisible time is over. True if there are more."""
        quota = STEP
        for heap in (self._aside, self._heap):
            while len(heap) > 0 and heap[0][0] <= now_ms:
                if quota <= 0:
                    return True
                _, expiry_id, pop_queue, messages = heapq.heappop(heap)
                quota -= len(messages) + 1
                self.size -= len(messages)
                for message in messages:
                    if message.expiry_id == expiry_id and not pop_queue.is_closed:
                        self._expire(pop_queue, message)
        return False

    def _expire(self, pop_queue: "PopQueue", message: TrackedMessage) -> None:
        if message.copy_at != 0:
            message.expiry_id = 0
            self.expired_copies[message] = pop_queue
        else:
            pop_queue.make_due(message)
            pop_queue.wake_held_pops()


class PopTopic:
    """One group's pop queues in one topic, and what they take of the bounds."""

    def __init__(self, group: str, topic: str, share: PopUsage, total: PopUsage, expiries: Expiries) -> None:
        self.group = group
        self.topic = topic
        self.share = share  # The group's, over all its topics.
        self.total = total
        self.expiries = expiries
        self.pop_queues: dict[int, PopQueue] = {}  # By the queue id that receipt handles carry.
        self.size = 0  # Tracked messages, copies included.
        self.copy_count = 0
        self.is_closed = False
        self.is_deleted = False  # It was closed along with its topic or group.
        self.rotation = 0  # Each pop begins one queue further on, so that none is starved.
        self.opened = 0  # The topic's queues before this id have been opened.
        # While a group that is new to the topic opens them: its start setting, and the high watermark then.
        self.arrival: tuple[int, int] | None = None

    def count(self, messages: int, pop_queues: int = 0) -> None:
        self.size += messages
        self.share.messages += messages
        self.total.messages += messages
        self.share.pop_queues += pop_queues
        self.total.pop_queues += pop_queues


class PopQueue:
    """Each offset before `next_offset` is in `messages`, is in `copies`, or is finished.

    The group's consumer offset follows `first_unfinished`, so that lag shows and the group can go back to
    pulling. If anything else moves that offset, this state is out of date, and the next pop starts afresh.
    """

    def __init__(
        self,
        pop_topic: PopTopic,
        queue_id: int,
        queue: ConsumeQueue,
        cursor: Cursor | None,
        start: int,
        after_pop_id: int,
    ) -> None:
        self.pop_topic = pop_topic
        self.group = pop_topic.group
        self.queue_id = queue_id  # Below -1 if `queue` is in the group's retry topic.
        self.queue = queue
        self.cursor = cursor  # None in the retry topic, whose queues the group's topics share.
        self.after_pop_id = after_pop_id  # Handles up to this id are from before a reset or a deletion.
        self.first_unfinished = start
        self.next_offset = start
        self.scanned_offset = start  # Ahead of the log: see `Pops.save_skipped`.
        self.served = ServedRange()
        self.messages: dict[int, TrackedMessage] = {}  # By offset, and in that order.
        # By key, oldest first. Those that have been handed out are at the front.
        self.message_groups: dict[int, deque[TrackedMessage]] = {}
        # Offsets that may be ready to hand out. Of a message group, only the first is ever here.
        self.due: dict[int, None] = {}
        self.copies: dict[int, TrackedMessage] = {}  # Those that retention has copied to timers.
        self.copied_keys: dict[int, int] = {}  # How many of them each message group has.
        self.copied_before = 0  # No message from this offset on has been copied.
        # Of `messages`: the ACKED, the others that have had an attempt, and the IN_FLIGHT still invisible.
        self.acked = 0
        self.tried = 0
        self.in_flight = 0

    @property
    def row_key(self) -> tuple[str, str, int]:
        """The group, topic and queue id with which its journal changes begin."""
        return self.group, self.pop_topic.topic, self.queue_id

    @property
    def is_current(self) -> bool:
        """False once a consumer that pulls has moved the group's offset."""
        return self.cursor is None or self.cursor.committed == self.first_unfinished

    @property
    def is_closed(self) -> bool:
        return self.pop_topic.is_closed or self.pop_topic.pop_queues.get(self.queue_id) is not self

    @property
    def may_have_more(self) -> bool:
        """False if a pop would certainly find nothing here."""
        return len(self.due) > 0 or self.scanned_offset < self.queue.visible

    def find(self, offset: int) -> TrackedMessage | None:
        return self.messages.get(offset) or self.copies.get(offset)

    def wake_held_pops(self) -> None:
        self.pop_topic.expiries.wakeups.wake_pops(self.pop_topic.topic, self.group)

    def _count(self, message: TrackedMessage, sign: int) -> None:
        if message.state == ACKED:
            self.acked += sign
        elif message.attempts > 0:
            self.tried += sign

    def _hide(self, messages: list[TrackedMessage], until_ms: int) -> None:
        for message in messages:
            if message.state == IN_FLIGHT:
                self.in_flight += 1
        self.pop_topic.expiries.add(self, messages, until_ms)

    def _unhide(self, message: TrackedMessage) -> None:
        """Call it before the message's state changes."""
        if message.expiry_id != 0:
            message.expiry_id = 0
            if message.state == IN_FLIGHT:
                self.in_flight -= 1

    def add_found(self, end: int, offsets: list[int], keys: list[int], attempts: list[int]) -> None:
        for index, offset in enumerate(offsets):
            key = keys[index] if keys else UNORDERED
            self._add(TrackedMessage(offset, key, attempts[index] if attempts else 0))
        self.pop_topic.count(len(offsets))
        self._advance(end)

    def _add(self, message: TrackedMessage) -> None:
        self.messages[message.offset] = message
        self._count(message, 1)
        if message.key == UNORDERED:
            if message.state == WAITING:
                self.due[message.offset] = None
            return
        message_group = self.message_groups.get(message.key)
        if message_group is None:
            message_group = self.message_groups[message.key] = deque()
            self.due[message.offset] = None
        message_group.append(message)

    def hand_out(self, offsets: list[int], pop_id: int, until_ms: int) -> None:
        given: list[TrackedMessage] = []
        for offset in offsets:
            message = self.messages.get(offset)
            if message is not None:
                if message.key != UNORDERED and self.message_groups[message.key][0] is message:
                    self._restart_group(message.key)
                self.due.pop(offset, None)
                self._unhide(message)
                self._count(message, -1)
                message.attempts += 1
                message.state, message.pop_id, message.until_ms = IN_FLIGHT, pop_id, until_ms
                self._count(message, 1)
                given.append(message)
        self._hide(given, until_ms)

    def _restart_group(self, key: int) -> None:
        """Its first message goes out again. Those behind it have not failed, so they are as new."""
        for message in self.handed_out_of(key)[1:]:
            self._unhide(message)
            self._count(message, -1)
            message.voided += message.attempts
            message.state, message.pop_id, message.until_ms, message.attempts = WAITING, 0, 0, 0

    def is_group_invisible(self, key: int) -> bool:
        """While any message of a message group is invisible, none of it may be handed out."""
        for message in self.message_groups[key]:
            if message.state == WAITING:
                break
            if message.expiry_id != 0:
                return True
        return key in self.copied_keys

    def handed_out_of(self, key: int) -> list[TrackedMessage]:
        found: list[TrackedMessage] = []
        for message in self.message_groups[key]:
            if message.state == WAITING:
                break
            found.append(message)
        return found

    def set_invisible(self, offsets: list[int], until_ms: int, is_returned: bool, is_counted: bool) -> None:
        changed: list[TrackedMessage] = []
        for offset in dict.fromkeys(offsets):
            message = self.messages.get(offset)
            if message is not None and message.state in (IN_FLIGHT, RETURNED):
                self._unhide(message)
                self._count(message, -1)
                if not is_counted and message.state == IN_FLIGHT:
                    message.attempts -= 1
                if is_returned:
                    message.state = RETURNED
                if message.key == UNORDERED:
                    self.due.pop(offset, None)
                message.until_ms = until_ms
                self._count(message, 1)
                changed.append(message)
        self._hide(changed, until_ms)

    def make_due(self, message: TrackedMessage) -> None:
        self._unhide(message)
        first = message if message.key == UNORDERED else self.message_groups[message.key][0]
        self.due[first.offset] = None

    def finish(self, offsets: list[int]) -> None:
        before = len(self.messages)
        for offset in offsets:
            message = self.messages.get(offset)
            if message is None:
                self._remove_copy(offset)
                continue
            self._unhide(message)
            if message.key == UNORDERED:
                self._remove(message)
                continue
            self._count(message, -1)
            message.state = ACKED
            self._count(message, 1)
            message_group = self.message_groups[message.key]
            while len(message_group) > 0 and message_group[0].state == ACKED:
                self._remove(message_group.popleft())
            if len(message_group) > 0:
                self.due[message_group[0].offset] = None
            else:
                del self.message_groups[message.key]
        self.pop_topic.count(len(self.messages) - before)
        self._advance(self.next_offset)

    def _remove(self, message: TrackedMessage) -> None:
        del self.messages[message.offset]
        self._count(message, -1)
        self.due.pop(message.offset, None)

    def add_copy(self, message: TrackedMessage) -> None:
        if message.offset in self.copies:  # The record is a rewrite of what is already known.
            return
        self.copies[message.offset] = message
        self.copied_before = max(self.copied_before, message.offset + 1)
        if message.key != UNORDERED:
            self.copied_keys[message.key] = self.copied_keys.get(message.key, 0) + 1
        self.pop_topic.count(1)
        self.pop_topic.copy_count += 1
        self.pop_topic.expiries.add(self, [message], message.until_ms)

    def _remove_copy(self, offset: int) -> None:
        message = self.copies.pop(offset, None)
        if message is None:
            return
        message.expiry_id = 0
        self.pop_topic.expiries.expired_copies.pop(message, None)
        self.pop_topic.count(-1)
        self.pop_topic.copy_count -= 1
        if message.key != UNORDERED:
            self.copied_keys[message.key] -= 1
            if self.copied_keys[message.key] == 0:
                del self.copied_keys[message.key]
            if message.key in self.message_groups:
                self.due[self.message_groups[message.key][0].offset] = None

    def offsets_before(self, end: int, limit: int) -> list[int]:
        found: list[int] = []
        for offset in self.messages:
            if offset >= end or len(found) >= limit:
                break
            found.append(offset)
        return found

    def cut(self, first: int) -> None:
        """Retention has removed the messages before `first`."""
        self.finish(self.offsets_before(first, len(self.messages)))
        self._advance(max(first, self.next_offset))

    def _advance(self, end: int) -> None:
        self.next_offset = end
        self.scanned_offset = max(self.scanned_offset, end)
        old = self.first_unfinished
        if old not in self.messages:
            # Finding a dict's first key is slow after many deletions, so try the usual answer first.
            self.first_unfinished = old + 1 if old + 1 in self.messages else next(iter(self.messages), end)
            if self.cursor is not None and self.cursor.committed == old:
                self.cursor.committed = self.first_unfinished

    def restore(self, rows: list[InFlightRow], voided: list[int], set_back_ms: int) -> None:
        """Add rows from a snapshot or a rewrite. A queue that has followed the log has them already."""
        last = next(reversed(self.messages), -1)
        invisible: dict[int, list[TrackedMessage]] = {}
        for index, row in enumerate(rows):
            if row[0] > last:
                message = TrackedMessage.from_row(row, set_back_ms)
                message.voided = voided[index] if voided else 0
                self._add(message)
                self.pop_topic.count(1)
                self.first_unfinished = min(self.first_unfinished, message.offset)
                if message.state in (IN_FLIGHT, RETURNED):
                    invisible.setdefault(message.until_ms, []).append(message)
        for until_ms, messages in invisible.items():
            self._hide(messages, until_ms)
