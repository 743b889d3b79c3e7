"""Recognises a resend by its message id. The key index is the memory, so it outlasts a restart."""

from collections.abc import Iterator

from liftmq.broker.core.jobs import Job
from liftmq.broker.deferred.key_lookups import recent
from liftmq.broker.deferred.parsed_message import RecordPlace, first_place
from liftmq.broker.deferred.timers import TIMER_TOPIC
from liftmq.broker.deferred.transactions import HALF_TOPIC, Transactions
from liftmq.broker.metadata.topics import Topic
from liftmq.broker.produce.put_result import PutResult, recall_handle
from liftmq.clock import Clock
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Message, Record
from liftmq.store.store import Store

# After a smaller setback the store goes on using its last stamp, so such a record may be new.
_MAX_FRESH_LEAD_MS = 3_600_000


class Resends:
    def __init__(self, broker_name: str, store: Store, transactions: Transactions, clock: Clock) -> None:
        self.dropped = 0
        self._broker_name = broker_name
        self._store = store
        self._transactions = transactions
        self._clock = clock
        self._news: dict[object, list[bytes]] = {}  # For each batch that has paused: the ids stored since.

    def note_new(self, message_id: bytes) -> None:
        for ids in self._news.values():
            ids.append(message_id)

    def first_receipts(self, topic: Topic, messages: list[Message]) -> Job[dict[bytes, PutResult | None]]:
        """By id. They still hold when it returns, whatever was sent during its pauses."""
        firsts: dict[bytes, PutResult | None] = {}
        by_id: dict[bytes, Message] = {}
        batch = object()
        news = self._news[batch] = []
        try:
            for message in messages:
                message_id = message.property_index.unique_key()
                by_id[message_id], firsts[message_id] = message, self.first_receipt(topic, message)
                yield
            while news:
                message_id = news.pop()
                if message_id in firsts and firsts[message_id] is None:
                    firsts[message_id] = self.first_receipt(topic, by_id[message_id])
                    yield
        finally:
            del self._news[batch]
        return firsts

    def first_receipt(self, topic: Topic, message: Message) -> PutResult | None:
        """The answer to an earlier send of this id to this topic, within the topic's window."""
        message_id = message.property_index.unique_key()
        holders = (
            (topic.name, TIMER_TOPIC, HALF_TOPIC) if message.property_index.has_directive else (topic.name,)
        )
        committed: set[int] = set()  # Log offsets of halves. Each comes after whatever settles it.
        for holder in holders:
            for record in self._with_id(holder, topic, message_id):
                if holder != HALF_TOPIC or record.log_offset in committed:
                    committed.add(record.source)
                place = first_place(record) if holder != topic.name or record.source == 0 else None
                if place is None or not self._is_in_window(topic, place.store_time_ms):
                    continue
                # A sender may try a transaction again after rolling it back.
                is_pending = self._transactions.find(record.log_offset) is not None
                if holder != HALF_TOPIC or is_pending or record.log_offset in committed:
                    return self._receipt(record, place, message_id)
        return None

    def _is_in_window(self, topic: Topic, store_time_ms: int) -> bool:
        age = self._clock.now_ms() - store_time_ms
        if age < -_MAX_FRESH_LEAD_MS:
            age = self._transactions.setbacks.least_age_ms()
        return age <= topic.resend_window_ms

    def _with_id(self, holder: str, topic: Topic, message_id: bytes) -> Iterator[Record]:
        key = message_id.decode("utf-8", "replace")
        for record in recent(self._store, holder, key, self._clock.now_ms() - topic.resend_window_ms):
            properties = record.properties()
            is_parked_for_it = (
                properties.get(Property.REAL_TOPIC) == topic.name and record.log_offset >= topic.born
            )
            if properties.get(Property.UNIQ_KEY) == key and (holder == topic.name or is_parked_for_it):
                yield record

    def _receipt(self, record: Record, place: RecordPlace, message_id: bytes) -> PutResult:
        receipt = PutResult(record.queue_id, place.queue_offset, place.log_offset, message_id)
        if record.topic in (TIMER_TOPIC, HALF_TOPIC):
            receipt.queue_id = int(record.properties()[Property.REAL_QUEUE_ID])
        if record.topic == TIMER_TOPIC:
            receipt.recall_handle = recall_handle(self._broker_name, record.properties())
        return receipt
