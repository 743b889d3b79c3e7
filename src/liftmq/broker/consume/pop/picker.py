"""Chooses what one receive gets: first what is due again, then what is new."""

import hashlib
import itertools
from typing import Final

from librt.strings import read_i64_be

from liftmq.broker.consume.pop.queues import UNORDERED, PopQueue, PopTopic, TrackedMessage
from liftmq.broker.core.journal import Change, MessagesFound
from liftmq.broker.filter.filters import Filter
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import PoppedMessage
from liftmq.protocol.message.properties import Property, parse_properties
from liftmq.protocol.message.record import Record, properties_of
from liftmq.store.store import Store

# Not final, so that tests can lower them once compiled.
MAX_LEASES = 500_000
MAX_LEASES_PER_GROUP = 250_000
MAX_LEASES_PER_DESK = 100_000
# Messages that one receive looks at in a queue. It also keeps a change within the smallest segment.
_STEP: Final = 128
_STEP_BYTES: Final = 1024 * 1024
_MAX_SPENT: Final = 32


def order_key(record: bytes) -> int:
    """Messages with no group, such as those that a sender placed in a queue itself, make one line."""
    group = parse_properties(properties_of(record)).get(Property.SHARDING_KEY)
    return 0 if group is None else int.from_bytes(hashlib.blake2b(group.encode(), digest_size=7).digest())


