"""Chooses what one receive gets: first what is due again, then what is new."""

import hashlib
import itertools
from typing import Final

from librt.strings import read_i64_be

from liftmq.broker.filters import Filter
from liftmq.broker.journal import Change, LeasesFound
from liftmq.broker.lease_book import UNORDERED, Book, Desk, Lease
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.leases import Delivery
from liftmq.protocol.properties import Property, parse_properties
from liftmq.protocol.record import Record, properties_of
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


class Picking:
    """It alters no lease: `changes` do that, once the log has taken them.

    With a `max_count` of 0 it only finds out whether a receive would get anywhere. Such a watch may outlive
    its consumer, so its filter must rule nothing in or out.
    """

    def __init__(
        self, store: Store, wanted: Filter, is_ordered: bool, max_count: int, max_bytes: int, max_retries: int
    ) -> None:
        self.deliveries: list[Delivery] = []
        self.chosen: dict[Book, list[int]] = {}
        self.found: list[Change] = []
        self.spent: list[tuple[Book, Lease]] = []  # Out of attempts, or no longer readable.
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
        self._sizes: dict[Book, int] = {}
        self._added = 0

    @property
    def is_full(self) -> bool:
        return self._count_left <= 0 or self._bytes_left <= 0

    def count_delivered(self) -> None:
        for book, offsets in self.chosen.items():
            if book.cursor is not None:
                book.cursor.delivered += len(offsets)
                book.cursor.delivered_bytes += self._sizes[book]

    def _choose(self, book: Book, offset: int, attempt: int, record: bytes) -> bool:
        """The first is taken whatever its size."""
        if self.is_full or (len(record) > self._bytes_left and len(self.deliveries) > 0):
            self._count_left = 0
            return False
        self.deliveries.append(Delivery(book.queue_id, offset, attempt, record))
        self.chosen.setdefault(book, []).append(offset)
        self._sizes[book] = self._sizes.get(book, 0) + len(record)
        self._count_left -= 1
        self._bytes_left -= len(record)
        return True

    def pick_due(self, book: Book) -> None:
        for offset in list(itertools.islice(book.due, max(_STEP, self._count_left))):
            if self.is_full:
                return
            first = book.leases[offset]
            if first.key != UNORDERED and book.is_line_hidden(first.key):
                del book.due[offset]  # Whatever ends that lease puts it back.
                self.has_unexamined |= len(book.due) > 0
                continue
            record = None if first.attempts > self._max_retries else stored(self._store, book, offset)
            if record is None:
                if len(self.spent) < _MAX_SPENT:
                    self.spent.append((book, first))
            elif self._choose(book, offset, first.attempts + 1, record) and first.key != UNORDERED:
                for lease in itertools.islice(book.lines[first.key], 1, self._count_left + 1):
                    record = stored(self._store, book, lease.offset)
                    if record is None or not self._choose(book, lease.offset, 1, record):
                        break

    def _room(self, desk: Desk, share: int) -> int:
        """How many more leases there may be, within one `share` of the bounds."""
        room = min(MAX_LEASES_PER_DESK // share - desk.size, MAX_LEASES // share - desk.total.leases)
        return min(room, MAX_LEASES_PER_GROUP // share - desk.share.leases) - self._added

    def pick_new(self, book: Book, limit: int) -> None:
        """From the offsets before `limit`."""
        desk = book.desk
        if self._room(desk, 1) <= 0:
            self.is_at_limit = True
            return
        change = LeasesFound(desk.group, desk.topic, book.queue_id, book.next, book.ahead, [], [], [])
        goes_on = self._examine(book, change, limit, self._count_left, self._bytes_left)
        if self._is_watch:
            self.has_news |= change.end > book.ahead
            return
        if goes_on and len(change.keys) > 0 and not self.is_full:  # Some had to wait, so look further.
            goes_on = self._examine(book, change, limit, _STEP - len(change.keys), _STEP_BYTES)
        self.has_unexamined |= goes_on
        book.seen.add(book.ahead, change.end, self._wanted)
        if len(change.offsets) > 0:
            self.found.append(change)
        else:
            book.ahead = change.end

    def _examine(self, book: Book, change: LeasesFound, limit: int, count: int, size: int) -> bool:
        """Adds to `change`. True if there is more after it that could be examined."""
        desk, wanted, start = book.desk, self._wanted, change.end
        count = min(count, _STEP, self._room(desk, 1))
        if count <= 0:
            return True
        is_retry = book.queue_id < 0
        is_ordered = self.is_ordered and not is_retry
        found = self._store.read(book.queue, start, count, size, wanted, may_defer=True)
        self.is_cold |= found.is_cold
        change.end = min(found.next_offset, limit)
        for record in found.records:
            offset = int(read_i64_be(record, 20))
            if offset >= limit:
                break
            attempts = _attempts_if_for(desk.topic, record) if is_retry else 0
            if attempts < 0:
                continue
            key = order_key(record) if is_ordered else UNORDERED
            # Messages that only wait behind their group may use half, which leaves the rest to others.
            is_kept = (
                self._room(desk, 2) > 0
                if key in book.lines or key in book.copied_keys
                else self._choose(book, offset, attempts + 1, record)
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


def stored(store: Store, book: Book, offset: int) -> bytes | None:
    """None if the message has expired or is damaged."""
    if offset >= book.queue.visible:  # Just after a slave has become the master.
        raise Refusal(Status.SERVICE_NOT_AVAILABLE, "the log is not yet stable: try again")
    records = store.read(book.queue, offset, 1, 0).records if offset >= book.queue.first else []
    return records[0] if len(records) > 0 else None


def _attempts_if_for(topic: str, data: bytes) -> int:
    """Of a record in the retry topic. Negative if it belongs to another of the group's topics."""
    record = Record(data)
    return max(record.reconsume_times, 0) if record.properties().get(Property.RETRY_TOPIC) == topic else -1
