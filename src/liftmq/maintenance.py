"""Work on the store of a broker that is stopped. Only `repair` writes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from liftmq.broker.broker import Broker
from liftmq.broker.identity import identity_from_files, known_identity
from liftmq.broker.moving.survey import Survey, survey, unfinished_survey, was_left_by_apache
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.errors import LiftmqError
from liftmq.protocol.hosts import NO_HOST
from liftmq.store.audit import Audit
from liftmq.store.claim import Claim
from liftmq.store.disk import Disk
from liftmq.store.identity import Identity
from liftmq.store.layout import Layout
from liftmq.store.recovery import Progress
from liftmq.store.workers import Workers


@dataclass
class StoppedStore:
    claim: Claim
    identity: Identity
    from_apache: Survey | None  # What moving in would find, if Apache's broker had the store last.

    def audit(self) -> Audit:
        return Audit(self.claim, self.identity)

    def describe(self, progress: Progress) -> dict[str, object]:
        found = self.from_apache
        facts: dict[str, object] = {
            "folder": self.claim.layout.root,
            "last_used_by": "liftmq" if found is None else "Apache RocketMQ",
            "segment_size": self.identity.segment_size,
            "queue_file_size": self.identity.queue_file_size,
        }
        if found is None:
            findings = self.audit().verify(progress)
            return facts | {
                "stopped_cleanly": not self.claim.disk.exists(self.claim.layout.abort),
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
def stopped_store(settings: BrokerSettings, progress: Progress) -> Iterator[StoppedStore]:
    """Holds the store's lock, so that no broker starts on it meanwhile."""
    with contextlib.closing(Claim(Disk(), Layout(settings), read_only=True)) as claim:
        if not claim.has_log():
            raise LiftmqError(
                f"There is no log in {claim.layout.commit_log}: name the store with --data or --config."
            )
        known = known_identity(claim, settings)
        is_apache = was_left_by_apache(claim, settings, known)
        found = survey(claim, settings, known, progress) if is_apache else unfinished_survey(claim)
        yield StoppedStore(
            claim, found.identity if found else known or identity_from_files(claim, settings), found
        )


def repair(settings: BrokerSettings, progress: Progress) -> list[int]:
    """Rebuild every derived file from the log. Returns the log offsets of the records that are set aside."""
    with stopped_store(settings, progress) as store:
        if store.from_apache is not None:
            raise LiftmqError(
                f"Apache's broker had {store.claim.layout.root} last: start liftmq on it to take it over."
            )
        store.claim.disk.ensure_folder(store.claim.layout.own)
        store.claim.disk.replace_file(store.claim.layout.rebuild_request, b"")
    # `liftmq serve` has another default, and the broker would warn of a size that nobody asked for.
    settings = replace(settings, mapped_file_size_commit_log=store.identity.segment_size)
    broker = Broker(settings, NO_HOST, Clock(), Disk(), Workers(), progress)
    damaged = sorted(broker.store.damaged)
    broker.close()
    if Disk().exists(Layout(settings).abort):
        raise LiftmqError("The repaired store could not be saved: see to the disk, and repair it again.")
    return damaged