class Picker:
    """It alters no lease: `changes` do that, once the log has taken them.

    With a `max_count` of 0 it only finds out whether a receive would get anywhere. Such a watch may outlive
    its consumer, so its filter must rule nothing in or out.
    """

    def __init__(
        self, store: Store, wanted: Filter, is_ordered: bool, max_count: int, max_bytes: int, max_retries: int
    ) -> None:
        self.deliveries: list[PoppedMessage] = []
        self.chosen: dict[PopQueue, list[int]] = {}
        self.found: list[Change] = []
        self.spent: list[tuple[PopQueue, TrackedMessage]] = []  # Out of attempts, or no longer readable.
        self.has_unexamined = False  # Another look could find more, with nothing else changed.
        self.is_at_limit = False
        self.has_news = False  # For a watch: there are new messages to take, or to pass over.
        self._is_watch = max_count == 0
        self.is_cold = False  # Some queue's next messages are being loaded from the disk.
        self._store = store
        self._wanted = wanted
        self.is_ordered = is_ordered
        self._count_left = max(max_count, 1)
        self._bytes_left = max_bytes
        self._max_retries = max_retries
        self._sizes: dict[PopQueue, int] = {}
        self._added = 0

    @property
    def is_full(self) -> bool:
        return self._count_left <= 0 or self._bytes_left <= 0

    def count_delivered(self) -> None:
        for pop_queue, offsets in self.chosen.items():
            if pop_queue.cursor is not None:
                pop_queue.cursor.delivered += len(offsets)
                pop_queue.cursor.delivered_bytes += self._sizes[pop_queue]

    def _choose(self, pop_queue: PopQueue, offset: int, attempt: int, record: bytes) -> bool:
        """The first is taken whatever its size."""
        if self.is_full or (len(record) > self._bytes_left and len(self.deliveries) > 0):
            self._count_left = 0
            return False
        self.deliveries.append(PoppedMessage(pop_queue.queue_id, offset, attempt, record))
        self.chosen.setdefault(pop_queue, []).append(offset)
        self._sizes[pop_queue] = self._sizes.get(pop_queue, 0) + len(record)
        self._count_left -= 1
        self._bytes_left -= len(record)
        return True

    def pick_due(self, pop_queue: PopQueue) -> None:
        for offset in list(itertools.islice(pop_queue.due, max(_STEP, self._count_left))):
            if self.is_full:
                return
            first = pop_queue.leases[offset]
            if first.key != UNORDERED and pop_queue.is_line_hidden(first.key):
                del pop_queue.due[offset]  # Whatever ends that lease puts it back.
                self.has_unexamined |= len(pop_queue.due) > 0
                continue
            record = None if first.attempts > self._max_retries else stored(self._store, pop_queue, offset)
            if record is None:
                if len(self.spent) < _MAX_SPENT:
                    self.spent.append((pop_queue, first))
            elif self._choose(pop_queue, offset, first.attempts + 1, record) and first.key != UNORDERED:
                for lease in itertools.islice(pop_queue.lines[first.key], 1, self._count_left + 1):
                    record = stored(self._store, pop_queue, lease.offset)
                    if record is None or not self._choose(pop_queue, lease.offset, 1, record):
                        break

    def _room(self, pop_topic: PopTopic, share: int) -> int:
        """How many more leases there may be, within one `share` of the bounds."""
        room = min(
            MAX_LEASES_PER_DESK // share - pop_topic.size, MAX_LEASES // share - pop_topic.total.leases
        )
        return min(room, MAX_LEASES_PER_GROUP // share - pop_topic.share.leases) - self._added

    def pick_new(self, pop_queue: PopQueue, limit: int) -> None:
        """From the offsets before `limit`."""
        pop_topic = pop_queue.pop_topic
        if self._room(pop_topic, 1) <= 0:
            self.is_at_limit = True
            return
        change = MessagesFound(
            pop_topic.group,
            pop_topic.topic,
            pop_queue.queue_id,
            pop_queue.next,
            pop_queue.scanned_offset,
            [],
            [],
            [],
        )
        goes_on = self._examine(pop_queue, change, limit, self._count_left, self._bytes_left)
        if self._is_watch:
            self.has_news |= change.end > pop_queue.scanned_offset
            return
        if goes_on and len(change.keys) > 0 and not self.is_full:  # Some had to wait, so look further.
            goes_on = self._examine(pop_queue, change, limit, _STEP - len(change.keys), _STEP_BYTES)
        self.has_unexamined |= goes_on
        pop_queue.seen.add(pop_queue.scanned_offset, change.end, self._wanted)
        if len(change.offsets) > 0:
            self.found.append(change)
        else:
            pop_queue.scanned_offset = change.end

    def _examine(self, pop_queue: PopQueue, change: MessagesFound, limit: int, count: int, size: int) -> bool:
        """Adds to `change`. True if there is more after it that could be examined."""
        pop_topic, wanted, start = pop_queue.pop_topic, self._wanted, change.end
        count = min(count, _STEP, self._room(pop_topic, 1))
        if count <= 0:
            return True
        is_retry = pop_queue.queue_id < 0
        is_ordered = self.is_ordered and not is_retry
        found = self._store.read(pop_queue.queue, start, count, size, wanted=wanted, may_defer=True)
        self.is_cold |= found.is_cold
        change.end = min(found.next_offset, limit)
        for record in found.records:
            offset = int(read_i64_be(record, 20))
            if offset >= limit:
                break
            attempts = _attempts_if_for(pop_topic.topic, record) if is_retry else 0
            if attempts < 0:
                continue
            key = order_key(record) if is_ordered else UNORDERED
            # Messages that only wait behind their group may use half, which leaves the rest to others.
            is_kept = (
                self._room(pop_topic, 2) > 0
                if key in pop_queue.lines or key in pop_queue.copied_keys
                else self._choose(pop_queue, offset, attempts + 1, record)
            )
            if not is_kept:
                change.end = offset
                return False
            self._added += 1
            change.offsets.append(offset)
            if is_ordered:
                change.keys.append(key)
            if is_retry:
                change.attempts.append(attempts)
        return start < change.end < limit


def too_many_leases() -> Refusal:
    return Refusal(
        Status.FLOW_CONTROL,
        f"too many messages are unacknowledged: a group has at most {MAX_LEASES_PER_DESK} in a topic "
        f"and {MAX_LEASES_PER_GROUP} in all, and a broker {MAX_LEASES}",
    )


def stored(store: Store, pop_queue: PopQueue, offset: int) -> bytes | None:
    """None if the message has expired or is damaged."""
    if offset >= pop_queue.queue.visible:  # Just after a slave has become the master.
        raise Refusal(Status.SERVICE_NOT_AVAILABLE, "the log is not yet stable: try again")
    records = store.read(pop_queue.queue, offset, 1, 0).records if offset >= pop_queue.queue.first else []
    return records[0] if len(records) > 0 else None


def _attempts_if_for(topic: str, data: bytes) -> int:
    """Of a record in the retry topic. Negative if it belongs to another of the group's topics."""
    record = Record(data)
    return max(record.reconsume_times, 0) if record.properties().get(Property.RETRY_TOPIC) == topic else -1
