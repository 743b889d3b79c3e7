"""Long polling: a pull or a pop that finds nothing is held, and answered when there is something for it.

Whatever may give a held request something to find, such as a send passing the high watermark, only leaves a
note in `Wakeups`. At the end of the turn, within its time budget, each request that the note concerns is

    tried again and answered,   if it now finds something;
    left waiting,               if it does not. At its deadline it is answered, usually with nothing;
    blocked for a while,        if its client has not read what it was already sent;
    dropped,                    if its client has gone.

`LongPolling` keeps the bounds, the deadlines and the blocked requests. Only who is tried again differs:

- `HeldPulls` tries every pull of the queue, since each reads from its own position.
- `HeldPops` tries a group's pops in turn until one finds nothing, since they compete for the same messages.

The proxy builds on this: it waits for a topic by having a probe held here, on each of the topic's brokers.
"""

import itertools
from collections.abc import Iterator
from typing import Final, Generic, TypeVar

from liftmq.broker.filter.filters import Filter
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_HOLD_MS: Final = 60_000
# In characters, each of which takes some 50 bytes as a filter. Not final, so that tests can lower it.
MAX_HELD_FILTERS_SIZE = 4 * 1024 * 1024
STEP: Final = 1024  # Held requests that one call may expire, or try again.
_SLOT_MS: Final = 10  # Deadlines are rounded up to this, so that many requests share one.
ALL_GROUPS: Final = ""

R = TypeVar("R")


class HoldUsage:
    """What some held requests take of the bounds. Those that share a filter count it once."""

    def __init__(self) -> None:
        self.count = 0
        self._filter_users: dict[Filter, int] = {}
        self._filters_size = 0

    def has_room(self, wanted: Filter, max_held: int, parts: int = 1) -> bool:
        """Whether one more fits within the bounds, or with `parts` at 2, within half of them."""
        size = self._filters_size + (0 if wanted in self._filter_users else wanted.size)
        return self.count * parts < max_held and size * parts <= MAX_HELD_FILTERS_SIZE

    def add(self, wanted: Filter) -> None:
        self.count += 1
        if wanted.size > 0:
            if wanted not in self._filter_users:
                self._filters_size += wanted.size
            self._filter_users[wanted] = self._filter_users.get(wanted, 0) + 1

    def remove(self, wanted: Filter) -> None:
        self.count -= 1
        if wanted.size > 0:
            self._filter_users[wanted] -= 1
            if self._filter_users[wanted] == 0:
                del self._filter_users[wanted]
                self._filters_size -= wanted.size


class Wakeups:
    """Notes of where held requests may now find something. `HeldPulls` and `HeldPops` take them away.

    It depends on nothing, so the store and all else that wakes requests can be given it when they are made.
    """

    def __init__(self) -> None:
        self.held_pulls = HoldUsage()
        self.held_pops = HoldUsage()
        self.for_pulls: dict[ConsumeQueue, None] = {}
        self.for_pops: dict[tuple[str, str], None] = {}  # Groups and topics.

    def wake_queue(self, queue: ConsumeQueue) -> None:
        if self.held_pulls.count > 0:
            self.for_pulls[queue] = None
        self.wake_pops(queue.topic)

    def wake_pops(self, topic: str, group: str = ALL_GROUPS) -> None:
        if self.held_pops.count > 0:
            self.for_pops[group, topic] = None


class LongPolling(Generic[R]):
    """Owns the held requests of one kind, from `hold` to `release`.

    Its user releases each request exactly once: just before it answers it, or on finding it abandoned.
    """

    def __init__(self, usage: HoldUsage) -> None:
        self.usage = usage
        self._slot_of: dict[R, int] = {}  # Every held request, with its deadline in units of `_SLOT_MS`.
        self._by_slot: dict[int, dict[R, None]] = {}  # Those that `expired` has yet to give.
        self._blocked: dict[R, None] = {}
        self._unswept: list[R] = []

    def hold(self, request: R, wanted: Filter, arrived_ms: int, wait_ms: int) -> int:
        """Returns its deadline. The caller has checked that `usage` has room."""
        self.usage.add(wanted)
        return self._schedule(request, arrived_ms + min(wait_ms, MAX_HOLD_MS))

    def change_wait(self, request: R, since_ms: int, wait_ms: int) -> None:
        self._unschedule(request)
        self._schedule(request, since_ms + min(wait_ms, MAX_HOLD_MS))

    def release(self, request: R, wanted: Filter) -> None:
        self.usage.remove(wanted)
        self._unschedule(request)
        self._blocked.pop(request, None)

    def _schedule(self, request: R, deadline_ms: int) -> int:
        slot = self._slot_of[request] = (deadline_ms + _SLOT_MS - 1) // _SLOT_MS
        requests = self._by_slot.get(slot)
        if requests is None:
            requests = self._by_slot[slot] = {}
        requests[request] = None
        return deadline_ms

    def _unschedule(self, request: R) -> None:
        slot = self._slot_of.pop(request)
        requests = self._by_slot.get(slot)
        if requests is not None:
            requests.pop(request, None)
            if len(requests) == 0:
                del self._by_slot[slot]

    def expired(self, now_ms: int) -> Iterator[R]:
        """Gives each request whose deadline has passed, once. It stays held, and the caller may stop."""
        for slot in sorted([each for each in self._by_slot if each * _SLOT_MS <= now_ms]):
            while self._by_slot.get(slot):
                yield self._by_slot[slot].popitem()[0]

    def block(self, request: R) -> None:
        """Set aside a request whose client has not read what it was already sent."""
        self._blocked[request] = None

    def take_blocked(self, limit: int) -> list[R]:
        """Those that have been blocked longest. The caller tries each again, or blocks it again."""
        taken = list(itertools.islice(self._blocked, limit))
        for request in taken:
            del self._blocked[request]
        return taken

    def sweep(self, limit: int) -> list[R]:
        """The next few in a round of all held requests, to be checked for a client that has gone."""
        if not self.is_sweeping:
            self._unswept = list(self._slot_of)
        taken = [self._unswept.pop() for _ in range(min(limit, len(self._unswept)))]
        return [request for request in taken if request in self._slot_of]

    @property
    def is_sweeping(self) -> bool:
        return len(self._unswept) > 0


def refusal_for(error: Refusal | OSError) -> Refusal:
    """The answer to a request that failed in a later turn, where no handler is there to catch the error."""
    if isinstance(error, Refusal):
        return error
    return Refusal(Status.SYSTEM_ERROR, f"cannot read the store: {error}")
