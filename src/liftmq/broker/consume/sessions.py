"""The evidence about a consumer's position: what it says, and what its connection has been told.

Nothing here is saved, and nothing here decides. positions.py draws the conclusions.
"""

from collections import OrderedDict
from typing import Final

from liftmq.broker.metadata.clients import ConsumerPeer
from liftmq.broker.metadata.offsets import Cursor
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.remoting.pull_header import NO_GENERATION
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_SESSIONS_PER_CONNECTION: Final = 65_536
# Of all connections, look-ups included. Not final, so that tests can lower it once compiled.
MAX_SESSIONS = 2_000_000
_ASSURED_SESSIONS: Final = 16  # A connection may have this many, whatever the others have taken.
_MAX_LAST_SESSIONS: Final = 100_000


class PositionStamp:
    """Says which history a position belongs to. liftmq's SDK gets it with a reply, and sends it back.

    On the wire it is the field `generation`: these four parts, joined by dots. The numbers are log offsets.
    """

    def __init__(self, text: str) -> None:
        parts = text.split(".")
        if len(text) > 80 or len(parts) != 4 or not all(part.isdecimal() for part in parts[:3]):
            raise Refusal(Status.INVALID_PARAMETER, f"{quoted(text)} is no generation that a broker gave out")
        self.topic_generation = int(parts[0])
        self.reset_at = int(parts[1])
        self.run_start = int(parts[2])
        self.run_id = parts[3]  # Empty if only slaves have served the position.


class SessionCount:
    """What all connections take of `MAX_SESSIONS`."""

    def __init__(self) -> None:
        self.total = 0

    def take_one(self, own: int) -> bool:
        """False if a table with `own` entries has to give one up instead."""
        if own >= MAX_SESSIONS_PER_CONNECTION or (self.total >= MAX_SESSIONS and own >= _ASSURED_SESSIONS):
            return False
        self.total += 1
        return True


class QueueSession:
    """What one connection has been told about one queue, for one group."""

    def __init__(self) -> None:
        # Under which cursor, topic generation and reset its last pull was admitted. No cursor: none has been.
        self.cursor: Cursor | None = None
        self.topic_generation = -1
        self.reset_at = 0
        self.stamp = ""  # The same as a `PositionStamp`'s text, for a client that sends one.
        # The queue offset that it was last told to start from, and the log's end at that moment.
        self.given = -1
        self.given_at = -1
        self.has_offset = False  # It has been given one or has committed one, so its timer will commit.
        # The queue offsets that it has been served since then.
        self.low = 0
        self.high = 0
        self.is_on_probation = False  # It has just been moved, and may commit only from `low` to `high`.
        self.moving_until_ms = 0  # It has been sent a reset notice, and has until then to carry that out.

    def give(self, offset: int, log_end: int) -> None:
        self.given = offset
        self.given_at = log_end
        self.has_offset = True


class LastSessions:
    """By client id, so that they outlast a connection: the sessions of broadcasting and lite-pull members.

    The group's consumer offset may not show how far those have read in this run.
    """

    def __init__(self) -> None:
        self._sessions: OrderedDict[tuple[Cursor, str], QueueSession] = OrderedDict()

    def add(self, cursor: Cursor, client_id: str, session: QueueSession) -> None:
        self._sessions[cursor, client_id] = session
        self._sessions.move_to_end((cursor, client_id))
        if len(self._sessions) > _MAX_LAST_SESSIONS:
            self._sessions.popitem(last=False)

    def served_to(self, cursor: Cursor, client_id: str) -> int:
        session = self._sessions.get((cursor, client_id))
        return session.high if session is not None and session.reset_at == cursor.reset_at else 0


class ConsumerConnection:
    """One connection's sessions. Past a bound the oldest is forgotten, as if it had just connected."""

    def __init__(self, peer: ConsumerPeer, count: SessionCount) -> None:
        self.peer = peer
        self._count = count
        self.sessions: dict[tuple[str, str, int], QueueSession] = {}  # By group, topic and queue id.
        # By topic and queue id: the log's end when it last asked for an offset of the queue, as a seek does.
        self.looked_up_at: dict[tuple[str, int], int] = {}

    def session(self, group: str, topic: str, queue_id: int) -> QueueSession:
        key = (group, topic, queue_id)
        session = self.sessions.get(key)
        if session is None:
            if not self._count.take_one(len(self.sessions)):
                del self.sessions[next(iter(self.sessions))]
            session = self.sessions[key] = QueueSession()
        return session

    def note_lookup(self, topic: str, queue_id: int, log_end: int) -> None:
        if (topic, queue_id) not in self.looked_up_at and not self._count.take_one(len(self.looked_up_at)):
            del self.looked_up_at[next(iter(self.looked_up_at))]
        self.looked_up_at[topic, queue_id] = log_end

    def close(self) -> None:
        self._count.total -= len(self.sessions) + len(self.looked_up_at)


class ClaimedPosition:
    """A queue offset that a client presents, in a pull or a commit, and what kind of client it seems."""

    def __init__(
        self, consumer: ConsumerConnection, cursor: Cursor, queue: ConsumeQueue, offset: int, stamp: str
    ) -> None:
        self.consumer = consumer
        self.session = consumer.session(cursor.group, cursor.topic, cursor.queue_id)
        self.cursor = cursor
        self.queue = queue
        self.offset = offset
        self.stamp = stamp  # Empty from clients that know nothing of stamps.
        self.reset_at = cursor.reset_at  # The group's last reset on arrival. A held pull can see another.
        self.unfinished = -1  # The first offset that it has fetched and not finished, if it says.
        self.is_pull = False
        # It takes its positions from the broker, as push and lite-pull consumers do, and makes none up.
        self.is_managed = False
        self.is_lite = False  # Java's lite-pull consumer, which keeps what it has fetched when it is moved.

    def parse_stamp(self) -> PositionStamp | None:
        return None if self.stamp in ("", NO_GENERATION) else PositionStamp(self.stamp)
