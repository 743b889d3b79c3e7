"""Replaces damaged records with a replica's copy."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from liftmq.errors import LiftmqError
from liftmq.net.channel import Channel
from liftmq.net.dialing import dial
from liftmq.protocol.message.record import MAGIC_BLANK
from liftmq.replication.link import read_log
from liftmq.replication.replica import Replica
from liftmq.replication.wire import MAX_READ
from liftmq.store.lifecycle.rewind import Rewind
from liftmq.store.log.segments import BLANK_SIZE
from liftmq.store.log.tail import overwrite

_RETRY_MS = 10_000
_PAUSE_S = 0.1

# The addresses of the replicas whose logs are known to be the same as this one up to an offset.
Sources = Callable[[int], list[str]]

log = logging.getLogger(__name__)


class Repair:
    """Works through the store's damaged records in the background.

    It copies only from a replica whose log is known to match this one, and only records whose checksums hold.
    If recovery had to skip a record, the store is opened again so that it is replayed.
    """

    def __init__(self, replica: Replica, sources: Sources, reopen: Callable[[Rewind], None]) -> None:
        self._replica = replica
        self._store = replica.store
        self._sources = sources
        self._reopen = reopen
        self._failed_at_ms: dict[int, int] = {}

    def is_being_repaired(self, offset: int) -> bool:
        """Whether a reader should wait for the record. It waits for the first attempt only."""
        is_untried = offset in self._store.damaged and offset not in self._failed_at_ms
        return is_untried and bool(self._sources(offset + 1))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_S)
            repaired = await self._repair_all()
            if missed := [offset for offset in repaired if offset in self._store.damaged.unreplayed]:
                log.warning("opening the store again, to replay the repaired records")
                self._reopen(Rewind(min(missed)))
                return

    async def _repair_all(self) -> list[int]:
        store, repaired = self._store, []
        for offset, size in list(store.damaged.items()):
            now_ms = self._replica.clock.monotonic_ms()
            is_due = now_ms - self._failed_at_ms.get(offset, now_ms - _RETRY_MS) >= _RETRY_MS
            if offset < store.log.start:
                del store.damaged[offset]
                self._failed_at_ms.pop(offset, None)
            elif is_due and self._sources(offset + 1):
                if await self._repair(offset, min(offset + size, store.log.written)):
                    repaired.append(offset)
                    del store.damaged[offset]
                    self._failed_at_ms.pop(offset, None)
                else:
                    self._failed_at_ms[offset] = now_ms
        return repaired

    async def _repair(self, start: int, end: int) -> bool:
        """True if there is a good copy in place that the broker has yet to read."""
        for address in self._sources(start + 1):
            with contextlib.suppress(LiftmqError, OSError):
                channel = await dial(self._replica.settings, address)
                try:
                    if await self._copy(channel, address, start, end):
                        log.warning("repaired the record at log offset %d from %s", start, address)
                        return True
                finally:
                    channel.abort()
        return False

    async def _copy(self, channel: Channel, address: str, offset: int, end: int) -> bool:
        commit_log, store_id = self._store.log, self._replica.identity.store_id
        has_changed = False
        # The broker may have stopped after an earlier repair, before it could replay the record.
        is_unread = offset in self._store.damaged.unreplayed and not commit_log.is_foreign(offset)
        while offset < end:
            data = await read_log(channel, store_id, offset, MAX_READ)
            if len(data) == MAX_READ < (size := int.from_bytes(data[:4])):
                data = await read_log(channel, store_id, offset, size)
            sound = self._sound_part(offset, end, data)
            if not sound or address not in self._sources(offset + len(sound)):
                break
            if sound != commit_log.read(offset, len(sound)):
                overwrite(commit_log, offset, sound)
                has_changed = True
            offset += len(sound)
        return has_changed or (is_unread and offset >= end)

    def _sound_part(self, offset: int, end: int, data: bytes) -> bytes:
        """The whole records that `data` starts with, up to the one that holds `end`, or to a blank."""
        commit_log, at = self._store.log, 0
        while offset + at < end:
            size = int.from_bytes(data[at : at + 4])
            is_blank = data[at + 4 : at + BLANK_SIZE] == MAGIC_BLANK.to_bytes(4, signed=True)
            if is_blank and (offset + at + size) % commit_log.segment_size == 0:
                return data[: at + BLANK_SIZE]
            if not commit_log.is_sound(data[at : at + size], offset + at):
                break
            at += size
        return data[:at] if offset + at <= commit_log.written else b""
