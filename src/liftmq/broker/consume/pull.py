"""One pull, and its answer."""

from typing import Final

from mypy_extensions import mypyc_attr

from liftmq.broker.consume.sessions import ClaimedPosition
from liftmq.broker.filter.filters import Filter
from liftmq.protocol.errors import Refusal
from liftmq.store.index.consume_queue import ConsumeQueue

MAX_BYTES: Final = 256 * 1024


@mypyc_attr(acyclic=True)
class PullResult:
    """What a read found, and the offset at which the consumer should pull next."""

    def __init__(self, status: int, records: bytes, next_offset: int, queue: ConsumeQueue) -> None:
        self.status = status
        self.records = records  # Side by side.
        self.next_offset = next_offset
        self.min_offset = queue.first
        self.max_offset = queue.visible
        self.is_stale = False  # The consumer's position no longer holds: see positions.py.


class Pull:
    """A consumer's request to read one queue. A front subclasses it to say where a late answer goes."""

    def __init__(self, claim: ClaimedPosition, wanted: Filter, max_count: int, max_bytes: int) -> None:
        self.claim = claim
        self.queue = claim.queue
        self.cursor = claim.cursor
        self.offset = claim.offset  # Moves past what the filter has ruled out.
        self.wanted = wanted
        self.max_count = max(max_count, 1)
        self.max_bytes = min(max_bytes, MAX_BYTES) if max_bytes > 0 else MAX_BYTES
        self.deadline_ms = 0  # While it is held.
        self.limit = 0  # The queue offset up to which its last read was allowed to go.
        self.is_cold = False  # Its last read stopped at records that are being loaded from the disk.

    def is_abandoned(self) -> bool:
        """True once its client has gone."""
        raise NotImplementedError

    def can_be_answered(self) -> bool:
        """False while its client has not read what it was already sent."""
        raise NotImplementedError

    def answer(self, outcome: PullResult | Refusal) -> None:
        """Called once for a held pull, unless it is abandoned."""
        raise NotImplementedError
