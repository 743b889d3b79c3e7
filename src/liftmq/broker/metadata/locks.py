"""Queue locks, with which an orderly consumer keeps a queue to itself while the group rebalances."""

from collections import OrderedDict
from dataclasses import dataclass

from liftmq.broker.core.journal import Journal, LockSet
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue

# Clients renew every 20 s, and trust a lock for 30 s.
LOCK_LIFETIME_MS = 60_000
MAX_LOCKS = 1_000_000
# How long after an unlock the same client's request for that queue is taken for a late renewal.
# Clients take queues one at a time, so a request for several can only be a renewal.
LATE_RENEWAL_MS = 1000
LATE_BATCH_RENEWAL_MS = 10_000
_MAX_UNLOCKED = 100_000
_LOCKS_PER_STEP = 1000


@dataclass(slots=True, eq=False)
class _Lock:
    group: str
    topic: str
    queue_id: int
    client_id: str
    expires_ms: int

    def change(self) -> LockSet:
        return LockSet(self.group, self.topic, self.queue_id, self.client_id)


class QueueLocks:
    """Who holds each lock is journalled, so a restart cannot hand a queue out twice. Renewals are not."""

    def __init__(self, journal: Journal, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._topics: dict[str, dict[tuple[str, int], _Lock]] = {}  # By topic, and by group and queue id.
        # Each in order of expiry. The locks of a deleted topic stay in these until they are swept.
        self._all: OrderedDict[_Lock, None] = OrderedDict()
        self._of_group: dict[str, OrderedDict[_Lock, None]] = {}
        self._none_expires_before_ms = 0
        # Recent unlocks, by group, topic, queue id and client id.
        self._unlocked_ms: OrderedDict[tuple[str, str, int, str], int] = OrderedDict()

    def has_any(self, topic: str) -> bool:
        return bool(self._topics.get(topic))

    def acquire(self, group: str, client_id: str, queue: ConsumeQueue, is_one_of_many: bool = False) -> bool:
        """Take or renew a lock. False if another client holds it."""
        self._journal.require_writable()  # Even to renew: another master may be about to hand it out.
        now_ms = self._clock.monotonic_ms()
        lock = self._find(group, queue.topic, queue.queue_id)
        if lock is not None and lock.client_id == client_id:
            lock.expires_ms = now_ms + LOCK_LIFETIME_MS
            self._all.move_to_end(lock)
            self._of_group[group].move_to_end(lock)
            return True
        if lock is not None and not self._has_expired(lock, now_ms):
            return False
        # Java lists its queues on one thread while another gives one up. If that renewal were granted,
        # the client would hold a lock that it does not know of, and keep the next owner out for a minute.
        unlocked_ms = self._unlocked_ms.get((group, queue.topic, queue.queue_id, client_id))
        late_ms = LATE_BATCH_RENEWAL_MS if is_one_of_many else LATE_RENEWAL_MS
        if unlocked_ms is not None and now_ms - unlocked_ms < late_ms:
            return False
        if lock is None and len(self._all) >= MAX_LOCKS:
            raise Refusal(Status.ILLEGAL_OPERATION, f"a broker holds at most {MAX_LOCKS} queue locks")
        self._journal.record(LockSet(group, queue.topic, queue.queue_id, client_id))
        return True

    def release(self, group: str, client_id: str, topic: str, queue_id: int) -> None:
        lock = self._find(group, topic, queue_id)
        if lock is not None and lock.client_id == client_id:
            self._journal.record(LockSet(group, topic, queue_id, None))
            key = (group, topic, queue_id, client_id)
            self._unlocked_ms[key] = self._clock.monotonic_ms()
            self._unlocked_ms.move_to_end(key)
            if len(self._unlocked_ms) > _MAX_UNLOCKED:
                self._unlocked_ms.popitem(last=False)

    def is_any_held(self, group: str) -> bool:
        locks = self._of_group.get(group, OrderedDict())
        newest = next((lock for lock in reversed(locks) if self._is_kept(lock)), None)
        return newest is not None and not self._has_expired(newest, self._clock.monotonic_ms())

    def release_expired(self) -> bool:
        """Release some of the locks that were not renewed. True if there may be more."""
        now_ms = self._clock.monotonic_ms()
        expired: list[_Lock] = []
        for lock in self._all:
            if len(expired) == _LOCKS_PER_STEP or not self._has_expired(lock, now_ms):
                break
            expired.append(lock)
        kept = [lock for lock in expired if self._is_kept(lock)]
        self._journal.record(*[LockSet(lock.group, lock.topic, lock.queue_id, None) for lock in kept])
        for lock in expired:
            self._unlist(lock)
        return len(expired) == _LOCKS_PER_STEP

    def apply(self, change: LockSet) -> None:
        """After a restart a lock gets a whole new lifetime, since its last renewal is not known."""
        group, topic, queue_id = change.group, change.topic, change.queue_id
        locks = self._topics.setdefault(topic, {})
        if (old := locks.pop((group, queue_id), None)) is not None:
            self._unlist(old)
        if change.client_id is not None:
            expires_ms = self._clock.monotonic_ms() + LOCK_LIFETIME_MS
            lock = locks[group, queue_id] = _Lock(group, topic, queue_id, change.client_id, expires_ms)
            self._all[lock] = self._of_group.setdefault(group, OrderedDict())[lock] = None
        elif not locks:
            del self._topics[topic]
        # A slave sweeps nothing, so each change takes a few of a deleted topic's locks with it.
        for _ in range(2):
            if (oldest := next(iter(self._all), None)) is not None and not self._is_kept(oldest):
                self._unlist(oldest)

    def renew_all(self) -> None:
        """For a new master, which has not seen the renewals."""
        self._none_expires_before_ms = self._clock.monotonic_ms() + LOCK_LIFETIME_MS

    def drop_topic(self, topic: str) -> None:
        self._topics.pop(topic, None)

    def state_of(self, group: str, topic: str, queue_id: int) -> LockSet | None:
        lock = self._find(group, topic, queue_id)
        return None if lock is None else lock.change()

    def state(self) -> list[LockSet]:
        return [lock.change() for locks in self._topics.values() for lock in locks.values()]

    def _find(self, group: str, topic: str, queue_id: int) -> _Lock | None:
        locks = self._topics.get(topic)
        return None if locks is None else locks.get((group, queue_id))

    def _is_kept(self, lock: _Lock) -> bool:
        return self._find(lock.group, lock.topic, lock.queue_id) is lock

    def _has_expired(self, lock: _Lock, now_ms: int) -> bool:
        return max(lock.expires_ms, self._none_expires_before_ms) <= now_ms

    def _unlist(self, lock: _Lock) -> None:
        if lock in self._all:
            del self._all[lock], self._of_group[lock.group][lock]
            if not self._of_group[lock.group]:
                del self._of_group[lock.group]
