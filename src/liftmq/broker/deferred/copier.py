"""Stores sends as pending records, and later publishes those records: in runs, with the kernel's copies."""

from typing import Final

from librt.strings import read_i32_be

from liftmq.broker.deferred.parsed_message import KEEP_BYTES, NOT_COPIED
from liftmq.broker.metadata.topics import Topic
from liftmq.kernel.copies import Copies, Names
from liftmq.kernel.drafts import Drafts
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.errors import MalformedError, Refusal
from liftmq.protocol.message.properties import Property, parse_properties
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

# One run of records that are published together.
MAX_RUN: Final = 128
_MAX_RUN_BYTES: Final = 256 * 1024
# Records that lie this close are fetched together.
_MAX_GAP: Final = 4096
_MAX_WINDOW: Final = 16 * 1024

# All that the rules for a send ever read. A rule that needs another property must add it here.
_DIRECTIVES: Final = Names(
    [
        *(Property.DELAY_LEVEL, Property.DELAY_SECONDS, Property.DELAY_MILLIS, Property.DUE),
        *(Property.DELIVER_AT, Property.ONS_DELIVER_AT),
        *(Property.TRANSACTIONAL, Property.PRODUCER_GROUP, Property.TRANSACTION_ID),
        *(Property.IMMUNITY, Property.ONS_IMMUNITY),
        *(Property.PRIORITY, Property.LITE_TOPIC, Property.MULTI_DISPATCH),
    ]
)


def dropping(*names: str) -> Names:
    """What a copy leaves out: these properties, and those that no copy has."""
    return Names([*NOT_COPIED, *names])


class Stretch:
    """Sends that follow each other in a run and have the same directives, so each rule is asked only once."""

    def __init__(self, start: int, end: int, directives: dict[str, str], due_ms: int | None = None) -> None:
        self.start = start
        self.end = end
        self.directives = directives
        self.due_ms = due_ms


def stretches_of(sends: Drafts) -> list[Stretch]:
    stretches: list[Stretch] = []
    start = 0
    for end, pairs in _DIRECTIVES.stretches(sends):
        stretches.append(Stretch(start, end, parse_properties(pairs, KEEP_BYTES)))
        start = end
    return stretches


class Copier:
    """Holds one run of copies at a time."""

    def __init__(self, store: Store) -> None:
        self.copies = Copies(SysFlag.BODY_MASK)
        self.first_size = 0  # Of the record with which the run began.
        self._store = store

    def put_pending(self, queue: ConsumeQueue, sends: Drafts) -> list[int]:
        """Stage the copies that have been made of these sends, or none. Returns their log offsets."""
        store, copies = self._store, self.copies
        if copies.count > 1 and not store.log.has_room_for(store.size_of(copies, queue)):
            raise Refusal(Status.SYSTEM_BUSY, "only one by one can they fill the segment to its end")
        store.put_drafts([queue], copies)
        copies.report_to(sends)
        return copies.log_offsets()

    def begin(self, log_offset: int, dropped: Names, added: bytes, sys_flag: int) -> bool:
        """Copy a pending record as the first of a run. False if it is damaged or has expired."""
        log = self._store.log
        data = log.record_at(log_offset)
        if data is None:  # It may only be staged.
            record = self._store.pending_record(log_offset)
            if record is None:
                return False
            data = log.read(log_offset, record.size)
        self.first_size = len(data)
        if not self.copies.begin(data, dropped, added, sys_flag):
            raise MalformedError(f"the record at log offset {log_offset} names no topic and queue")
        return True

    def publish(self, topic: Topic, log_offsets: list[int], ids: list[bytes]) -> int:
        """Stage the copy that has begun, and those of the later `log_offsets` that can go with it.

        Returns how many it staged. A refusal is the first one's. `ids` are as in `Copies.add_more`.
        """
        store, copies = self._store, self.copies
        # A topic that has shrunk gives several queue ids the same queue, so those go one by one.
        if len(log_offsets) > 1 and copies.queue_ids()[0] < topic.read_count:
            self._extend(log_offsets, ids, topic.read_count)
        if copies.count > 1:
            try:
                store.put_drafts([topic.queue_for_pending(each) for each in copies.queue_ids()], copies)
                return int(copies.count)
            except Refusal:
                copies.keep_first()
        store.put_drafts([topic.queue_for_pending(copies.queue_ids()[0])], copies)
        return 1

    def _extend(self, log_offsets: list[int], ids: list[bytes], queue_count: int) -> None:
        log, copies = self._store.log, self.copies
        room = min(log.segment_end - log.end, _MAX_RUN_BYTES)
        count = 1
        while count < len(log_offsets):
            copies.add_more(self._window(log_offsets, count), log_offsets, ids, queue_count, room)
            # Each window may have waited for the disk.
            if copies.is_closed or copies.count == count or self._store.budget.is_spent():
                break
            count = copies.count

    def _window(self, log_offsets: list[int], index: int) -> bytes:
        """The log from the record at `index` through those that lie close behind it. It may be cut short."""
        log = self._store.log
        first = last = log_offsets[index]
        limit = min(min(first + _MAX_WINDOW, log.base_of(first) + log.segment_size), log.written)
        index += 1
        while index < len(log_offsets) and last < log_offsets[index] < min(last + _MAX_GAP, limit):
            last = log_offsets[index]
            index += 1
        head = log.read(last, 4)
        size = int(read_i32_be(head, 0)) if len(head) == 4 else 0
        return log.read(first, last - first + (size if 0 < size <= _MAX_RUN_BYTES else 0))
