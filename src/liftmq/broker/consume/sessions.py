"""What each connection has been told of its groups' positions. `positions` draws the conclusions."""

from collections import OrderedDict
from typing import Final

from liftmq.broker.metadata.clients import ConsumerPeer
from liftmq.broker.metadata.offsets import Cursor
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_PLACES_PER_READER: Final = 65_536
# Of all connections, look-ups included. Not final, so that tests can lower it once compiled.
MAX_PLACES = 2_000_000
_ASSURED_PLACES: Final = 16  # A connection may have this many, whatever the others have taken.
_MAX_LAST_PLACES: Final = 100_000


class PlaceCount:
    """What all connections take of `MAX_PLACES`."""

    def __init__(self) -> None:
        self.total = 0

    def take_one(self, own: int) -> bool:
        """False if a table with `own` entries has to give one up instead."""
        if own >= MAX_PLACES_PER_READER or (self.total >= MAX_PLACES and own >= _ASSURED_PLACES):
            return False
        self.total += 1
        return True


class QueueSession:
    """One connection in one queue, for one group."""

    def __init__(self) -> None:
        # Where its last pull was found current: under which cursor, life of the topic and reset.
        self.cursor: Cursor | None = None
        self.born = -1
        self.reset_at = 0
        self.generation = ""  # The same as text, for a client that sends it.
        # The offset that it was last given to start from, and the log's end at that moment.
        self.given = -1
        self.given_at = -1
        # What it has been served since. While `is_watched`, it may commit nothing else.
        self.low = 0
        self.high = 0
        self.is_watched = False
        self.moving_until_ms = 0  # It has been sent a reset, and is given this long to carry that out.

    def give(self, offset: int, log_end: int) -> None:
        self.given = offset
        self.given_at = log_end


class LastPlaces:
    """Where members whose progress the group's offset may not show have read in this run, by client id."""

    def __init__(self) -> None:
        self._places: OrderedDict[tuple[Cursor, str], QueueSession] = OrderedDict()

    def add(self, cursor: Cursor, client_id: str, place: QueueSession) -> None:
        self._places[cursor, client_id] = place
        self._places.move_to_end((cursor, client_id))
        if len(self._places) > _MAX_LAST_PLACES:
            self._places.popitem(last=False)

    def served_to(self, cursor: Cursor, client_id: str) -> int:
        place = self._places.get((cursor, client_id))
        return place.high if place is not None and place.reset_at == cursor.reset_at else 0

    def clear(self) -> None:
        self._places.clear()


class ConsumerSession:
    """One connection. The oldest of its places are forgotten past a bound, as if it had just connected."""

    def __init__(self, peer: ConsumerPeer, count: PlaceCount) -> None:
        self.peer = peer
        self._count = count
        self.places: dict[tuple[str, str, int], QueueSession] = {}
        # By topic and queue id: the log's end when it last asked for an offset of the queue, as a seek does.
        self.looked_up: dict[tuple[str, int], int] = {}

    def place(self, group: str, topic: str, queue_id: int) -> QueueSession:
        key = (group, topic, queue_id)
        place = self.places.get(key)
        if place is None:
            if not self._count.take_one(len(self.places)):
                del self.places[next(iter(self.places))]
            place = self.places[key] = QueueSession()
        return place

    def note_lookup(self, topic: str, queue_id: int, log_end: int) -> None:
        if (topic, queue_id) not in self.looked_up and not self._count.take_one(len(self.looked_up)):
            del self.looked_up[next(iter(self.looked_up))]
        self.looked_up[topic, queue_id] = log_end

    def close(self) -> None:
        self._count.total -= len(self.places) + len(self.looked_up)


class ClaimedPosition:
    """A position that a client presents, in a pull or a commit."""

    def __init__(
        self, reader: ConsumerSession, cursor: Cursor, queue: ConsumeQueue, offset: int, generation: str
    ) -> None:
        self.reader = reader
        self.place = reader.place(cursor.group, cursor.topic, cursor.queue_id)
        self.cursor = cursor
        self.queue = queue
        self.offset = offset
        self.generation = generation  # Empty from clients that know nothing of it.
        self.reset_at = cursor.reset_at  # When it was presented. A held pull can outlast that.
        self.unfinished = -1  # The first offset that it has not finished, if it says.
        self.is_pull = False
        # It takes its positions from the broker, as push and lite-pull consumers do, and makes none up.
        self.is_managed = False
        self.is_lite = False  # Java's lite-pull consumer, which keeps what it has fetched when it is moved.
