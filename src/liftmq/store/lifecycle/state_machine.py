"""What the store asks of the broker, whose state is also a snapshot plus the log after it."""

from collections.abc import Generator
from typing import Protocol

from liftmq.protocol.message.record import Record
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.io.rows import Part, Steps


class StateMachine(Protocol):
    def capture(self) -> Generator[None, None, list[Part]]:
        """Begin a snapshot at the log's end. The steps encode it, and may be taken in later turns.

        It may then hold later changes too, if replaying the log from here arrives at the same.
        """

    def restore(self, snapshot: bytes) -> None: ...

    def replay(self, record: Record) -> None:
        """Apply a record of an internal topic, or one that names a source."""

    def rewrite_pending(self, before: int) -> bool:
        """Append again some of what is still parked before this log offset. True once all is."""

    def rewrite_state(self, before: int) -> bool:
        """Append again some of the state that only the log before this offset holds. True once all is."""

    def expired(self, queue: ConsumeQueue) -> Steps:
        """Retention may have moved the queue's start."""
