"""Receives that wait: for a new message, for a lease to run out, or for a message group to move on."""

from collections import Counter
from typing import Final, Protocol

import msgspec

from liftmq.broker.filters import Filter
from liftmq.broker.held_pulls import MAX_HELD_FILTERS_SIZE, MAX_HOLD
from liftmq.broker.leases import Leases
from liftmq.broker.pops import Pops
from liftmq.budget import TurnBudget
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.leases import Ask, Received
from liftmq.protocol.names import RETRY_PREFIX
from liftmq.store.queues import Queue

MAX_HELD: Final = 100_000
# Even a receive that asked for no wait gives the disk this long to bring its messages.
_DISK_WAIT: Final = 1000


class Receiver(Protocol):
    """Where a front wants the answer to a held receive."""

    def is_abandoned(self) -> bool: ...

    def can_be_answered(self) -> bool:
        """False while the consumer has not read what it was already sent."""

    def answer(self, outcome: Received | Refusal) -> None:
        """Called once, unless it is abandoned. Leases are not yet stable in the log."""


class _Held:
    def __init__(self, ask: Ask, wanted: Filter, receiver: Receiver, now: int, is_cold: bool) -> None:
        self.ask = ask
        self.wanted = wanted
        self.receiver = receiver
        self.asked_deadline = now + min(ask.wait, MAX_HOLD)
        self.deadline = max(self.asked_deadline, now + _DISK_WAIT) if is_cold else self.asked_deadline


# What one of these finds nothing for, the others find nothing for either.
_Kind = tuple[int, bool]
_Room = dict[_Kind, dict[_Held, None]]


class PopWaits:
    def __init__(self, pops: Pops, leases: Leases, clock: Clock, budget: TurnBudget) -> None:
        self.held_count = 0
        self._pops = pops
        self._leases = leases
        self._clock = clock
        self._budget = budget
        self._rooms: dict[str, dict[str, _Room]] = {}  # By topic and group.
        self._topics_of: dict[str, set[str]] = {}  # By group.
        self._woken: dict[tuple[str, str], None] = {}
        self._blocked: dict[tuple[str, str], None] = {}
        self._filter_users: Counter[Filter] = Counter()
        self._filters_size = 0

    def receive(self, ask: Ask, receiver: Receiver) -> Received | None:
        """None means that it is held, for `ask.wait` or for the disk, and that `receiver` gets the answer."""
        wanted = self._pops.filter_of(ask)
        received, has_unexamined, is_cold = self._pops.look(ask, wanted)
        if received.deliveries or received.has_more or (ask.wait <= 0 and not is_cold):
            return received
        size = 0 if wanted in self._filter_users else wanted.size
        if self.held_count >= MAX_HELD or self._filters_size + size > MAX_HELD_FILTERS_SIZE:
            raise Refusal(Status.FLOW_CONTROL, "the broker has no room for more receives that wait")
        self._filters_size += size
        self._filter_users[wanted] += 1
        self.held_count += 1
        ask = msgspec.structs.replace(ask, expression="")  # `wanted` is shared, and this text would not be.
        held = _Held(ask, wanted, receiver, self._clock.monotonic(), is_cold)
        room = self._rooms.setdefault(ask.topic, {}).setdefault(ask.group, {})
        room.setdefault((ask.queue_id, ask.with_retry_topic), {})[held] = None
        self._topics_of.setdefault(ask.group, set()).add(ask.topic)
        if has_unexamined:
            self.wake_group(ask.group, ask.topic)
            self._budget.ask_for_turn()
        return None

    def _release(self, held: _Held) -> None:
        ask = held.ask
        self.held_count -= 1
        self._filter_users[held.wanted] -= 1
        if self._filter_users[held.wanted] == 0:
            del self._filter_users[held.wanted]
            self._filters_size -= held.wanted.size
        rooms, kind = self._rooms[ask.topic], (ask.queue_id, ask.with_retry_topic)
        room = rooms[ask.group]
        del room[kind][held]
        if not room[kind]:
            del room[kind]
        if not room:
            del rooms[ask.group]
            self._topics_of[ask.group].remove(ask.topic)
            if not self._topics_of[ask.group]:
                del self._topics_of[ask.group]
        if not rooms:
            del self._rooms[ask.topic]

    def wake(self, queue: Queue) -> None:
        if self.held_count > 0:
            self.wake_topic(queue.topic)

    def wake_topic(self, topic: str) -> None:
        for group in self._rooms.get(topic, ()):
            self.wake_group(group, topic)
        if topic.startswith(RETRY_PREFIX):
            group = topic.removeprefix(RETRY_PREFIX)
            for each in self._topics_of.get(group, ()):
                self.wake_group(group, each)

    def wake_group(self, group: str, topic: str) -> None:
        if group in self._rooms.get(topic, ()):
            self._woken[group, topic] = None

    def answer_woken(self) -> bool:
        """True if it looked at any, which may have added to the log."""
        if not self._woken:
            return False
        for group, topic in list(self._woken):
            if self._budget.is_spent():
                break
            del self._woken[group, topic]
            for waiting in list(self._rooms.get(topic, {}).get(group, {}).values()):
                if self._serve(waiting):
                    self._woken[group, topic] = None
        if self._woken:
            self._budget.ask_for_turn()
        return True

    def _serve(self, waiting: dict[_Held, None]) -> bool:
        """In order of arrival, until one finds nothing. True if there is more to do."""
        for held in list(waiting):
            if held.receiver.is_abandoned():
                self._release(held)
                continue
            if not held.receiver.can_be_answered():
                self._blocked[held.ask.group, held.ask.topic] = None
                continue
            outcome: Received | Refusal
            try:
                outcome, has_unexamined, is_cold = self._pops.look(held.ask, held.wanted)
                may_wait = is_cold or self._clock.monotonic() < held.asked_deadline
                if not outcome.deliveries and not outcome.has_more and may_wait:
                    return has_unexamined
            except Refusal as refusal:
                outcome = refusal
            except OSError as error:
                outcome = Refusal(Status.SYSTEM_ERROR, f"cannot read the store: {error}")
            self._release(held)
            held.receiver.answer(outcome)
            if self._budget.is_spent():
                return True
        return False

    def wake_due(self) -> None:
        now = self._clock.now()
        blocked, self._blocked = self._blocked, {}
        for topic, rooms in self._rooms.items():
            for group in rooms:
                desk = self._leases.desk(group, topic)
                if desk is not None and desk.next_expiry <= now:
                    desk.collect(now)
                    self.wake_group(group, topic)
                elif (group, topic) in blocked:
                    self.wake_group(group, topic)

    def end_expired(self) -> None:
        now = self._clock.monotonic()
        rooms = [room for by_group in self._rooms.values() for room in by_group.values()]
        for held in [held for room in rooms for waiting in room.values() for held in waiting]:
            if held.receiver.is_abandoned():
                self._release(held)
            elif held.deadline <= now:
                self._release(held)
                held.receiver.answer(Received([]))
