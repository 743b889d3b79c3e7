"""The rule that a consumer's position belongs to one life of a topic, one reset and one history of the log.

An offset from before the topic was made again, from before a reset, or into a stretch of log that was lost,
points at other messages than the consumer thinks. A pull at such an offset is sent to where the group stands,
and a commit of it is refused. In doubt a consumer is sent back, which can repeat messages but skips none.

The evidence, strongest first:

1. liftmq's SDK sends the *generation* that its position came with.
2. Other clients send none, so their connection remembers it for them, and what it has been told since.
3. Of a new connection nothing is known. It is believed unless the cursor is doubted, or the group cannot have
   got that far. A cursor is doubted from a reset or a topic's new life until a consumer has taken that up and
   the others have had `GRACE_MS` to call.
"""

import contextlib
from collections import deque
from typing import Final

from liftmq.broker.consume.reset_notices import ResetNotices
from liftmq.broker.consume.sessions import (
    ClaimedPosition,
    ConsumerSession,
    LastPlaces,
    PlaceCount,
    QueueSession,
)
from liftmq.broker.core.journal import Journal
from liftmq.broker.metadata.clients import SILENCE_LIMIT_MS, Clients, ConsumerPeer, Peer
from liftmq.broker.metadata.offsets import ConsumerOffsets, Cursor
from liftmq.broker.metadata.topics import Topics
from liftmq.clock import Clock
from liftmq.protocol.bodies.admin import TOOLS_GROUP
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.names import MAX_GROUP_LENGTH, check_group_name
from liftmq.protocol.remoting.pull_header import NO_GENERATION
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.store import Store

# A member that stays away for longer has lost its queues, and asks for their offsets when it is back.
GRACE_MS: Final = SILENCE_LIMIT_MS
_SETTLED_PER_STEP: Final = 2000


class _Generation:
    def __init__(self, text: str) -> None:
        parts = text.split(".")
        if len(text) > 80 or len(parts) != 4 or not all(part.isdecimal() for part in parts[:3]):
            raise Refusal(Status.INVALID_PARAMETER, f"{quoted(text)} is no generation that a broker gave out")
        self.born = int(parts[0])
        self.reset_at = int(parts[1])
        self.run_start = int(parts[2])
        self.run_id = parts[3]  # Empty if only slaves have served it.


def _generation_of(claim: ClaimedPosition) -> _Generation | None:
    return None if claim.generation in ("", NO_GENERATION) else _Generation(claim.generation)


