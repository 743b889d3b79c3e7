"""Moving in. Apache's records stay as they are, and its state is written after them in liftmq's form.

The survey is saved first and removed last. While it is there, every start takes the same steps from the
same point in the log, so a crash on the way neither loses nor doubles anything.
"""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from liftmq.broker.consume.pop.picker import order_key
from liftmq.broker.consume.pop.queues import UNORDERED
from liftmq.broker.core import journal
from liftmq.broker.deferred.parsed_message import ParsedMessage, skipping_unstorable
from liftmq.broker.migration import exporting
from liftmq.broker.migration.apache_files import pop_retry_readings
from liftmq.broker.migration.pending import PendingRecord
from liftmq.broker.migration.pops_in_flight import PoppedQueue, as_journal_changes
from liftmq.broker.migration.survey import Survey, survey, unfinished_survey, was_left_by_apache
from liftmq.config.settings import BrokerSettings
from liftmq.errors import StartError
from liftmq.protocol.message.properties import Property
from liftmq.protocol.names import AUTO_CREATE_TOPIC
from liftmq.store.io.identity import Identity
from liftmq.store.io.lock import StoreLock
from liftmq.store.io.sealed import seal
from liftmq.store.lifecycle.recovery import ProgressCallback
from liftmq.store.store import MAX_UNSAVED_ENTRIES

if TYPE_CHECKING:
    from liftmq.broker.broker import Broker

log = logging.getLogger(__name__)


def prepare(
    store_lock: StoreLock, settings: BrokerSettings, known: Identity | None, progress: ProgressCallback
) -> Survey | None:
    """Before the store is opened. None for a store that liftmq had last."""
    disk, layout = store_lock.disk, store_lock.layout
    if was_left_by_apache(store_lock, settings, known):
        if settings.broker_role == "SLAVE":
            raise StartError(
                f"{layout.root} is the store of an Apache slave, which cannot be taken over: "
                "move the master in, and set storePathRootDir here to an empty folder."
            )
        log.warning("taking over the RocketMQ store %s: its whole log is read, twice", layout.root)
        found: Survey | None = survey(store_lock, settings, known, progress)
        store_lock.make_folders()
        disk.replace_file(layout.arrival, seal(found))
        store_lock.sign()
    else:
        found = unfinished_survey(store_lock)
    if found is not None:
        for name in disk.names(layout.snapshots):
            disk.remove(f"{layout.snapshots}/{name}")
        disk.sync_folder(layout.snapshots)
        disk.remove(layout.synced)
        disk.replace_file(layout.identity, seal(found.identity))
    return found


def settle(broker: "Broker", store_lock: StoreLock, found: Survey) -> None:
    """After recovery has read the log up to where Apache's broker left it."""
    _take_settings(broker, found)
    for _ in _take_messages(broker, found):
        if broker.store.unsaved_entries > MAX_UNSAVED_ENTRIES // 2:
            broker.lifecycle.checkpoint()
    broker.lifecycle.checkpoint()
    exporting.retire_apache_state(broker, store_lock, found.log_end)
    store_lock.disk.remove(store_lock.layout.arrival)
    store_lock.disk.sync_folder(store_lock.layout.own)
    log.warning(
        "took over %d records, with %d delayed, %d timer and %d half messages pending, and %d pops in flight",
        found.record_count,
        len(found.delayed),
        len(found.timers),
        len(found.halves),
        sum(len(each.pops) for each in found.popped),
    )


def _take_settings(broker: "Broker", found: Survey) -> None:
    deleted_before = found.identity.deleted_before
    changes: list[journal.Change] = [journal.StoreIdentified(found.identity)]
    changes += [
        journal.TopicDeleted(name, deleted_before[name])
        for name in found.deleted_topics
        if broker.topics.find(name)
    ]
    for config in found.topics:
        name = config.topic_name
        if name != AUTO_CREATE_TOPIC and not broker.topics.is_built_in(name):
            known = broker.topics.find(name)
            changes.append(journal.TopicSet(config, known.born if known else 0))
    names = {config.group_name for config in found.groups}
    changes += [journal.GroupDeleted(name, False) for name in broker.groups.table if name not in names]
    changes += [journal.GroupSet(config) for config in found.groups]
    changes += [journal.OffsetSet(*offset) for offset in found.offsets]
    changes += [journal.RequestModeSet(*mode) for mode in found.modes]
    changes += [journal.QueueReached(*end) for end in found.queue_ends]
    broker.journal.record(*changes)


def _take_messages(broker: "Broker", found: Survey) -> Iterator[None]:
    for popped in found.popped:
        if any(group == popped.group for group, _ in pop_retry_readings(popped.topic)):
            yield from broker.pop_retries.carry_popped(popped)
        else:
            _lease(broker, popped)
            yield
    for parked in (*found.delayed, *found.timers, *found.halves):
        _park(broker, parked)
        yield
    yield from broker.pop_retries.carry()


def _lease(broker: "Broker", popped: PoppedQueue) -> None:
    """Each pop becomes a lease that ends when the pop would have."""
    queue = broker.store.queues.get(popped.topic, popped.queue_id)
    pops, keys = [], []
    for pop in popped.pops:
        record = broker.pop_retries.record_at(queue, pop.offset)
        if record is not None and not broker.pop_retries.is_revived(popped, pop, record):
            pops.append(pop)
            keys.append(
                order_key(broker.store.log.read(record.log_offset, record.size))
                if pop.is_ordered
                else UNORDERED
            )
    # After a power cut, the offset may be ahead of the log.
    kept = msgspec.structs.replace(popped, end=min(popped.end, queue.end), pops=pops)
    broker.journal.record(*as_journal_changes(kept, keys))


def _park(broker: "Broker", parked: PendingRecord) -> None:
    record = broker.store.pending_record(parked.log_offset)
    if record is None:
        return
    parsed = ParsedMessage.of(record)
    topic = broker.topics.find(parsed.real_topic)
    if topic is None:
        return
    queue = topic.queue_for_pending(int(parsed.properties.get(Property.REAL_QUEUE_ID, "0")))
    with skipping_unstorable(broker.store, record):
        if parked.due is None:
            broker.transactions.import_half_message(parsed, queue, record.store_time_ms)
        else:
            broker.timers.schedule_message(parsed, queue, parked.due)
