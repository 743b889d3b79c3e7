"""What one consumer group is owed, given the resets that it has had. Bodies name the messages."""

from collections import defaultdict
from typing import NamedTuple

from tests.faults.history import Attempt, require


class Reset(NamedTuple):
    attempt: Attempt
    skipped: set  # What lay before its target. All else is owed, or owed again.


class GroupHistory:
    """Times are the numbers that `History` gives to requests and replies."""

    def __init__(self, name, history):
        self.name = name
        self._history = history
        self._resets = defaultdict(list)  # By topic, generation and queue.

    def note_reset(self, queue, attempt, skipped):
        self._resets[queue].append(Reset(attempt, skipped))

    def queue_of(self, record):
        return record.topic, self._history.messages[record.topic, record.body].generation, record.queue_id

    def _resets_of(self, record):
        """Those that may have taken effect."""
        return [each for each in self._resets.get(self.queue_of(record), ()) if not each.attempt.is_refused]

    def last_reset_at(self, record):
        resets = self._resets_of(record)
        return resets[-1].attempt.number if resets else 0

    def is_owed(self, record, handed_at):
        """`handed_at` is when the group last got it and then finished it, or 0."""
        for reset in reversed(self._resets_of(record)):
            if record.body in reset.skipped:
                return False
            if reset.attempt.is_promised:
                return handed_at < reset.attempt.number
        return handed_at == 0

    def is_skipped(self, record):
        """For certain, by the last reset."""
        resets = self._resets_of(record)
        return bool(resets) and resets[-1].attempt.is_promised and record.body in resets[-1].skipped

    def check_not_skipped(self, record, asked_at):
        if self.last_reset_at(record) < asked_at:
            require(
                not self.is_skipped(record), self.name, "is handed", record.body[:8], "which a reset skipped"
            )
