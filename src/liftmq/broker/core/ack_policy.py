"""What may be said, and when, to a client whose request has appended to the log."""

from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.core.ack_waits import AckWaits
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.store.store import END_OF_TIME, Store

UNDECIDED: Final = -1

# Told a status and, unless that is success, why.
OnDecided = Callable[[int, str], None]

_REMARKS: Final[dict[int, str]] = {
    Status.SUCCESS: "",
    Status.FLUSH_DISK_TIMEOUT: "the disk did not sync it in time (syncFlushTimeout)",
    Status.SLAVE_NOT_AVAILABLE: "only the master has it, because no slave is keeping up",
    Status.FLUSH_SLAVE_TIMEOUT: "no slave confirmed it in time (slaveTimeout)",
    Status.SYSTEM_ERROR: "the replicas did not confirm it in time",
}


class AckPolicy:
    def __init__(self, store: Store, clock: Clock, timeout: int) -> None:
        # A synchronous master that goes on alone gives `shortfall` for the messages after `copied`.
        self.copied_offset: int = END_OF_TIME
        self.uncopied_status: int = Status.SLAVE_NOT_AVAILABLE
        # For what replicas have left unconfirmed. Where a failover could take that back, it is an error.
        self.replica_timeout_status: int = Status.FLUSH_SLAVE_TIMEOUT
        self.store = store
        self.waits = AckWaits()
        self._turn_ended = 0
        self._clock = clock
        self._timeout = timeout
        self._waiting: deque[tuple[int, int, bool, OnDecided]] = deque()

    def success_offset(self) -> int:
        """Whatever ends at or before this offset is a success."""
        return min(self.store.high_watermark, self.copied_offset)

    def progress(self) -> int:
        """Changes whenever something other than time may have decided a verdict."""
        return -1 if self.store.failure() is not None else self.store.high_watermark

    def ack_status(self, log_end: int, since: int, is_send: bool) -> int:
        """The status for a request that was made at `since` and left the log at `log_end`, or UNDECIDED."""
        store = self.store
        if log_end <= store.high_watermark:
            return self.uncopied_status if is_send and log_end > self.copied_offset else Status.SUCCESS
        if store.failure() is not None:
            return Status.SYSTEM_ERROR
        if self._clock.monotonic_ms() - since <= self._timeout:
            return UNDECIDED
        is_receipt = self.replica_timeout_status != Status.SYSTEM_ERROR
        return (
            Status.FLUSH_DISK_TIMEOUT
            if is_receipt and log_end > store.watermarks.durable_offset
            else self.replica_timeout_status
        )

    def remark(self, status: int) -> str:
        failure = self.store.failure() if status == Status.SYSTEM_ERROR else None
        return failure or _REMARKS[status]

    def when_decided(self, done: OnDecided, is_send: bool = False) -> None:
        """Call `done` at the end of a turn, once all that is appended so far has its verdict.

        The caller bounds how many of its requests wait.
        """
        self._waiting.append((self.store.log.end, self._clock.monotonic_ms(), is_send, done))
        self.store.budget.ask_for_turn()

    def note_answered(self, since: int, count: int) -> None:
        """Of requests that were made at `since`, and are answered in this turn."""
        self.waits.add(self._turn_ended - since, count)

    def answer_decided(self) -> None:
        self._turn_ended = self._clock.monotonic_ms()
        while len(self._waiting) > 0:
            log_end, since, is_send, done = self._waiting[0]
            status = self.ack_status(log_end, since, is_send)
            if status == UNDECIDED:
                return
            self._waiting.popleft()
            self.note_answered(since, 1)
            done(status, self.remark(status))
