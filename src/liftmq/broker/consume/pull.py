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
    def __init__(
        self, status: int, runs: list[bytes], next_offset: int, queue: ConsumeQueue, size: int = 0
    ) -> None:
        self.status = status
        self.runs = runs  # Of whole records.
        self.size = size
        self.next_offset = next_offset
        self.min_offset = queue.first
        self.max_offset = queue.visible
        self.is_stale = False  # The position that it was asked for belongs to another generation.


class Pull:
    """A front subclasses this to say where the answer to a held pull goes."""

    def __init__(self, claim: ClaimedPosition, wanted: Filter, max_count: int, max_bytes: int) -> None:
        self.claim = claim
        self.queue = claim.queue
        self.cursor = claim.cursor
        self.asked_offset = claim.offset
        self.offset = claim.offset  # Moves past what the filter has ruled out.
        self.wanted = wanted
        self.max_count = max(max_count, 1)
        self.max_bytes = min(max_bytes, MAX_BYTES) if max_bytes > 0 else MAX_BYTES
        self.deadline = 0
        self.limit = 0  # How far its last read was allowed to go.
        self.is_cold = False  # Its last read stopped at what is being loaded from the disk.

    def is_abandoned(self) -> bool:
        raise NotImplementedError

    def can_be_answered(self) -> bool:
        """False while the consumer has not read what it was already sent."""
        raise NotImplementedError

    def answer(self, outcome: PullResult | Refusal) -> None:
        raise NotImplementedError
