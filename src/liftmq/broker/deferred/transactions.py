"""Transactional messages: storing half messages, and committing or rolling them back."""

import itertools
import logging
import sys
from typing import Final

from liftmq.broker.core.journal import HalfChecked
from liftmq.broker.core.setbacks import TOLERANCE_MS
from liftmq.broker.core.shares import bound_for, has_room
from liftmq.broker.deferred.check_schedule import CheckSchedule
from liftmq.broker.deferred.copier import MAX_RUN, Copier, Stretch, dropping
from liftmq.broker.deferred.delays import integer_property
from liftmq.broker.deferred.half_messages import HALF_TOPIC, HalfMessage, HalfMessageTable
from liftmq.broker.deferred.moved_halves import find_imported, find_rewritten
from liftmq.broker.deferred.parsed_message import ParsedMessage, first_place, own_place, skipping_unstorable
from liftmq.broker.deferred.snapshot_state import HalfState
from liftmq.broker.deferred.timers import Timers
from liftmq.broker.metadata.topics import Topic, Topics
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.kernel.drafts import Drafts
from liftmq.protocol.codes import Perm, Status, SysFlag
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.message.properties import Property, encode_properties
from liftmq.protocol.message.record import Message, Record, drafted_message
from liftmq.protocol.names import ABANDONED_TOPIC
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import INTERNAL_PREFIX, Store

ROLLBACK_TOPIC = INTERNAL_PREFIX + "rollbacks"
MAX_PENDING = 200_000
_MAX_GROUP_LENGTH = 255
_STEP_COUNT = 100
_STEP_BYTES = 2 * 1024 * 1024
_REVIEWED_PER_STEP = 1000

_NOT_IN_HALF: Final = dropping(
    Property.REAL_TOPIC, Property.REAL_QUEUE_ID, Property.TRANSACTION_ID, Property.CHECK_TIMES, Property.DUE
)
_NOT_COMMITTED: Final = dropping(Property.TRANSACTIONAL)
_NOT_COMMITTED_AFTER_CHECKS: Final = dropping(Property.TRANSACTIONAL, Property.CHECK_TIMES)
_ID_NAME: Final = Property.TRANSACTION_ID.encode()

# The arguments of `Transactions.end`, with the id encoded.
Outcome = tuple[str, int, int, int, bytes]

log = logging.getLogger(__name__)


