"""Remembers the damaged records that have been met in the commit log."""

import logging
from collections.abc import Callable

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.log.commit_log import CommitLog
from liftmq.store.log.tail import set_aside

_MAX_REMEMBERED = 10_000
_BEING_REPAIRED = "a damaged record is being fetched from a replica: try again"

log = logging.getLogger(__name__)


class DamagedRecords(dict[int, int]):
    """The size of each damaged record, by its log offset. Replication deletes those that it has repaired."""

    def __init__(self, commit_log: CommitLog) -> None:
        # Those that replay had to skip. The state lacks their effects until the log is replayed again.
        self.unreplayed: dict[int, int] = {}
        self._log = commit_log
        self._repairers: list[Callable[[int], bool]] = []

    def add_repairer(self, is_being_repaired: Callable[[int], bool]) -> None:
        """From now on, a reader waits for a record while this is true of its log offset."""
        self._repairers.append(is_being_repaired)

    def report(self, log_offset: int, size: int) -> None:
        """The first report of a record logs it, and sets a copy aside for the operator."""
        if log_offset not in self and len(self) < _MAX_REMEMBERED:
            self[log_offset] = size
            copy = set_aside(self._log, log_offset, size)
            log.error("the record at log offset %d is damaged, and is left out: %s", log_offset, copy)

    def skip(self, log_offset: int, size: int) -> None:
        """Report a record that a reader wants to skip, and refuse if a replica may yet supply a good copy."""
        self.report(log_offset, size)
        if any(is_being_repaired(log_offset) for is_being_repaired in self._repairers):
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, _BEING_REPAIRED)
