"""What may be said, and when, to a client whose request has appended to the log."""

from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.waits import Waits
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.store.store import END_OF_TIME, Store

UNDECIDED: Final = -1

# Told a status and, unless that is success, why.
Settled = Callable[[int, str], None]

_REMARKS: Final[dict[int, str]] = {
    Status.SUCCESS: "",
    Status.FLUSH_DISK_TIMEOUT: "the disk did not sync it in time (syncFlushTimeout)",
    Status.SLAVE_NOT_AVAILABLE: "only the master has it, because no slave is keeping up",
    Status.FLUSH_SLAVE_TIMEOUT: "no slave confirmed it in time (slaveTimeout)",
    Status.SYSTEM_ERROR: "the replicas did not confirm it in time",
}


class Assurance:
    def __init__(self, store: Store, clock: Clock, timeout: int) -> None:
        # A synchronous master that goes on alone gives `shortfall` for the messages after `copied`.
        self.copied: int = END_OF_TIME
        self.shortfall: int = Status.SLAVE_NOT_AVAILABLE
        # For what replicas have left unconfirmed. Where a failover could take that back, it is an error.
        self.unconfirmed: int = Status.FLUSH_SLAVE_TIMEOUT
        self.store = store
        self.waits = Waits()
        self._turn_ended = 0
        self._clock = clock
        self._timeout = timeout
        self._waiting: deque[tuple[int, int, bool, Settled]] = deque()

    def safe_end(self) -> int:
        """Whatever ends at or before this offset is a success."""
        return min(self.store.stable, self.copied)

    def progress(self) -> int:
        """Changes whenever something other than time may have decided a verdict."""
        return -1 if self.store.failure() is not None else self.store.stable

    def verdict(self, log_end: int, since: int, is_send: bool) -> int:
        """The status for a request that was made at `since` and left the log at `log_end`, or UNDECIDED."""
        store = self.store
        if log_end <= store.stable:
            return self.shortfall if is_send and log_end > self.copied else Status.SUCCESS
        if store.failure() is not None:
            return Status.SYSTEM_ERROR
        if self._clock.monotonic() - since <= self._timeout:
            return UNDECIDED
        is_receipt = self.unconfirmed != Status.SYSTEM_ERROR
        return Status.FLUSH_DISK_TIMEOUT if is_receipt and log_end > store.durable else self.unconfirmed

    def remark(self, status: int) -> str:
        failure = self.store.failure() if status == Status.SYSTEM_ERROR else None
        return failure or _REMARKS[status]

    def when_settled(self, done: Settled, is_send: bool = False) -> None:
        """Call `done` at the end of a turn, once all that is appended so far has its verdict.

        The caller bounds how many of its requests wait.
        """
        self._waiting.append((self.store.log.end, self._clock.monotonic(), is_send, done))
        self.store.budget.ask_for_turn()

    def note_answered(self, since: int, count: int) -> None:
        """Of requests that were made at `since`, and are answered in this turn."""
        self.waits.add(self._turn_ended - since, count)

    def settle(self) -> None:
        self._turn_ended = self._clock.monotonic()
        while len(self._waiting) > 0:
            log_end, since, is_send, done = self._waiting[0]
            status = self.verdict(log_end, since, is_send)
            if status == UNDECIDED:
                return
            self._waiting.popleft()
            self.note_answered(since, 1)
            done(status, self.remark(status))
