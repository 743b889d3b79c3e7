"""Tells a consumer of a reset when it does not pull, as happens once its buffer is full."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from liftmq.broker.consume.sessions import ClaimedPosition, ConsumerSession, QueueSession
from liftmq.broker.metadata.clients import Clients, Peer
from liftmq.broker.metadata.offsets import Cursor
from liftmq.clock import Clock
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

# The notice stops Java's and Go's whole consumer for 10 s, so one that is about to pull is spared it.
PATIENCE_MS: Final = 1000
MOVING_MS: Final = 15_000
_QUEUES_PER_STEP: Final = 2048


@dataclass(slots=True)
class _Notice:
    due_ms: int
    pause_ms: int
    queues: dict[Cursor, tuple[QueueSession, ConsumeQueue]] = field(default_factory=dict)


class ResetNotices:
    """One notice covers all of a member's queues in a topic, because each costs it a pause."""

    def __init__(
        self, store: Store, clients: Clients, readers: dict[Peer, ConsumerSession], clock: Clock
    ) -> None:
        self._store = store
        self._clients = clients
        self._readers = readers
        self._clock = clock
        self._waiting: dict[tuple[ConsumerSession, str, str], _Notice] = {}

    def after_reset(self, cursor: Cursor, queue: ConsumeQueue) -> None:
        """liftmq's SDK needs no pause, and is told at once. Other clients commit every 5 s: see `remind`."""
        for peer, member in self._clients.consumers.get(cursor.group, {}).items():
            reader = self._readers.get(peer) if member.language == "PYTHON" else None
            if reader and (place := reader.places.get((cursor.group, cursor.topic, cursor.queue_id))):
                self._notice(reader, cursor, 0, 0).queues[cursor] = (place, queue)

    def remind(self, claim: ClaimedPosition) -> None:
        """A stale commit shows that a member still holds the queue. Only push consumers act on a notice."""
        member = self._clients.consumers.get(claim.cursor.group, {}).get(claim.reader.peer)
        if claim.cursor.reset_at > 0 and member is not None and member.is_pushed_to:
            notice = self._notice(claim.reader, claim.cursor, PATIENCE_MS, MOVING_MS)
            notice.queues[claim.cursor] = (claim.place, claim.queue)

    def tell_broadcasters(self, group: str, topic: str, offsets: dict[int, int]) -> Iterator[None]:
        """They keep their own offsets, so each has to move itself. One a step."""
        for peer, member in list(self._clients.consumers.get(group, {}).items()):
            if (reader := self._readers.get(peer)) is not None:
                for queue_id, offset in offsets.items():
                    if (place := reader.places.get((group, topic, queue_id))) is not None:
                        place.give(offset, self._store.log.end)
                reader.peer.tell_reset(group, topic, offsets, member.language)
            yield

    def _notice(self, reader: ConsumerSession, cursor: Cursor, delay_ms: int, pause_ms: int) -> _Notice:
        key = (reader, cursor.group, cursor.topic)
        return self._waiting.setdefault(key, _Notice(self._clock.monotonic_ms() + delay_ms, pause_ms))

    def send_due(self) -> bool:
        """True if there are more."""
        now, count = self._clock.monotonic_ms(), 0
        for key in [key for key, notice in self._waiting.items() if notice.due_ms <= now]:
            if count >= _QUEUES_PER_STEP:
                return True
            count += len(self._waiting[key].queues)
            self._send(*key, self._waiting.pop(key), now)
        return False

    def _send(self, reader: ConsumerSession, group: str, topic: str, notice: _Notice, now: int) -> None:
        offsets = {}
        for cursor, (place, queue) in notice.queues.items():
            has_heard = place.reset_at == cursor.reset_at or place.given_at > cursor.reset_at
            if not has_heard and not queue.is_dropped and cursor.committed >= 0:
                offset = offsets[queue.queue_id] = max(cursor.committed, queue.first)
                place.give(offset, self._store.log.end)
                place.moving_until_ms = now + notice.pause_ms
        member = self._clients.consumers.get(group, {}).get(reader.peer)
        if offsets and member is not None:
            reader.peer.tell_reset(group, topic, offsets, member.language)
