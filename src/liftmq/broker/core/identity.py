"""Finding a store's identity. The log has a copy, for when the store's own files are lost."""

import contextlib

import msgspec

from liftmq.broker.core import journal
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.message.record import Record, is_intact
from liftmq.store.io.identity import Identity, configured_identity
from liftmq.store.io.layout import numbered, numbers_in
from liftmq.store.io.lock import StoreLock
from liftmq.store.lifecycle.snapshots import read_identity
from liftmq.store.log.scanner import Scanner
from liftmq.store.log.segments import Segments
from liftmq.store.store import END_OF_TIME


def identity_from_files(store_lock: StoreLock, settings: BrokerSettings) -> Identity:
    """A new identity. If there is a log already, its files decide the segment size."""
    identity = configured_identity(settings)
    bases = numbers_in(store_lock.disk, store_lock.layout.commit_log)
    if not bases:
        return identity
    with contextlib.closing(store_lock.disk.open(numbered(store_lock.layout.commit_log, bases[0]))) as file:
        return msgspec.structs.replace(
            identity, segment_size=bases[1] - bases[0] if bases[1:] else file.size()
        )


def lenient_segments(store_lock: StoreLock, identity: Identity) -> Segments:
    """The log's segments, checked only as Apache's broker would: it writes no whole-record checksum."""
    everything_foreign = msgspec.structs.replace(identity, foreign=[(0, END_OF_TIME)])
    return Segments(store_lock.disk, store_lock.layout.commit_log, everything_foreign)


def known_identity(store_lock: StoreLock, settings: BrokerSettings) -> Identity | None:
    """None if liftmq has never had this store, or if Apache's broker has it now and our files are gone."""
    identity = read_identity(store_lock.disk, store_lock.layout)
    if identity is None and store_lock.has_log() and store_lock.last_holder() != "apache":
        return _last_in_log(lenient_segments(store_lock, identity_from_files(store_lock, settings)))
    return identity


def _last_in_log(segments: Segments) -> Identity | None:
    limit = segments.find(0)
    identity = None
    for found in iter(Scanner(segments, segments.start, limit, limit).next, None):
        if not isinstance(found, Record) or found.topic != journal.JOURNAL_TOPIC:
            continue
        if is_intact(segments.read_unmapped(found.log_offset, found.size)):
            for change in journal.changes_in(found):
                if isinstance(change, journal.StoreIdentified):
                    identity = change.identity
    return identity