class Transactions:
    """Owns the pending half messages.

    - The first outcome stands. A later commit or rollback is refused.
    - The record that ends a half message names it as its `source` and has the commit bit. That holds for a
      commit, a rollback, an abandonment and the copy that retention writes.
    - A copy still answers to the offsets that the sender was given.
    """

    def __init__(
        self, settings: BrokerSettings, store: Store, topics: Topics, timers: Timers, clock: Clock
    ) -> None:
        self._halves = HalfMessageTable()
        self._copier = Copier(store)
        self.pending = self._halves.pending
        self.max_pending = MAX_PENDING
        self.schedule = CheckSchedule()
        self.setbacks = timers.setbacks
        self._settings = settings
        self._store = store
        self._topics = topics
        self._timers = timers
        self._clock = clock
        self._unreviewed: list[int] = []  # Log offsets that are not in the schedule yet. The oldest is last.
        self._must_review = False
        self._setback_count = 0
        # A snapshot does not say which half messages are rewritten copies. `review` reads that from the log.
        self._has_unread = False

    @property
    def queue(self) -> ConsumeQueue:
        return self._store.queues.get(HALF_TOPIC, 0)

    def prepare(self, topic: str, sends: Drafts, stretches: list[Stretch]) -> None:
        """Store all these sends as half messages, or none."""
        if self._settings.reject_transaction_message:
            raise Refusal(
                Status.NO_PERMISSION, "this broker takes no transactions (rejectTransactionMessage)"
            )
        copies = self._copier.copies
        copies.clear()
        immunities_ms: list[int] = []
        for stretch in stretches:
            self._require_share(stretch.directives.get(Property.PRODUCER_GROUP, ""), sends.count)
            immunities_ms.append(self._immunity_ms(stretch.directives))
            added = b""
            if stretch.due_ms is not None or Property.DUE in stretch.directives:
                added = encode_properties({Property.DUE: str(stretch.due_ms or 0)})
            copies.add_sends(sends, stretch.end, topic.encode(), _NOT_IN_HALF, _ID_NAME, added)
        queue = self.queue
        queue_offset, now_ms, topic = queue.end, self._clock.now_ms(), sys.intern(topic)
        log_offsets = self._copier.put_pending(queue, sends)
        for stretch, wait_ms in zip(stretches, immunities_ms, strict=True):
            group = sys.intern(stretch.directives[Property.PRODUCER_GROUP])
            for at in range(stretch.start, stretch.end):
                self._add(
                    HalfMessage(
                        log_offsets[at], group, queue_offset + at, now_ms + wait_ms, 0, topic, wait_ms
                    )
                )

    def _require_share(self, group: str, count: int) -> None:
        if not 0 < len(group) <= _MAX_GROUP_LENGTH:
            raise Refusal(
                Status.MESSAGE_ILLEGAL, "a transactional message needs its producer group in PGROUP"
            )
        own = self._halves.by_group.get(group, 0)
        if not has_room(own, len(self.pending), bound_for(count, self.max_pending)):
            raise Refusal(
                Status.SERVICE_NOT_AVAILABLE,
                f"{own} transactions of the group {quoted(group)} already await an outcome, "
                f"which is its share of the broker's {self.max_pending}",
            )

    def import_half_message(self, parsed: ParsedMessage, queue: ConsumeQueue, stored_ms: int) -> None:
        """Store a half message from Apache's log. Its check-backs start afresh."""
        parsed.set_destination(queue)
        parsed.properties.pop(Property.CHECK_TIMES, None)
        parsed.properties.pop(Property.DUE, None)
        for name in (Property.IMMUNITY, Property.ONS_IMMUNITY):  # Apache lets a bad value pass.
            if not parsed.properties.get(name, "0").isdecimal():
                del parsed.properties[name]
        parsed.properties.setdefault(Property.PRODUCER_GROUP, "unknown")
        immunity_ms = self._immunity_ms(parsed.properties)
        log_offset = self._store.put(self.queue, parsed.message())
        group, topic = parsed.properties[Property.PRODUCER_GROUP], sys.intern(parsed.real_topic)
        self._add(
            HalfMessage(log_offset, group, self.queue.end - 1, stored_ms + immunity_ms, 0, topic, immunity_ms)
        )

    def _immunity_ms(self, properties: dict[str, str]) -> int:
        """How long a half message waits before its first check-back."""
        for name in (Property.IMMUNITY, Property.ONS_IMMUNITY):
            immunity_s = integer_property(properties, name)
            if immunity_s is not None and immunity_s >= 0:
                return min(immunity_s, self._settings.timer_max_delay_sec) * 1000
        return self._settings.transaction_time_out

    def _add(self, half: HalfMessage) -> None:
        self._halves.add(half)
        if self.schedule.size > 2 * len(self.pending) + 10_000:
            self.schedule.clear()
            self._must_review = True
        self.schedule.add(half)

    def find(self, log_offset: int) -> HalfMessage | None:
        """The pending half message that was stored at this log offset, wherever it is now."""
        return self._halves.find(log_offset)

    def drop_topic(self) -> None:
        """A topic has been deleted. The next review rolls its half messages back."""
        self._must_review = True

    def end(self, group: str, log_offset: int, queue_offset: int, outcome: int, message_id: str) -> None:
        """Commit or roll back. An outcome of 0 means "unknown", and changes nothing.

        `message_id` may be empty. It guards against a log offset that a power cut has given to another
        message.
        """
        self.end_run([(group, log_offset, queue_offset, outcome, message_id.encode("utf-8", "replace"))], 0)

    def end_run(self, outcomes: list[Outcome], start: int) -> int:
        """`end` for the outcome at `start`, and for the commits that can go with it. Returns how many.

        A refusal is the first one's, and leaves the others as they were.
        """
        group, log_offset, queue_offset, outcome, encoded_id = outcomes[start]
        if outcome not in (SysFlag.COMMIT, SysFlag.ROLLBACK, 0):
            raise Refusal(
                Status.INVALID_PARAMETER, "commitOrRollback is 8 (commit), 12 (rollback) or 0 (unknown)"
            )
        half = self._named(group, log_offset, queue_offset, encoded_id.decode())
        topic = self._begin_commit(half) if outcome != 0 else None
        if topic is None:
            return 1
        if not self._copier.copies.first_has_id(encoded_id):
            raise Refusal(Status.ILLEGAL_OPERATION, f"the transaction at offset {log_offset} has another id")
        if outcome == SysFlag.COMMIT:
            return self._commit(half, topic, outcomes[start + 1 : start + MAX_RUN])
        self._roll_back(half)
        return 1

    def _named(self, group: str, log_offset: int, queue_offset: int, message_id: str) -> HalfMessage:
        if self._has_unread and self._store.accepts_writes and self.find(log_offset) is None:
            self.review()
        half = (
            self.find(log_offset)
            or find_imported(self._store, self._halves, log_offset, queue_offset)
            or find_rewritten(self._store, self._halves, log_offset, message_id)
        )
        if half is None and self._has_unread and not message_id and log_offset < self._store.log.start:
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, "the broker is still reading its open transactions")
        if half is None:
            raise Refusal(
                Status.ILLEGAL_OPERATION,
                f"no transaction at offset {log_offset} awaits an outcome: the first outcome stands",
            )
        known = {half.first_log_offset: half.first_queue_offset, half.log_offset: half.queue_offset}
        if half.group != group or known.get(log_offset, queue_offset) != queue_offset:
            raise Refusal(
                Status.ILLEGAL_OPERATION, "the producer group or queue offset is not this transaction's"
            )
        return half

    def load(self, half: HalfMessage) -> tuple[Record, ParsedMessage] | None:
        """Read its record. If that is damaged or its topic is deleted, roll it back and return None."""
        record = self._store.pending_record(half.log_offset)
        if record is not None:
            parsed = ParsedMessage.of(record)
            if not half.topic:
                self._describe(half, record, parsed.properties)
                self._halves.note_origins(half)
            if self._topics.destination(parsed.real_topic, half.log_offset) is not None:
                return record, parsed
        self._roll_back(half)
        return None

    def _describe(self, half: HalfMessage, record: Record, properties: dict[str, str]) -> None:
        half.topic, half.immunity_ms = (
            sys.intern(properties[Property.REAL_TOPIC]),
            self._immunity_ms(properties),
        )
        half.previous_log_offset = record.source
        if record.source != 0 and (first := first_place(record)) is not None:
            half.first_log_offset, half.first_queue_offset = first.log_offset, first.queue_offset

    def _roll_back(self, half: HalfMessage) -> None:
        marker = Message(b"", b"", sys_flag=SysFlag.COMMIT, source=half.log_offset)
        self._store.append(self._store.queues.get(ROLLBACK_TOPIC, 0), marker)
        self._halves.remove(half)

    def _begin_commit(self, half: HalfMessage) -> Topic | None:
        """Have the copier make its commit's record. Like `load`, it may roll back instead and return None."""
        if not half.topic and self.load(half) is None:
            return None
        dropped, added = _NOT_COMMITTED, b""
        if half.checks:
            dropped = _NOT_COMMITTED_AFTER_CHECKS
            added = encode_properties({Property.CHECK_TIMES: str(half.checks)})
        is_read = self._copier.begin(half.log_offset, dropped, added, SysFlag.COMMIT)
        topic = self._topics.destination(half.topic, half.log_offset) if is_read else None
        if topic is None:
            self._roll_back(half)
        return topic

    def _commit(self, first: HalfMessage, topic: Topic, later: list[Outcome]) -> int:
        if self._copier.copies.has_due and self._commit_as_timer(first, topic):
            return 1
        halves, ids = {first.log_offset: first}, [b""]
        for group, log_offset, queue_offset, outcome, message_id in later:
            half = self.pending.get(log_offset)
            if half is None or outcome != SysFlag.COMMIT or log_offset in halves or half.checks > 0:
                break
            if half.group != group or half.queue_offset != queue_offset:
                break
            if half.topic != first.topic or log_offset < topic.generation:
                break
            halves[log_offset] = half
            ids.append(message_id)
        count = self._copier.publish(topic, list(halves), ids)
        for half in list(halves.values())[:count]:
            self._halves.remove(half)
        return count

    def _commit_as_timer(self, half: HalfMessage, topic: Topic) -> bool:
        """False if its due time has passed."""
        parsed = ParsedMessage.of(drafted_message(self._copier.copies, 0))
        due_ms = int(parsed.properties[Property.DUE])
        if due_ms <= self._clock.now_ms():
            return False
        _mark_as_ending(parsed, half)
        self._timers.schedule_message(parsed, topic.queue_for_pending(parsed.real_queue_id), due_ms)
        self._halves.remove(half)
        return True

    def review(self) -> bool:
        """Rebuild some of the schedule after a start, a topic's deletion or a setback. True if more waits."""
        setback_count = self.setbacks.count()
        if self._must_review or setback_count != self._setback_count:
            self._must_review, self._setback_count = False, setback_count
            self.schedule.clear()
            self._unreviewed = list(reversed(self.pending))
        for _ in range(min(_REVIEWED_PER_STEP, len(self._unreviewed))):
            if (half := self.pending.get(self._unreviewed[-1])) is not None:
                self._plan(half)
            self._unreviewed.pop()
            if self._store.budget.is_spent():
                break
        if not self._unreviewed:
            self._has_unread = False
        return len(self._unreviewed) > 0

    def _plan(self, half: HalfMessage) -> None:
        if not half.topic and self.load(half) is None:
            return
        if self._topics.destination(half.topic, half.log_offset) is None:
            self._roll_back(half)
            return
        self.schedule.add(half)
        self._plan_deadline(half)

    def _plan_deadline(self, half: HalfMessage) -> None:
        """If the calendar was set back, also end the wait by the monotonic clock."""
        if self.began_in_future(half, self._clock.now_ms()):
            setback_at_ms = self._clock.monotonic_ms() - self.setbacks.least_age_ms()
            self.schedule.add_deadline(half, setback_at_ms + self._wait_ms(half))

    def _wait_ms(self, half: HalfMessage) -> int:
        return self._settings.transaction_check_interval if half.checks else half.immunity_ms

    def began_in_future(self, half: HalfMessage, now_ms: int) -> bool:
        return half.next_check_ms - self._wait_ms(half) > now_ms + TOLERANCE_MS

    def abandon(self, half: HalfMessage, record: Record, parsed: ParsedMessage) -> None:
        """Give up on a half message that has had all its check-backs, and keep it for an operator."""
        topic = self._topics.ensure(ABANDONED_TOPIC, 1, Perm.READ)
        _mark_as_ending(parsed, half)
        with skipping_unstorable(self._store, record):
            self._store.put(topic.queue(0), parsed.message())
        self._halves.remove(half)
        log.warning(
            "the transaction %s of group %s has no outcome after %d checks, and is kept in the topic %s",
            quoted(parsed.properties[Property.UNIQ_KEY]),
            quoted(half.group),
            half.checks,
            ABANDONED_TOPIC,
        )

    def rewrite_pending(self, before: int) -> bool:
        """Append again some of the half messages before this log offset. True once all are done."""
        store = self._store
        log_limit = store.log.end + _STEP_BYTES
        # Taken together, since finding a dict's first item means passing over all that were deleted.
        oldest = list(itertools.islice(self.pending.values(), _STEP_COUNT))
        for half in oldest:
            if half.log_offset >= before:
                return True
            if (loaded := self.load(half)) is not None:
                self._rewrite(half, *loaded)
            if store.log.end > log_limit or store.budget.is_spent():
                break
        return len(self.pending) == 0

    def _rewrite(self, half: HalfMessage, record: Record, parsed: ParsedMessage) -> None:
        store, queue = self._store, self.queue
        _mark_as_ending(parsed, half)
        copy = None
        with skipping_unstorable(store, record):
            log_offset = store.append(queue, parsed.as_copy_of(record, store, queue))
            copy = HalfMessage(
                log_offset, half.group, queue.end - 1, 0, half.checks, half.topic, half.immunity_ms
            )
        self._halves.remove(half)
        if copy is not None:
            self._add(_in_place_of(half, copy))
            self._plan_deadline(copy)

    def apply_checked(self, change: HalfChecked) -> None:
        half = self.pending.get(change.log_offset)
        if half is not None:
            self._halves.note_checked(half)
            half.checks = change.checks
            half.next_check_ms = self._clock.now_ms() + self._settings.transaction_check_interval

    def replay(self, record: Record) -> None:
        """Apply a record that ends a half message, or is one, or both."""
        ended = self.pending.get(record.source)
        if ended is not None:
            self._halves.remove(ended)
        if record.topic != HALF_TOPIC:
            return
        properties = record.properties()
        checks = int(properties.get(Property.CHECK_TIMES, "0"))
        half = HalfMessage(
            record.log_offset, properties[Property.PRODUCER_GROUP], record.queue_offset, 0, checks
        )
        if ended is not None:
            _in_place_of(ended, half)
        self._describe(half, record, properties)
        if ended is None:
            half.next_check_ms = (first_place(record) or own_place(record)).store_time_ms + half.immunity_ms
        self._add(half)

    def state(self) -> list[HalfState]:
        return [half.state() for half in self.pending.values()]

    def state_of(self, log_offset: int) -> HalfState | None:
        half = self.pending.get(log_offset)
        return None if half is None else half.state()

    def take_changed(self) -> dict[int, bool]:
        """The log offsets whose state has changed since the last call, and whether each is new since."""
        return self._halves.take_changed()

    def restore(self, states: list[HalfState]) -> None:
        for state in states:
            self._halves.add(HalfMessage(*state))
        self._must_review, self._has_unread = True, len(self.pending) > 0


def _in_place_of(half: HalfMessage, copy: HalfMessage) -> HalfMessage:
    copy.next_check_ms, copy.previous_log_offset = half.next_check_ms, half.log_offset
    is_original = half.first_log_offset == 0
    copy.first_log_offset = half.log_offset if is_original else half.first_log_offset
    copy.first_queue_offset = half.queue_offset if is_original else half.first_queue_offset
    return copy


def _mark_as_ending(parsed: ParsedMessage, half: HalfMessage) -> None:
    parsed.source = half.log_offset
    parsed.sys_flag |= SysFlag.COMMIT
    if half.checks:
        parsed.properties[Property.CHECK_TIMES] = str(half.checks)
