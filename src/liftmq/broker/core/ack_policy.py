"""Decides when a write is acknowledged, and with which status. `broker.turn` has the path that leads here."""

from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.core.ack_waits import AckWaits
from liftmq.clock import Clock
from liftmq.protocol.codes import Status
from liftmq.store.store import END_OF_TIME, Store

UNDECIDED: Final = -1

# Called with the status and, unless that is success, a remark that says why.
OnDecided = Callable[[int, str], None]

_REMARKS: Final[dict[int, str]] = {
    Status.SUCCESS: "",
    Status.FLUSH_DISK_TIMEOUT: "the disk did not sync it in time (syncFlushTimeout)",
    Status.SLAVE_NOT_AVAILABLE: "only the master has it, because no slave is keeping up",
    Status.FLUSH_SLAVE_TIMEOUT: "no slave replicated it in time (slaveTimeout, syncFlushTimeout)",
    Status.SYSTEM_ERROR: "it was not synced and replicated in time (syncFlushTimeout)",
}


class AckPolicy:
    """The one rule for answering a request that appended to the log, by Remoting or by gRPC.

    A request is marked with where it left the log's end. Its status is the first of these that applies:

        the high watermark has reached the mark    SUCCESS, or `uncopied_status` for a send that no slave has
        the log cannot be written or synced        SYSTEM_ERROR
        syncFlushTimeout has not passed            UNDECIDED: it goes on waiting
        failover is on                             SYSTEM_ERROR
        the mark is past the durable offset        FLUSH_DISK_TIMEOUT
        otherwise                                  FLUSH_SLAVE_TIMEOUT

    No status here means "not stored": the record has been appended, and may yet become safe and be delivered.
    """

    def __init__(self, store: Store, clock: Clock, timeout_ms: int) -> None:
        # The master's side of replication sets these three. A SYNC_MASTER whose slaves fall behind stops
        # waiting for them, and answers the sends that end after `copied_offset` with `uncopied_status`.
        self.copied_offset: int = END_OF_TIME
        self.uncopied_status: int = Status.SLAVE_NOT_AVAILABLE
        # For a write that the slaves did not copy in time. It is an error if a failover could drop the write.
        self.replica_timeout_status: int = Status.FLUSH_SLAVE_TIMEOUT
        self.store = store
        self.waits = AckWaits()
        self._turn_ended_ms = 0
        self._clock = clock
        self._timeout_ms = timeout_ms
        # The arguments of `ack_status`, the number of requests, and whom to tell.
        self._waiting: deque[tuple[int, int, bool, int, OnDecided]] = deque()

    def success_offset(self) -> int:
        """Whatever ends at or before this offset is a success."""
        return min(self.store.high_watermark, self.copied_offset)

    def progress(self) -> int:
        """Changes whenever something other than time may have decided a waiting write."""
        return -1 if self.store.failure() is not None else self.store.high_watermark

    def ack_status(self, log_end: int, since_ms: int, is_send: bool) -> int:
        """For a request that was made at `since_ms` and left the log at `log_end`. It may be UNDECIDED."""
        store = self.store
        if log_end <= store.high_watermark:
            return self.uncopied_status if is_send and log_end > self.copied_offset else Status.SUCCESS
        if store.failure() is not None:
            return Status.SYSTEM_ERROR
        if self._clock.monotonic_ms() - since_ms <= self._timeout_ms:
            return UNDECIDED
        is_failover = self.replica_timeout_status == Status.SYSTEM_ERROR
        if not is_failover and log_end > store.watermarks.durable_offset:
            return Status.FLUSH_DISK_TIMEOUT
        return self.replica_timeout_status

    def remark(self, status: int) -> str:
        failure = self.store.failure() if status == Status.SYSTEM_ERROR else None
        return failure or _REMARKS[status]

    def when_decided(self, done: OnDecided, is_send: bool = False, count: int = 1) -> None:
        """Call `done` at the end of a turn, once all that is appended so far has its status.

        It stands for `count` requests. The caller bounds how many of its requests wait.
        """
        self._waiting.append((self.store.log.end, self._clock.monotonic_ms(), is_send, count, done))
        self.store.budget.ask_for_turn()

    def note_answered(self, since_ms: int, count: int) -> None:
        """Count the wait of requests that were made at `since_ms` and are answered in this turn."""
        self.waits.add(self._turn_ended_ms - since_ms, count)

    def answer_decided(self) -> None:
        """Call back those of `when_decided` that have their status, in the order in which they asked."""
        self._turn_ended_ms = self._clock.monotonic_ms()
        while len(self._waiting) > 0:
            log_end, since_ms, is_send, count, done = self._waiting[0]
            status = self.ack_status(log_end, since_ms, is_send)
            if status == UNDECIDED:
                return
            self._waiting.popleft()
            self.note_answered(since_ms, count)
            done(status, self.remark(status))
