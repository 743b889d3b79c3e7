"""Finds a pending half message that has moved since its sender was given its offsets."""

from liftmq.broker.deferred.half_messages import HALF_TOPIC, HalfMessage, HalfMessageTable
from liftmq.broker.deferred.key_lookups import recent
from liftmq.broker.deferred.parsed_message import first_place
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import APACHE_HALF_TOPIC
from liftmq.store.store import Store


def find_rewritten(
    store: Store, halves: HalfMessageTable, log_offset: int, message_id: str
) -> HalfMessage | None:
    """Find a rewritten copy through the key index, for the cases that the table misses.

    The offset may be one that Apache's broker gave, the copy may lack FIRST_PLACE, or it may not be
    reviewed yet.
    """
    if log_offset >= store.log.start:
        data = store.live_record(log_offset, past_watermark=True)
        if data is None or (original := Record(data)).topic != HALF_TOPIC:
            return None
        message_id = original.properties()[Property.UNIQ_KEY]
    copies = [each for each in recent(store, HALF_TOPIC, message_id) if each.source != 0]
    for copy in reversed(copies):
        first = first_place(copy)
        is_named = copy.source == log_offset or (first is not None and first.log_offset == log_offset)
        may_be = log_offset < store.log.start and (first is None or store.log.is_foreign(log_offset))
        if (is_named or may_be) and (half := halves.find(copy.log_offset)):
            return half
    return None


def find_imported(
    store: Store, halves: HalfMessageTable, log_offset: int, queue_offset: int
) -> HalfMessage | None:
    """A producer may still hold the offsets that Apache's broker gave it before a migration."""
    data = store.live_record(log_offset) if store.log.is_foreign(log_offset) else None
    original = None if data is None else Record(data)
    if original is None or original.topic != APACHE_HALF_TOPIC or original.queue_offset != queue_offset:
        return None
    message_id = original.properties().get(Property.UNIQ_KEY, original.offset_id())
    for copy in recent(store, HALF_TOPIC, message_id):
        if copy.born_time_ms == original.born_time_ms and copy.log_offset in halves.pending:
            return halves.pending[copy.log_offset]
    return None
