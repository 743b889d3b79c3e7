"""Apache's pop retries, which it keeps in a topic for each group and topic. liftmq has one for each group."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from liftmq.broker.consume.pop.messages import ACKED
from liftmq.broker.consume.pop.state import PopState, retry_queue_id
from liftmq.broker.core.journal import Journal, OffsetSet, TopicSet
from liftmq.broker.deferred.parsed_message import ParsedMessage, record_at, skipping_unstorable
from liftmq.broker.deferred.timers import Timers
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.offsets import ConsumerOffsets
from liftmq.broker.metadata.topics import Topics
from liftmq.broker.migration import apache_files as apache
from liftmq.broker.migration.pops_in_flight import GroupQueue, Pop, PoppedQueue
from liftmq.clock import Clock
from liftmq.protocol.bodies.routes import TopicTable
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import RETRY_PREFIX, retry_topic
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.io.identity import Identity
from liftmq.store.io.lock import StoreLock
from liftmq.store.log.scanner import Scanner
from liftmq.store.store import Store

_STEPS_PER_CALL = 250

log = logging.getLogger(__name__)


class _Source(NamedTuple):
    """One of Apache's pop retry topics, with its group and topic."""

    name: str  # Of Apache's retry topic.
    group: str
    topic: str


@dataclass
class PopRetries:
    """Copies the retries that a group has not read into its own retry topic.

    Apache's topic stays, and the group's offset in it says how far the copying has come. A copy names its
    original. So none is made twice after a crash, and the export knows which originals are unfinished.
    """

    store: Store
    topics: Topics
    groups: Groups
    offsets: ConsumerOffsets
    pop_state: PopState
    timers: Timers
    journal: Journal
    clock: Clock
    store_lock: StoreLock
    identity: Identity
    _sources: list[_Source] | None = None
    _pass: Iterator[None] | None = None
    # By group, for one pass: the log offsets of the originals whose copies are unfinished.
    _copied: dict[str, set[int]] = field(default_factory=dict)

    def copy_some(self) -> bool:
        """Copy some retries, on a master's tick. True if there is more to do.

        This goes on after the import, because a delayed retry reaches Apache's topic later, and because
        release 0.1.0 left these retries unread.
        """
        steps, self._pass = self._pass or self.copy_all(), None  # One that fails begins again.
        for count, _ in enumerate(steps, 1):
            if count >= _STEPS_PER_CALL or self.store.budget.is_spent():
                self._pass = steps
                return True
        return False

    def copy_all(self) -> Iterator[None]:
        """One pass, in small steps."""
        if self._sources is None:
            yield from self._copy_set_aside()
            found = []
            for name in list(self.offsets.table) if self.identity.foreign else ():
                found += self._sources_in(name)
                yield
            self._sources = found
        for source in self._sources:
            for queue in self.store.queues.of_topic(source.name):
                yield from self._copy_queue(source, queue)
            yield
        self._copied.clear()

    def _sources_in(self, name: str) -> list[_Source]:
        readers = self.offsets.table.get(name, {})
        return [_Source(name, *each) for each in apache.pop_retry_readings(name) if each[0] in readers]

    def _unread(self, source: _Source, queue: ConsumeQueue) -> range:
        """Nothing once the group or its topic is gone. Nor after a reset, which replays the copies."""
        cursor = self.offsets.find(source.group, source.name, queue.queue_id)
        if cursor is None or cursor.committed < 0 or cursor.is_reset or not self._exists(source):
            return range(0)
        return range(max(cursor.committed, queue.first), queue.end)

    def _exists(self, source: _Source) -> bool:
        return source.group in self.groups.table and self.topics.find(source.topic) is not None

    def _copy_queue(self, source: _Source, queue: ConsumeQueue) -> Iterator[None]:
        unread, count = self._unread(source, queue), 0
        for offset in unread:
            record = record_at(self.store, queue, offset)
            if record is not None and self._belongs_to(source, record):
                yield from self._load_copied(source.group)
                if offset not in self._unread(source, queue):
                    return
                count += self._copy(source, record, record.reconsume_times, 0)
            if offset + 1 == unread.stop or offset % _STEPS_PER_CALL == 0:
                self.journal.record(OffsetSet(source.group, source.name, queue.queue_id, offset + 1))
            yield
            if offset + 1 not in self._unread(source, queue):
                break
        if count > 0:
            log.info("copied %d pop retries from %s to %s", count, source.name, retry_topic(source.group))

    def _copy_set_aside(self) -> Iterator[None]:
        """Release 0.1.0 dropped each `%RETRY%group+topic`, and took its records for damaged.

        They are found again in the log. The topic is made last, which marks this as done.
        """
        store, disk, layout = self.store, self.store_lock.disk, self.store_lock.layout
        topics = apache.read_kept_config(disk, layout, apache.TOPICS_FILE, TopicTable)
        dropped = {
            name: config
            for name, config in (topics.topic_config_table.items() if topics else ())
            if "+" in name and self.topics.find(name) is None and name not in store.queues.deleted_before
        }
        if not dropped or not self.identity.foreign:
            return
        saved = apache.read_kept_config(disk, layout, apache.OFFSETS_FILE, apache.GroupOffsets)
        committed = saved.by_place() if saved else {}
        for start, end in self.identity.foreign:
            start = max(start, store.log.start, min(store.damaged.unreplayed, default=0))
            for record in iter(Scanner(store.log, start, end, end).next, None) if start < end else ():
                if isinstance(record, Record) and record.topic in dropped:
                    source = _Source(record.topic, *apache.pop_retry_readings(record.topic)[0])
                    yield from self._load_copied(source.group)
                    first_unread = committed.get((source.group, source.name, record.queue_id), 0)
                    if record.queue_offset >= first_unread and self._exists(source):
                        self._copy(source, record, record.reconsume_times, 0)
                yield
        self.journal.record(*[TopicSet(config, 0) for config in dropped.values()])
        log.info("copied the pop retries of %d topics that had been set aside", len(dropped))

    def copy_popped(self, popped: PoppedQueue) -> Iterator[None]:
        """Copy the retries that were in flight again. Call it before the import schedules any other timer."""
        queue = self.store.queues.get(popped.topic, popped.queue_id)
        for group, topic in apache.pop_retry_readings(popped.topic):
            source = _Source(popped.topic, group, topic)
            if group != popped.group or not self._exists(source):
                continue
            yield from self._load_copied(group)
            for pop in popped.pops:
                record = record_at(self.store, queue, pop.offset)
                if record and self._belongs_to(source, record) and not self.is_revived(popped, pop, record):
                    self._copy(source, record, record.reconsume_times + pop.attempts, pop.invisible_until_ms)
                yield

    def is_revived(self, popped: PoppedQueue, pop: Pop, record: Record) -> bool:
        """Whether Apache's broker had made a retry of it, and was killed before it noted that."""
        message_id = record.properties().get(Property.UNIQ_KEY)
        if pop.due_from == 0 or message_id is None:
            return False
        is_retry = popped.topic.startswith(RETRY_PREFIX)
        names = [popped.topic] if is_retry else [retry_topic(popped.group) + c + popped.topic for c in "_+"]
        return any(
            Record(data).log_offset > pop.due_from
            for name in names
            for data in self.store.search(name, message_id, past_watermark=True)
        )

    def _belongs_to(self, source: _Source, record: Record) -> bool:
        """`%RETRY%a_b_c` serves the group a on b_c, the group a_b on c, and the pulls of the group a_b_c."""
        properties = record.properties()
        if apache.FIRST_POP_TIME not in properties:
            return source.name.removeprefix(RETRY_PREFIX) not in self.groups.table
        if apache.ORIGIN_GROUP in properties:
            return properties[apache.ORIGIN_GROUP] == source.group
        topics = [topic for _, topic in apache.pop_retry_readings(source.name) if self.topics.find(topic)]
        if len(topics) < 2:
            return True
        message_id = properties.get(Property.UNIQ_KEY, "")
        holders = [each for each in topics if any(self.store.search(each, message_id, past_watermark=True))]
        # With the first message gone, each group gets it, as each would from Apache's broker.
        return source.topic in holders or not holders

    def _copy(self, source: _Source, record: Record, attempts: int, due_ms: int) -> bool:
        if record.log_offset in self._copied[source.group]:
            return False
        parsed = ParsedMessage.of(record)
        for name in (apache.FIRST_POP_TIME, apache.ORIGIN_GROUP):
            parsed.properties.pop(name, None)
        parsed.properties[Property.RETRY_TOPIC] = source.topic
        parsed.properties[Property.MOVED_FROM] = str(record.log_offset)
        parsed.reconsume_times = min(attempts, 2**31 - 1)
        queue = self.groups.retry_topic_of(self.groups.table[source.group]).next_queue()
        with skipping_unstorable(self.store, record):
            if due_ms > self.clock.now_ms():
                self.timers.schedule_message(parsed, queue, due_ms)
            else:
                self.store.put(queue, parsed.message())
        self._copied[source.group].add(record.log_offset)
        return True

    def _load_copied(self, group: str) -> Iterator[None]:
        """Find the group's unfinished copies, once a pass, so that none is made again."""
        if group not in self._copied:
            originals = set()
            for original in self._unfinished_originals(group):
                if original is not None:
                    originals.add(original)
                yield
            self._copied[group] = originals

    def _unfinished_originals(self, group: str) -> Iterator[int | None]:
        """One item for each record that is read: a log offset, or None if it is no unfinished copy."""
        name, timers = retry_topic(group), self.timers.queue
        for _, imported_at in self.identity.foreign:
            for offset in range(timers.offset_after(imported_at), timers.end):
                record = record_at(self.store, timers, offset)
                original = None if record is None else _original_of(record)
                if record is None or original is None:
                    break
                is_ours = record.properties()[Property.REAL_TOPIC] == name
                yield original if is_ours and self.timers.is_pending(record) else None
        for queue in self.store.queues.of_topic(name):
            cursor = self.offsets.find(group, name, queue.queue_id)
            offset = max(queue.first, 0 if cursor is None else cursor.committed)
            while offset < queue.end:  # A timer may fire meanwhile.
                record = record_at(self.store, queue, offset)
                yield None if record is None or self._is_acked(group, record) else _original_of(record)
                offset += 1

    def _is_acked(self, group: str, copy: Record) -> bool:
        topic = copy.properties().get(Property.RETRY_TOPIC, "")
        pop_queue = self.pop_state.pop_queue(group, topic, retry_queue_id(copy.queue_id))
        if pop_queue is None or copy.queue_offset >= pop_queue.scanned_offset:
            return False
        message = pop_queue.messages.get(copy.queue_offset)
        return message is None or message.state == ACKED

    def offsets_for_apache(self) -> dict[GroupQueue, int]:
        """The first retry that each group has not finished, in those of Apache's topics that have one."""
        names = self.offsets.table if self.identity.foreign else {}
        groups = {
            source.group
            for name in names
            for source in self._sources_in(name)
            if any(queue.first < queue.end for queue in self.store.queues.of_topic(name))
        }
        found: dict[GroupQueue, int] = {}
        for group in groups:
            for log_offset in filter(None, self._unfinished_originals(group)):
                data = self.store.live_record(log_offset, past_watermark=True)
                if data is not None:
                    record = Record(data)
                    place = (group, record.topic, record.queue_id)
                    found[place] = min(found.get(place, record.queue_offset), record.queue_offset)
        return found


def _original_of(copy: Record) -> int | None:
    text = copy.properties().get(Property.MOVED_FROM, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else None
