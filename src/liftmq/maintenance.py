"""Work on the store of a broker that is stopped. Only `repair` writes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from liftmq.broker.broker import Broker
from liftmq.broker.core.identity import identity_from_files, known_identity
from liftmq.broker.migration.survey import Survey, survey, unfinished_survey, was_left_by_apache
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.errors import LiftmqError
from liftmq.protocol.message.hosts import NO_HOST
from liftmq.store.io.disk import Disk
from liftmq.store.io.identity import Identity
from liftmq.store.io.layout import Layout
from liftmq.store.io.lock import StoreLock
from liftmq.store.io.workers import Workers
from liftmq.store.lifecycle.audit import Audit
from liftmq.store.lifecycle.recovery import ProgressCallback


@dataclass
class StoppedStore:
    """A locked store that no broker is using, whether liftmq or Apache's broker had it last."""

    store_lock: StoreLock
    identity: Identity
    from_apache: Survey | None  # What a migration would find, if Apache's broker had the store last.

    def audit(self) -> Audit:
        return Audit(self.store_lock, self.identity)

    def describe(self, progress: ProgressCallback) -> dict[str, object]:
        found = self.from_apache
        facts: dict[str, object] = {
            "folder": self.store_lock.layout.root,
            "last_used_by": "liftmq" if found is None else "Apache RocketMQ",
            "segment_size": self.identity.segment_size,
            "queue_file_size": self.identity.queue_file_size,
        }
        if found is None:
            findings = self.audit().verify(progress)
            return facts | {
                "stopped_cleanly": not self.store_lock.disk.exists(self.store_lock.layout.abort),
                "log_end": findings.log_end,
                "records": findings.record_count,
                "damaged_records": findings.damaged_records + findings.set_aside,
            }
        return facts | {
            "log_end": found.log_end,
            "records": found.record_count,
            "damaged_records": found.damaged,
            "topics": sorted(config.topic_name for config in found.topics),
            "groups": sorted(config.group_name for config in found.groups),
            "offsets": len(found.offsets),
            "pending_delayed_messages": len(found.delayed),
            "pending_timer_messages": len(found.timers),
            "pending_half_messages": len(found.halves),
            "pops_in_flight": sum(len(each.pops) for each in found.popped),
            "unread_pop_retries": found.unread_pop_retries(),
            "consume_modes": len(found.modes),
        }


@contextlib.contextmanager
def stopped_store(settings: BrokerSettings, progress: ProgressCallback) -> Iterator[StoppedStore]:
    """Holds the store's lock, so that no broker starts on it meanwhile."""
    with contextlib.closing(StoreLock(Disk(), Layout(settings), read_only=True)) as store_lock:
        if not store_lock.has_log():
            raise LiftmqError(
                f"There is no log in {store_lock.layout.commit_log}: name the store with --data or --config."
            )
        known = known_identity(store_lock, settings)
        is_apache = was_left_by_apache(store_lock, settings, known)
        found = survey(store_lock, settings, known, progress) if is_apache else unfinished_survey(store_lock)
        yield StoppedStore(
            store_lock, found.identity if found else known or identity_from_files(store_lock, settings), found
        )


def repair(settings: BrokerSettings, progress: ProgressCallback) -> list[int]:
    """Rebuild every derived file from the log. Returns the log offsets of the records that are set aside."""
    with stopped_store(settings, progress) as store:
        if store.from_apache is not None:
            raise LiftmqError(
                f"Apache's broker had {store.store_lock.layout.root} last: "
                "start liftmq on it to take it over."
            )
        store.store_lock.disk.ensure_folder(store.store_lock.layout.own)
        store.store_lock.disk.replace_file(store.store_lock.layout.rebuild_request, b"")
    # `liftmq serve` has another default, and the broker would warn of a size that nobody asked for.
    settings = replace(settings, mapped_file_size_commit_log=store.identity.segment_size)
    broker = Broker(settings, NO_HOST, Clock(), Disk(), Workers(), lambda: None, progress)
    damaged = sorted(broker.store.damaged)
    broker.close()
    if Disk().exists(Layout(settings).abort):
        raise LiftmqError("The repaired store could not be saved: see to the disk, and repair it again.")
    return damaged
