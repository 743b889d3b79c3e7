"""Receives that wait: for a new message, for a lease to run out, or for a message group to move on."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Final, Protocol

import msgspec

from liftmq.broker.consume.held_pulls import MAX_HELD_FILTERS_SIZE, MAX_HOLD_MS
from liftmq.broker.consume.pop.pops import Pops, Scan
from liftmq.broker.consume.pop.state import PopState
from liftmq.broker.filter.filters import Filter
from liftmq.budget import TurnBudget
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import PopRequest, PopResult
from liftmq.protocol.names import RETRY_PREFIX
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_HELD: Final = 100_000
# Even a receive that asked for no wait gives the disk this long to bring its messages.
_DISK_WAIT_MS: Final = 1000
# And it takes this long to look through its queues, which is within the 3 s that clients give a request.
_SCAN_WAIT_MS: Final = 2500
_DEADLINE_GRAIN_MS: Final = 10
_STEP: Final = 1024  # Receives, rooms or looks that one call goes through at most.


class Receiver(Protocol):
    """Where a front wants the answer to a held receive."""

    def is_abandoned(self) -> bool: ...

    def can_be_answered(self) -> bool:
        """False while the consumer has not read what it was already sent."""

    def answer(self, outcome: PopResult | Refusal) -> None:
        """Called once, unless it is abandoned. Leases are not yet stable in the log."""


_Line = OrderedDict["_Held", None]


class _Room:
    """A group's held receives in one topic."""

    def __init__(self) -> None:
        self.count = 0
        self.scanning: _Line = OrderedDict()  # Those that have yet to look through their queues once.
        # The others. What one of a kind finds nothing for, the rest find nothing for either.
        self.kinds: dict[tuple[int, bool], _Line] = {}


class _Held:
    __slots__ = ("arrived", "ask", "ends_at", "is_scanning", "line", "receiver", "room", "scan", "wanted")

    def __init__(self, ask: PopRequest, wanted: Filter, receiver: Receiver, room: _Room, now: int) -> None:
        self.ask = ask
        self.wanted = wanted
        self.receiver = receiver
        self.room = room
        self.arrived = now
        self.scan = Scan()
        self.is_scanning = False
        self.line: _Line | None = None
        self.ends_at = 0  # In grains.


class _Usage:
    """What held receives take of the bounds. Those that share a filter count it once."""

    def __init__(self) -> None:
        self.count = 0
        self._filter_users: Counter[Filter] = Counter()
        self._filters_size = 0

    def has_room(self, wanted: Filter, share: int) -> bool:
        size = self._filters_size + (0 if wanted in self._filter_users else wanted.size)
        return self.count * share < MAX_HELD and size * share <= MAX_HELD_FILTERS_SIZE

    def add(self, wanted: Filter) -> None:
        self.count += 1
        if wanted not in self._filter_users:
            self._filters_size += wanted.size
        self._filter_users[wanted] += 1

    def remove(self, wanted: Filter) -> None:
        self.count -= 1
        self._filter_users[wanted] -= 1
        if self._filter_users[wanted] == 0:
            del self._filter_users[wanted]
            self._filters_size -= wanted.size


