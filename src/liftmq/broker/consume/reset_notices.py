"""Tells a consumer of a reset when it is not pulling, as happens once its buffer is full."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from liftmq.broker.consume.sessions import ClaimedPosition, ConsumerConnection, QueueSession
from liftmq.broker.metadata.clients import Clients, Peer
from liftmq.broker.metadata.offsets import Cursor
from liftmq.clock import Clock
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

# A notice stops Java's and Go's whole consumer for 10 s, so one that is about to pull is spared it.
PATIENCE_MS: Final = 1000
MOVING_MS: Final = 15_000  # How long they get to carry a notice out.
_QUEUES_PER_STEP: Final = 2048

_Addressee = tuple[ConsumerConnection, str, str]  # With a group and a topic.


@dataclass(slots=True)
class _Notice:
    """A reset that one consumer has yet to be told of."""

    due_ms: int
    moving_ms: int
    queues: dict[Cursor, tuple[QueueSession, ConsumeQueue]] = field(default_factory=dict)


@dataclass
class ResetNotices:
    """The notices that are yet to be sent. One covers all of a member's queues in a topic."""

    _store: Store
    _clients: Clients
    _consumers: dict[Peer, ConsumerConnection]
    _clock: Clock
    _waiting: dict[_Addressee, _Notice] = field(default_factory=dict)

    def after_reset(self, cursor: Cursor, queue: ConsumeQueue) -> None:
        """liftmq's SDK needs no pause, and is told at once. Other clients commit every 5 s: see `remind`.

        One that chose its own start has nothing to commit until it finishes a message, which may be never.
        """
        for peer, member in self._clients.consumers.get(cursor.group, {}).items():
            consumer = self._consumers.get(peer)
            if consumer and (session := consumer.sessions.get((cursor.group, cursor.topic, cursor.queue_id))):
                if member.language == "PYTHON":
                    self._notice(consumer, cursor, 0, 0).queues[cursor] = (session, queue)
                elif member.is_pushed_to and session.cursor is not None and not session.has_offset:
                    self._notice(consumer, cursor, PATIENCE_MS, MOVING_MS).queues[cursor] = (session, queue)

    def remind(self, claim: ClaimedPosition) -> None:
        """A stale commit shows that a member still holds the queue. Only push consumers act on a notice."""
        member = self._clients.member(claim.cursor.group, claim.consumer.peer)
        if claim.cursor.reset_at > 0 and member is not None and member.is_pushed_to:
            notice = self._notice(claim.consumer, claim.cursor, PATIENCE_MS, MOVING_MS)
            notice.queues[claim.cursor] = (claim.session, claim.queue)

    def tell_broadcasters(self, group: str, topic: str, offsets: dict[int, int]) -> Iterator[None]:
        """They keep their own offsets, so each has to move itself. One is told in each step."""
        for peer, member in list(self._clients.consumers.get(group, {}).items()):
            if (consumer := self._consumers.get(peer)) is not None:
                for queue_id, offset in offsets.items():
                    if (session := consumer.sessions.get((group, topic, queue_id))) is not None:
                        session.give(offset, self._store.log.end)
                consumer.peer.tell_reset(group, topic, offsets, member.language)
            yield

    def _notice(self, consumer: ConsumerConnection, cursor: Cursor, delay_ms: int, moving_ms: int) -> _Notice:
        key = (consumer, cursor.group, cursor.topic)
        return self._waiting.setdefault(key, _Notice(self._clock.monotonic_ms() + delay_ms, moving_ms))

    def send_due(self) -> bool:
        """True if there are more."""
        now_ms, count = self._clock.monotonic_ms(), 0
        for key in [key for key, notice in self._waiting.items() if notice.due_ms <= now_ms]:
            if count >= _QUEUES_PER_STEP:
                return True
            count += len(self._waiting[key].queues)
            self._send(key, self._waiting.pop(key), now_ms)
        return False

    def _send(self, addressee: _Addressee, notice: _Notice, now_ms: int) -> None:
        consumer, group, topic = addressee
        offsets = {}
        for cursor, (session, queue) in notice.queues.items():
            has_heard = session.reset_at == cursor.reset_at or session.given_at > cursor.reset_at
            if not has_heard and not queue.is_dropped and cursor.committed >= 0:
                offset = offsets[queue.queue_id] = max(cursor.committed, queue.first)
                session.give(offset, self._store.log.end)
                session.moving_until_ms = now_ms + notice.moving_ms
        member = self._clients.member(group, consumer.peer)
        if offsets and member is not None:
            consumer.peer.tell_reset(group, topic, offsets, member.language)
