"""Where offsets are kept, and where a queue with none begins."""

import asyncio
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Final, Protocol

import msgspec

from liftmq.client.consuming.pull.requests import BrokerRequests
from liftmq.client.consuming.settings import Position
from liftmq.client.errors import ClientError, UsageError
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.remoting.pull_header import NO_GENERATION

# Time for a member that started a moment earlier to finish storing a new group's first offsets.
SEEDING_S: Final = 1.0


class OffsetStore(Protocol):
    """Where consumer offsets are kept: on the brokers, or with a broadcasting consumer."""

    async def stored_offset(self, queue: MessageQueue) -> int | None: ...

    def generation_of(self, queue: MessageQueue) -> str:
        """The topic generation that the stored offset belongs to, as the broker named it."""

    async def store_offset(self, queue: MessageQueue, offset: int, generation: str) -> None: ...


class _Saved(msgspec.Struct, rename="camel"):
    group: str
    queue: MessageQueue
    offset: int
    generation: str = NO_GENERATION


class LocalOffsets:
    """A broadcasting consumer's own offsets: in a file if it was given one, or else only in memory."""

    def __init__(self, group: str, path: Path | None) -> None:
        self._group = group
        self._path = path
        self._offsets: dict[tuple[str, MessageQueue], _Saved] = {}
        self._changes = 0
        self._written = 0
        self._writing = asyncio.Lock()
        if path is not None and path.exists():
            try:
                saved = msgspec.json.decode(path.read_bytes(), type=list[_Saved])
            except (OSError, ValueError, msgspec.MsgspecError) as error:
                raise UsageError(f"cannot read the offsets in {path}: {error}") from None
            self._offsets = {(item.group, item.queue): item for item in saved}
        elif path is not None:
            _replace(path, b"[]")

    async def stored_offset(self, queue: MessageQueue) -> int | None:
        saved = self._offsets.get((self._group, queue))
        return None if saved is None else saved.offset

    def generation_of(self, queue: MessageQueue) -> str:
        saved = self._offsets.get((self._group, queue))
        return NO_GENERATION if saved is None else saved.generation

    async def store_offset(self, queue: MessageQueue, offset: int, generation: str) -> None:
        self._offsets[self._group, queue] = _Saved(self._group, queue, offset, generation)
        self._changes += 1
        if self._path is not None:
            await asyncio.shield(self._write(self._path, self._changes))

    async def _write(self, path: Path, change: int) -> None:
        async with self._writing:
            if self._written < change:
                changes = self._changes
                saved = list(self._offsets.values())
                await asyncio.to_thread(_replace, path, msgspec.json.encode(saved))
                self._written = changes


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(path.name + ".new")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ClientError(f"cannot write the offsets to {path}: {error.strerror}") from None


class StartOffsets:
    """Decides where a group begins in a queue for which it has no offset.

    `latest` skips only what a topic held when the group first met it. A queue or a topic that appears later
    is read from its first message, or those sent before the next rebalance would be lost.
    """

    def __init__(self, start: Position, requests: BrokerRequests, store: OffsetStore) -> None:
        self._start = start
        self._requests = requests
        self._store = store
        self._met_at: dict[str, datetime] = {}
        self._gaps: set[MessageQueue] = set()  # Queues with no offset, in a topic where others have one.

    async def meet(self, topic: str, queues: list[MessageQueue]) -> None:
        """At start: if the topic is new to the group, fix where each queue begins, whoever will read it."""
        if self._start != "latest":
            return
        now = datetime.now(UTC)
        found = await asyncio.gather(*map(self._store.stored_offset, queues), return_exceptions=True)
        missing = [queue for queue, offset in zip(queues, found, strict=True) if offset is None]
        if missing and not any(isinstance(offset, int) for offset in found):
            self._met_at[topic] = now
            # A queue that fails here is searched by time when it is first read.
            await asyncio.gather(*map(self._begin_at_end, missing), return_exceptions=True)
        else:
            self._gaps.update(missing)

    async def first_offset(self, queue: MessageQueue, is_retry: bool) -> tuple[int, bool]:
        """Where to read from, and whether that is stored already."""
        stored = await self._store.stored_offset(queue)
        if stored is None and queue in self._gaps:
            await asyncio.sleep(SEEDING_S)
            stored = await self._store.stored_offset(queue)
        if stored is not None and stored >= 0:
            return stored, True
        position: Position = "earliest" if is_retry else self._start
        if position == "latest":
            position = self._met_at.get(queue.topic) or "earliest"
        return await self._requests.offset_at(queue, position), False

    async def _begin_at_end(self, queue: MessageQueue) -> None:
        await self._store.store_offset(queue, await self._requests.offset_at(queue, "latest"), NO_GENERATION)
