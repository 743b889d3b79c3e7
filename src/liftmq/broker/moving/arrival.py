"""Moving in. Apache's records stay as they are, and its state is written after them in liftmq's form.

The survey is saved first and removed last. While it is there, every start takes the same steps from the
same point in the log, so a crash on the way neither loses nor doubles anything.
"""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from liftmq.broker import journal
from liftmq.broker.drafts import Draft, giving_up_on
from liftmq.broker.lease_book import UNORDERED
from liftmq.broker.lease_picking import order_key
from liftmq.broker.moving import departure
from liftmq.broker.moving.apache_files import pop_retry_readings
from liftmq.broker.moving.pending import Parked
from liftmq.broker.moving.pops_in_flight import PoppedQueue, as_leases
from liftmq.broker.moving.survey import Survey, survey, unfinished_survey, was_left_by_apache
from liftmq.config.settings import BrokerSettings
from liftmq.errors import StartError
from liftmq.protocol.names import AUTO_CREATE_TOPIC
from liftmq.protocol.properties import Property
from liftmq.store.claim import Claim
from liftmq.store.identity import Identity
from liftmq.store.recovery import Progress
from liftmq.store.sealed import seal
from liftmq.store.store import MAX_UNSAVED_ENTRIES

if TYPE_CHECKING:
    from liftmq.broker.broker import Broker

log = logging.getLogger(__name__)


def prepare(
    claim: Claim, settings: BrokerSettings, known: Identity | None, progress: Progress
) -> Survey | None:
    """Before the store is opened. None for a store that liftmq had last."""
    disk, layout = claim.disk, claim.layout
    if was_left_by_apache(claim, settings, known):
        if settings.broker_role == "SLAVE":
            raise StartError(
                f"{layout.root} is the store of an Apache slave, which cannot be taken over: "
                "move the master in, and set storePathRootDir here to an empty folder."
            )
        log.warning("taking over the RocketMQ store %s: its whole log is read, twice", layout.root)
        found: Survey | None = survey(claim, settings, known, progress)
        claim.make_folders()
        disk.replace_file(layout.arrival, seal(found))
        claim.sign()
    else:
        found = unfinished_survey(claim)
    if found is not None:
        for name in disk.names(layout.snapshots):
            disk.remove(f"{layout.snapshots}/{name}")
        disk.sync_folder(layout.snapshots)
        disk.remove(layout.synced)
        disk.replace_file(layout.identity, seal(found.identity))
    return found


def settle(broker: "Broker", claim: Claim, found: Survey) -> None:
    """After recovery has read the log up to where Apache's broker left it."""
    _take_settings(broker, found)
    for _ in _take_messages(broker, found):
        if broker.store.unsaved_entries > MAX_UNSAVED_ENTRIES // 2:
            broker.keeper.checkpoint()
    broker.keeper.checkpoint()
    departure.retire_apache_state(broker, claim, found.log_end)
    claim.disk.remove(claim.layout.arrival)
    claim.disk.sync_folder(claim.layout.own)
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
    broker.journal.record(*as_leases(kept, keys))


def _park(broker: "Broker", parked: Parked) -> None:
    record = broker.store.parked_record(parked.log_offset)
    if record is None:
        return
    draft = Draft.of(record)
    topic = broker.topics.find(draft.real_topic)
    if topic is None:
        return
    queue = topic.queue_for_parked(int(draft.properties.get(Property.REAL_QUEUE_ID, "0")))
    with giving_up_on(broker.store, record):
        if parked.due is None:
            broker.transactions.take_over(draft, queue, record.store_time)
        else:
            broker.timers.park(draft, queue, parked.due)
