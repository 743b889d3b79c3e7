# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reads one-way END_TRANSACTION requests straight from a connection's bytes."""

import cython

if not cython.compiled:
    from liftmq.kernel.headers import Header
    from liftmq.kernel.raw import In, equal, i64, spells
    from liftmq.kernel.sends import SendRun

_END_TRANSACTION = cython.declare(i64, 37)
_ONE_WAY = cython.declare(i64, 2)
# A run ends at either bound, which keeps each call short.
_MAX_OUTCOMES = cython.declare(i64, 256)
_MAX_BYTES = cython.declare(i64, 256 * 1024)


class OutcomeReader:
    """An outcome is the group, the half message's log and queue offsets, commitOrRollback, and the id."""

    def __init__(self, max_frame: i64, max_header: i64) -> None:
        self._header = Header([_END_TRANSACTION], max_frame, max_header)
        self._encoded_group, self._group = b"", ""
        self.end = 0  # Of the frames that have been read.

    def read(
        self, frames: bytes, start: i64, sends: SendRun | None
    ) -> list[tuple[str, int, int, int, bytes]]:
        """The outcomes from `start` on. A run of sends that ends there is extended by those between them."""
        outcomes: list[tuple[str, int, int, int, bytes]] = []
        header: Header = self._header
        self.end = start
        while (
            len(outcomes) < _MAX_OUTCOMES and self.end - start < _MAX_BYTES and header.read(frames, self.end)
        ):
            outcome = self._outcome() if header.flag == _ONE_WAY else None
            if outcome is None:
                break
            outcomes.append(outcome)
            self.end = header.frame_end
            if sends is not None:
                sends.end = self.end
                sends.extend(frames)
                self.end = sends.end
        return outcomes

    def _outcome(self) -> tuple[str, int, int, int, bytes] | None:
        """Of the header that was read last. None leaves it to the general decoder."""
        header: Header = self._header
        text: In = header.text
        group: i64 = -1
        log_offset: i64 = -1
        queue_offset: i64 = -1
        outcome: i64 = -1
        message_id: bytes = b""
        field: i64
        for field in range(header.field_count):
            start: i64 = header.name_start[field]
            end: i64 = header.name_end[field]
            if spells(text, start, end, b"producerGroup"):
                group = field
            elif spells(text, start, end, b"commitLogOffset"):
                log_offset = header.number if header.read_number(field) else -1
            elif spells(text, start, end, b"tranStateTableOffset"):
                queue_offset = header.number if header.read_number(field) else -1
            elif spells(text, start, end, b"commitOrRollback"):
                outcome = header.number if header.read_number(field) else -1
            elif spells(text, start, end, b"transactionId"):
                message_id = header.value(field)
        if group < 0 or log_offset < 0 or queue_offset < 0 or outcome < 0:
            return None
        start = header.value_start[group]
        size: i64 = header.value_end[group] - start
        if size != len(self._encoded_group) or not equal(text, start, self._encoded_group, 0, size):
            self._encoded_group = header.value(group)
            self._group = self._encoded_group.decode()
        return self._group, log_offset, queue_offset, outcome, message_id
