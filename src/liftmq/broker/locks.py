"""Queue locks for orderly consumers. Owners are in the log, so a restart cannot hand a queue out twice."""

from dataclasses import dataclass

from liftmq.broker.journal import Journal, LockSet
from liftmq.clock import Clock
from liftmq.store.queues import Queue

# Clients renew every 20 s, and trust a lock for 30 s.
LEASE = 60_000


@dataclass(slots=True)
class _Lock:
    client_id: str
    expires: int


class Locks:
    def __init__(self, journal: Journal, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._groups: dict[str, dict[tuple[str, int], _Lock]] = {}

    def acquire(self, group: str, client_id: str, queue: Queue) -> bool:
        """Take or renew a lock."""
        self._journal.require_writable()  # Even to renew: another master may be about to hand it out.
        now = self._clock.monotonic()
        lock = self._groups.get(group, {}).get((queue.topic, queue.queue_id))
        if lock is not None and lock.client_id == client_id:
            lock.expires = now + LEASE
        elif lock is not None and lock.expires > now:
            return False
        else:
            self._journal.record(LockSet(group, queue.topic, queue.queue_id, client_id))
        return True

    def release(self, group: str, client_id: str, topic: str, queue_id: int) -> None:
        lock = self._groups.get(group, {}).get((topic, queue_id))
        if lock is not None and lock.client_id == client_id:
            self._journal.record(LockSet(group, topic, queue_id, None))

    def is_any_held(self, group: str) -> bool:
        now = self._clock.monotonic()
        return any(lock.expires > now for lock in self._groups.get(group, {}).values())

    def release_expired(self) -> None:
        now = self._clock.monotonic()
        self._journal.record(
            *[
                LockSet(group, topic, queue_id, None)
                for group, locks in self._groups.items()
                for (topic, queue_id), lock in locks.items()
                if lock.expires <= now
            ]
        )

    def apply(self, change: LockSet) -> None:
        """After a restart a lock gets a whole new lease, since its last renewal is not known."""
        locks = self._groups.setdefault(change.group, {})
        if change.client_id is None:
            locks.pop((change.topic, change.queue_id), None)
            if not locks:
                del self._groups[change.group]
        else:
            locks[change.topic, change.queue_id] = _Lock(change.client_id, self._clock.monotonic() + LEASE)

    def renew_all(self) -> None:
        """For a new master, which has not seen the renewals."""
        for change in self.state():
            self.apply(change)

    def drop_topic(self, topic: str) -> None:
        for change in self.state():
            if change.topic == topic:
                self.apply(LockSet(change.group, topic, change.queue_id, None))

    def state_of(self, group: str, topic: str, queue_id: int) -> LockSet | None:
        lock = self._groups.get(group, {}).get((topic, queue_id))
        return None if lock is None else LockSet(group, topic, queue_id, lock.client_id)

    def state(self) -> list[LockSet]:
        return [
            LockSet(group, topic, queue_id, lock.client_id)
            for group, locks in self._groups.items()
            for (topic, queue_id), lock in locks.items()
        ]
