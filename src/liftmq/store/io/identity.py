"""What must be known of a store before its files can be read."""

import logging
import os

import msgspec

from liftmq.config.settings import BrokerSettings
from liftmq.store.io.layout import ENTRY_SIZE

log = logging.getLogger(__name__)


class Identity(msgspec.Struct, frozen=True):
    """A store's id and file sizes. A master and its slaves have the same identity."""

    # Fixed when the store is created.
    store_id: str
    segment_size: int
    queue_file_size: int
    index_slots: int
    index_entries: int
    # The stretches of the log that Apache's broker wrote, where checksums cover only the bodies.
    foreign: list[tuple[int, int]] = []
    # In those stretches, the log offset before which a topic's records are of a deleted topic.
    deleted_before: dict[str, int] = {}


def configured_identity(settings: BrokerSettings) -> Identity:
    return Identity(
        os.urandom(16).hex(),
        settings.mapped_file_size_commit_log,
        -(-settings.mapped_file_size_consume_queue // ENTRY_SIZE) * ENTRY_SIZE,
        settings.max_hash_slot_num,
        settings.max_index_num,
    )


def report_kept_sizes(stored: Identity, wanted: Identity) -> None:
    for key, kept, asked in (
        ("mappedFileSizeCommitLog", stored.segment_size, wanted.segment_size),
        ("mappedFileSizeConsumeQueue", stored.queue_file_size, wanted.queue_file_size),
        ("maxHashSlotNum", stored.index_slots, wanted.index_slots),
        ("maxIndexNum", stored.index_entries, wanted.index_entries),
    ):
        if kept != asked:
            log.warning("%s stays %d, as when the store was created, and not %d", key, kept, asked)