class Positions:
    """Judges each position that a consumer presents. `ConsumerOffsets` keeps those that pass."""

    def __init__(
        self,
        store: Store,
        topics: Topics,
        offsets: ConsumerOffsets,
        clients: Clients,
        journal: Journal,
        clock: Clock,
    ) -> None:
        self._readers: dict[Peer, ConsumerSession] = {}
        self._place_count = PlaceCount()
        self._last_places = LastPlaces()
        self.notices = ResetNotices(store, clients, self._readers, clock)
        self._store = store
        self._topics = topics
        self._offsets = offsets
        self._runs = offsets.runs
        self._clients = clients
        self._journal = journal
        self._clock = clock
        self._grace_until_ms = 0  # For members that were connected to the last run.
        self._settling: deque[tuple[int, Cursor, int]] = deque()  # When, which, and after which reset.

    def begin_run(self) -> None:
        """When the broker starts as a master, or becomes one."""
        self._offsets.begin_run()
        self._last_places.clear()
        self._grace_until_ms = self._clock.monotonic_ms() + GRACE_MS

    def reader(self, peer: ConsumerPeer) -> ConsumerSession:
        reader = self._readers.get(peer)
        if reader is None:
            reader = self._readers[peer] = ConsumerSession(peer, self._place_count)
        return reader

    def disconnect(self, peer: ConsumerPeer) -> None:
        reader = self._readers.pop(peer, None)
        if reader is not None:
            reader.close()

    def starting_point(
        self, reader: ConsumerSession, group: str, queue: ConsumeQueue, zero_if_young: bool
    ) -> int | None:
        offset = self._offsets.starting_point(group, queue, zero_if_young)
        if offset is not None and group != TOOLS_GROUP and len(group) <= MAX_GROUP_LENGTH:
            reader.place(group, queue.topic, queue.queue_id).give(offset, self._store.log.end)
        return offset

    def note_lookup(self, reader: ConsumerSession, topic_name: str, queue_id: int) -> None:
        """A client that asks where a queue begins or ends chooses its next position for itself."""
        if topic_name in self._topics.table:
            reader.note_lookup(topic_name, queue_id, self._store.log.end)

    def admit_pull(self, claim: ClaimedPosition) -> bool:
        """Whether the position holds. If not, the consumer is to be sent back."""
        place, cursor = claim.place, claim.cursor
        is_unchanged = place.cursor is cursor and place.reset_at == cursor.reset_at and not cursor.is_reset
        if not is_unchanged or claim.generation != place.generation:
            if not self._is_current(claim):
                return False
            self._take_up(claim)
        if claim.offset < cursor.low:
            cursor.low = claim.offset
        if claim.offset < place.low:
            place.low = claim.offset
        return True

    def send_back(self, claim: ClaimedPosition) -> int:
        """Where a consumer with a stale position goes on."""
        if claim.place.moving_until_ms > self._clock.monotonic_ms():
            # Told in both ways at once, Java's client can end up reading the queue twice over.
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, f"the group {claim.cursor.group} is being reset")
        if not claim.is_managed and claim.cursor.is_doubted and not claim.cursor.is_settling:
            self._settle_later(claim.cursor)  # It may never follow, and must not be refused for ever.
        target = self._resume_at(claim)
        claim.place.give(target, self._store.log.end)
        return target

    def commit_with_pull(self, claim: ClaimedPosition, offset: int) -> None:
        """For a pull that was admitted. It has no way to refuse its commit alone."""
        place = claim.place
        place.high = max(place.high, min(claim.offset, claim.queue.end))
        if not self._is_past_end(claim.queue, offset) and _was_served(place, offset):
            self._offsets.commit(claim.cursor, offset)

    def commit(self, claim: ClaimedPosition) -> int:
        """-1 if it is stored, and otherwise the offset that the consumer should be at."""
        offset, queue = claim.offset, claim.queue
        if offset < 0:
            raise Refusal(Status.INVALID_PARAMETER, f"an offset cannot be negative, as {offset} is")
        if offset != claim.cursor.committed and not self._may_commit(claim):
            if claim.generation == "" and not self._has_pulled_since(claim):
                self.notices.remind(claim)
            return self._resume_at(claim)
        if self._is_past_end(queue, offset):
            raise Refusal(
                Status.INVALID_PARAMETER,
                f"the offset {offset} is past the end of queue {queue.name}, at {queue.end}",
            )
        self._offsets.commit(claim.cursor, offset)
        return -1

    def check_group_remains(self, reader: ConsumerSession, group: str, queue: ConsumeQueue) -> None:
        """The last commit of a member must not bring back a group that was deleted under it."""
        place = reader.places.get((group, queue.topic, queue.queue_id))
        if place is None or place.born != self._born(queue):
            return
        if self._offsets.find(group, queue.topic, queue.queue_id) is None:
            raise Refusal(
                Status.SUBSCRIPTION_GROUP_NOT_EXIST,
                f"the group {group} has been deleted since this consumer last pulled",
            )

    def adopt(
        self, group: str, topic_name: str, queue_id: int, offset: int, replaced: int, born: int, reset_at: int
    ) -> None:
        """Take over a commit that a slave took while the master was away, unless it has been overtaken."""
        topic, run = self._topics.find(topic_name), self._runs.current
        if run is None or topic is None or topic.born != born or not 0 <= queue_id < topic.queue_count:
            return
        if not 0 <= offset <= topic.queue(queue_id).end:
            return
        cursor = self._offsets.find(group, topic_name, queue_id)
        if cursor is None:
            if replaced < 0:  # Otherwise the group has been deleted.
                with contextlib.suppress(Refusal):
                    check_group_name(group)
                    self._offsets.commit(self._offsets.cursor(group, topic_name, queue_id), offset)
        elif cursor.reset_at in (0, reset_at):
            has_pulled_here = cursor.run_start == run.start
            if cursor.committed == replaced or (offset > cursor.committed and not has_pulled_here):
                self._offsets.commit(cursor, offset)

    def settle(self) -> bool:
        """End the doubt of cursors whose time is over. True if there are more."""
        now = self._clock.monotonic_ms()
        for _ in range(_SETTLED_PER_STEP):
            if len(self._settling) == 0 or self._settling[0][0] > now:
                return False
            _, cursor, reset_at = self._settling.popleft()
            cursor.is_settling = False
            if cursor.reset_at == reset_at:
                self._offsets.end_doubt(cursor)
            elif not cursor.is_reset:
                self._settle_later(cursor)
        return True

    def _may_commit(self, claim: ClaimedPosition) -> bool:
        if not self._is_current(claim):
            return False
        if not self._has_pulled_since(claim) or self._has_chosen(claim):
            return True
        return _was_served(claim.place, claim.offset)

    def _is_current(self, claim: ClaimedPosition) -> bool:
        place, cursor = claim.place, claim.cursor
        generation = _generation_of(claim)
        if generation is not None:
            return self._holds(generation, claim)
        if cursor.group == TOOLS_GROUP or self._has_pulled_since(claim) or self._has_chosen(claim):
            return True
        is_idle = claim.unfinished < 0 or claim.unfinished == claim.offset
        if is_idle and claim.offset == place.given and place.given_at > self._changed_at(claim):
            return True
        # Even at the right offset, either of these may hold messages that it should let go of.
        if place.cursor is not None or (cursor.is_reset and claim.is_managed):
            return False
        if not cursor.is_doubted and self._is_within_reach(claim):
            return True
        return is_idle and claim.offset == self._resume_at(claim)

    def _holds(self, generation: _Generation, claim: ClaimedPosition) -> bool:
        queue = claim.queue
        is_same_life = generation.born == self._born(queue)
        if self._is_ahead(generation):
            if not is_same_life:
                raise Refusal(Status.SERVICE_NOT_AVAILABLE, f"this slave has an earlier topic {queue.topic}")
            return True
        if not is_same_life or claim.cursor.reset_at not in (0, generation.reset_at):
            return False
        run_end = self._runs.end_of(generation.run_start, generation.run_id) if generation.run_id else None
        return run_end is None or claim.offset <= queue.offset_after(run_end)

    def _is_within_reach(self, claim: ClaimedPosition) -> bool:
        """Whether a member of the group can have come to this offset, for all that the broker has served."""
        run, cursor = self._runs.current, claim.cursor
        if run is None:
            return True
        is_early = self._clock.monotonic_ms() < self._grace_until_ms and not self._runs.is_first
        if not claim.is_managed and not (is_early and claim.is_pull and cursor.committed >= 0):
            return True
        was_served = cursor.low <= claim.offset <= cursor.high
        if cursor.reset_at >= run.start:
            return was_served
        if self._runs.is_first:
            return was_served or not self._offsets.has_outlived(cursor.group, cursor.topic)
        # While members of the last run still arrive, what others have been served proves nothing.
        return (was_served and not is_early) or claim.offset <= self._lasted_for(cursor, claim.queue)

    def _resume_at(self, claim: ClaimedPosition) -> int:
        """Where the group stands. With no offset of its own, the first message that it cannot have had."""
        cursor, queue = claim.cursor, claim.queue
        generation, born = _generation_of(claim), self._born(queue)
        if self._goes_on_by_itself(claim):
            # The group's offset may be far behind such a reader, or ahead of what it has handled.
            offset = max(self._sound_up_to(claim), min(cursor.committed, claim.offset))
        elif cursor.committed >= 0 and (cursor.is_doubted or not self._clients.is_broadcasting(cursor.group)):
            offset = cursor.committed
        elif generation is not None and generation.born == born:
            offset = self._lasted(queue, generation.run_start, generation.run_id)
            offset = offset if claim.unfinished < 0 else min(offset, claim.unfinished)
        elif generation is not None or cursor.is_doubted or claim.place.born not in (-1, born):
            offset = 0
        else:
            offset = self._sound_up_to(claim)
            if claim.is_managed and not self._clients.is_broadcasting(cursor.group):
                offset = min(offset, max(claim.unfinished, 0))  # It drops what it holds. Java commits no 0.
        return min(max(offset, queue.first), queue.visible)

    def _sound_up_to(self, claim: ClaimedPosition) -> int:
        """A member that this run has served, and that has been away at a slave, did not miss its start."""
        member = self._clients.member(claim.cursor.group, claim.reader.peer)
        served = 0 if member is None else self._last_places.served_to(claim.cursor, member.client_id)
        return max(self._lasted_for(claim.cursor, claim.queue), min(served, claim.offset))

    def _goes_on_by_itself(self, claim: ClaimedPosition) -> bool:
        """A reader that keeps what it has fetched, and whose pull only lost history can have made stale."""
        run, cursor = self._runs.current, claim.cursor
        if run is None or self._runs.is_first or cursor.is_doubted or cursor.reset_at >= run.start:
            return False
        # At offset 0 a push consumer sends no commit, and can look like a reader with offsets of its own.
        keeps_fetched = claim.is_lite or (not claim.is_managed and cursor.committed > 0)
        return claim.is_pull and keeps_fetched and claim.place.cursor is None

    def _take_up(self, claim: ClaimedPosition) -> None:
        """The connection now reads in the present generation."""
        place, cursor = claim.place, claim.cursor
        if not self._has_pulled_since(claim):
            is_new_to_it = cursor.is_doubted or place.cursor is not None
            place.is_watched = is_new_to_it and claim.generation == "" and cursor.group != TOOLS_GROUP
            place.low = place.high = min(claim.offset, claim.queue.end)
            place.moving_until_ms = 0
        place.cursor, place.born, place.reset_at = cursor, self._born(claim.queue), cursor.reset_at
        place.generation = self._generation(claim) if claim.generation else ""
        member = self._clients.member(cursor.group, claim.reader.peer)
        if member is not None and claim.generation == "" and (member.is_broadcasting or claim.is_lite):
            self._last_places.add(cursor, member.client_id, place)
        self._offsets.note_pulled(cursor)
        if cursor.is_doubted and not cursor.is_settling:
            self._settle_later(cursor)

    def _generation(self, claim: ClaimedPosition) -> str:
        """A slave does not know the master's run, and leaves that part as it was."""
        run, old = self._runs.current, _generation_of(claim)
        changes = f"{self._born(claim.queue)}.{claim.cursor.reset_at}"
        if run is not None:
            return f"{changes}.{run.start}.{run.id}"
        if old is None:
            return f"{changes}.0."
        return claim.generation if self._is_ahead(old) else f"{changes}.{old.run_start}.{old.run_id}"

    def _settle_later(self, cursor: Cursor) -> None:
        cursor.is_settling = True
        self._settling.append((self._clock.monotonic_ms() + GRACE_MS, cursor, cursor.reset_at))

    def _has_pulled_since(self, claim: ClaimedPosition) -> bool:
        """Deleting a group forgets its resets, and leaves its members' positions true."""
        place = claim.place
        return place.born == self._born(claim.queue) and claim.cursor.reset_at in (0, place.reset_at)

    def _has_chosen(self, claim: ClaimedPosition) -> bool:
        looked_up_at = claim.reader.looked_up.get((claim.queue.topic, claim.queue.queue_id), -1)
        if looked_up_at <= self._changed_at(claim):
            return False
        # Java's and Go's push consumers cannot seek. One that is reading the queue only watches its lag.
        member = self._clients.member(claim.cursor.group, claim.reader.peer)
        cannot_seek = member is not None and member.is_pushed_to and member.language != "PYTHON"
        return not cannot_seek or claim.place.cursor is None

    def _changed_at(self, claim: ClaimedPosition) -> int:
        return max(self._born(claim.queue), claim.cursor.reset_at)

    def _born(self, queue: ConsumeQueue) -> int:
        return self._topics.get(queue.topic).born

    def _lasted_for(self, cursor: Cursor, queue: ConsumeQueue) -> int:
        """Of a group with no offset nothing is saved, so it is taken to have pulled in the last run."""
        run = self._runs.current
        return self._lasted(
            queue, run.start if run is not None and cursor.committed < 0 else cursor.run_start
        )

    def _lasted(self, queue: ConsumeQueue, run_start: int, run_id: str | None = None) -> int:
        """How much of the queue is as it was in that run."""
        run_end = self._runs.end_of(run_start, run_id)
        return queue.end if run_end is None else queue.offset_after(run_end)

    def _is_ahead(self, generation: _Generation) -> bool:
        """The client knows of a change that this slave has yet to copy."""
        return self._runs.current is None and max(generation.born, generation.reset_at) >= self._store.log.end

    def _is_past_end(self, queue: ConsumeQueue, offset: int) -> bool:
        return offset > queue.end and self._journal.is_writable  # A slave may just be behind.


def _was_served(place: QueueSession, offset: int) -> bool:
    """Java's lite-pull consumer moves its pulls when told to, and goes on committing what it had."""
    if place.is_watched and place.low <= offset <= place.high:
        place.is_watched = False
    return not place.is_watched