class HeldPops:
    """Owns the held receives, each of which is in one line until it is answered or abandoned.

    A wake-up only starts a task. Tasks take steps in rotation while the turn has time, so a group with many
    receives or a costly filter holds up no other.
    """

    def __init__(self, pops: Pops, leases: PopState, clock: Clock, budget: TurnBudget) -> None:
        self._pops = pops
        self._leases = leases
        self._clock = clock
        self._budget = budget
        self._rooms: dict[str, dict[str, _Room]] = {}  # By topic and group.
        self._topics_of: dict[str, set[str]] = {}  # By group.
        self._usage = _Usage()
        self._usage_of: dict[str, _Usage] = {}  # By group.
        self._blocked: _Line = OrderedDict()
        self._ending: dict[int, _Line] = {}  # By `ends_at`.
        self._all: _Line = OrderedDict()  # The one checked longest ago for abandonment is first.
        # By group and topic. The task with no group wakes the topic's rooms.
        self._tasks: OrderedDict[tuple[str, str], Iterator[None]] = OrderedDict()
        self._woken: set[tuple[str, str]] = set()  # Since their tasks last began.

    @property
    def held_count(self) -> int:
        return self._usage.count

    def receive(self, ask: PopRequest, receiver: Receiver) -> PopResult | None:
        """None means that it is held, and that `receiver` gets the answer."""
        wanted, scan = self._pops.filter_of(ask), Scan()
        received, is_unfinished, is_cold = self._pops.look(ask, wanted, scan)
        if (
            received.deliveries
            or received.has_more
            or (ask.wait_ms <= 0 and not is_cold and not is_unfinished)
        ):
            return received
        held = self._hold(ask, wanted, receiver)
        held.is_scanning = is_unfinished
        self._queue_up(held)
        self._set_deadline(held, _SCAN_WAIT_MS if is_unfinished else _DISK_WAIT_MS if is_cold else 0)
        if is_unfinished:
            held.scan = scan
            self.wake_group(ask.group, ask.topic)
            self._budget.ask_for_turn()
        return None

    def _hold(self, ask: PopRequest, wanted: Filter, receiver: Receiver) -> _Held:
        own = self._usage_of.get(ask.group) or _Usage()
        if not self._usage.has_room(wanted, 1) or not own.has_room(wanted, 2):
            raise Refusal(
                Status.FLOW_CONTROL,
                "the broker has no room for more receives that wait, of which one group may have half",
            )
        self._usage.add(wanted)
        own.add(wanted)
        self._usage_of[ask.group] = own
        rooms = self._rooms.setdefault(ask.topic, {})
        room = rooms[ask.group] = rooms.get(ask.group) or _Room()
        room.count += 1
        self._topics_of.setdefault(ask.group, set()).add(ask.topic)
        ask = msgspec.structs.replace(ask, expression="")  # `wanted` is shared, and this text would not be.
        held = _Held(ask, wanted, receiver, room, self._clock.monotonic_ms())
        self._all[held] = None
        return held

    def _queue_up(self, held: _Held) -> None:
        self._leave_line(held)
        room, kind = held.room, (held.ask.queue_id, held.ask.with_retry_topic)
        held.line = room.scanning if held.is_scanning else room.kinds.setdefault(kind, OrderedDict())
        held.line[held] = None

    def _leave_line(self, held: _Held) -> None:
        line, kind = held.line, (held.ask.queue_id, held.ask.with_retry_topic)
        if line is not None:
            del line[held]
            if not line and held.room.kinds.get(kind) is line:
                del held.room.kinds[kind]

    def _set_deadline(self, held: _Held, at_least_ms: int) -> None:
        self._clear_deadline(held)
        deadline = held.arrived + min(max(held.ask.wait_ms, at_least_ms), MAX_HOLD_MS)
        held.ends_at = -(-deadline // _DEADLINE_GRAIN_MS)
        self._ending.setdefault(held.ends_at, OrderedDict())[held] = None

    def _clear_deadline(self, held: _Held) -> None:
        ending = self._ending.get(held.ends_at)
        if ending is not None and held in ending:
            del ending[held]
            if not ending:
                del self._ending[held.ends_at]

    def _release(self, held: _Held) -> None:
        group, topic = held.ask.group, held.ask.topic
        self._leave_line(held)
        self._clear_deadline(held)
        del self._all[held]
        self._usage.remove(held.wanted)
        self._usage_of[group].remove(held.wanted)
        held.room.count -= 1
        if held.room.count == 0:
            del self._rooms[topic][group]
            if not self._rooms[topic]:
                del self._rooms[topic]
            self._topics_of[group].remove(topic)
            if not self._topics_of[group]:
                del self._topics_of[group], self._usage_of[group]

    def _answer(self, held: _Held, outcome: PopResult | Refusal) -> None:
        self._release(held)
        if not held.receiver.is_abandoned():
            held.receiver.answer(outcome)

    def wake(self, queue: ConsumeQueue) -> None:
        if self._rooms:
            self.wake_topic(queue.topic)

    def wake_topic(self, topic: str) -> None:
        if topic in self._rooms or topic.startswith(RETRY_PREFIX):
            self._start("", topic, self._wake_rooms)

    def wake_group(self, group: str, topic: str) -> None:
        if group in self._rooms.get(topic, ()):
            self._start(group, topic, self._serve_room)

    def _start(self, group: str, topic: str, work: Callable[[str, str], Iterator[None]]) -> None:
        key = (group, topic)
        self._woken.add(key)
        if key not in self._tasks:
            self._tasks[key] = self._while_woken(key, work)

    def _while_woken(
        self, key: tuple[str, str], work: Callable[[str, str], Iterator[None]]
    ) -> Iterator[None]:
        try:
            while key in self._woken:
                self._woken.remove(key)
                yield from work(*key)
        finally:
            del self._tasks[key]

    def answer_woken(self) -> bool:
        """True if it looked at any, which may have added to the log."""
        if not self._tasks:
            return False
        for _ in range(_STEP):
            key = next(iter(self._tasks))
            self._tasks.move_to_end(key)
            next(self._tasks[key], None)
            if not self._tasks:
                return True
            if self._budget.is_spent():
                break
        self._budget.ask_for_turn()
        return True

    def _wake_rooms(self, _: str, topic: str) -> Iterator[None]:
        for done, group in enumerate(list(self._rooms.get(topic, ())), 1):
            self.wake_group(group, topic)
            if done % _STEP == 0:
                yield
        if topic.startswith(RETRY_PREFIX):
            owner = topic.removeprefix(RETRY_PREFIX)
            for done, each in enumerate(list(self._topics_of.get(owner, ())), 1):
                self.wake_group(owner, each)
                if done % _STEP == 0:
                    yield

    def _serve_room(self, group: str, topic: str) -> Iterator[None]:
        """Each line in order of arrival, until one of it finds nothing."""
        room = self._rooms.get(topic, {}).get(group)
        for line in [] if room is None else [room.scanning, *room.kinds.values()]:
            goes_on = True
            while goes_on and line:
                goes_on = self._serve(next(iter(line)))
                yield

    def _serve(self, held: _Held) -> bool:
        """False if it found nothing, and stays first in its line."""
        if held.receiver.is_abandoned():
            self._release(held)
            return True
        if not held.receiver.can_be_answered():
            self._leave_line(held)
            held.line, held.scan = self._blocked, Scan()
            self._blocked[held] = None
            return True
        outcome: PopResult | Refusal
        try:
            outcome, is_unfinished, is_cold = self._pops.look(held.ask, held.wanted, held.scan)
            if not outcome.deliveries and not outcome.has_more:
                if is_unfinished:
                    return True
                if is_cold or self._clock.monotonic_ms() < held.arrived + held.ask.wait_ms:
                    return self._go_on_waiting(held, is_cold)
        except Refusal as refusal:
            outcome = refusal
        except OSError as error:
            outcome = Refusal(Status.SYSTEM_ERROR, f"cannot read the store: {error}")
        self._answer(held, outcome)
        return True

    def _go_on_waiting(self, held: _Held, is_cold: bool) -> bool:
        if not held.is_scanning:
            return False
        held.is_scanning = False
        self._queue_up(held)
        if not is_cold:
            self._set_deadline(held, 0)
        self.wake_group(held.ask.group, held.ask.topic)  # For what came into a queue that it had passed.
        return True

    def wake_due(self) -> bool:
        """Where leases have run out, and where consumers have read their replies. True if there is more."""
        for held in _rotate(self._blocked):
            if held.receiver.can_be_answered():
                self._queue_up(held)
                self.wake_group(held.ask.group, held.ask.topic)
        has_more = self._pops.tidy()
        freed = self._leases.expiries.freed
        for _ in range(min(len(freed), _STEP)):
            pop_topic = freed.popitem()[0]
            self.wake_group(pop_topic.group, pop_topic.topic)
        return has_more or len(freed) > 0

    def end_expired(self) -> bool:
        """True if there are more."""
        now, quota = self._clock.monotonic_ms() // _DEADLINE_GRAIN_MS, _STEP
        for ends_at in sorted([each for each in self._ending if each <= now]):
            while ends_at in self._ending:
                held = next(iter(self._ending[ends_at]))
                self._answer(held, _timed_out(held))
                quota -= 1
                if quota == 0 or self._budget.is_spent():
                    return True
        for held in _rotate(self._all):
            if held.receiver.is_abandoned():
                self._release(held)
        return False


def _rotate(line: _Line) -> Iterator[_Held]:
    """The first few, each of which goes to the end."""
    for _ in range(min(len(line), _STEP)):
        held = next(iter(line))
        line.move_to_end(held)
        yield held


def _timed_out(held: _Held) -> PopResult | Refusal:
    """To a consumer that does not wait, no message would mean that there is none."""
    if held.ask.wait_ms <= 0 or (held.is_scanning and held.ask.wait_ms < _SCAN_WAIT_MS):
        return Refusal(Status.SYSTEM_BUSY, "the broker is still looking through the queues: ask again")
    return PopResult([])
