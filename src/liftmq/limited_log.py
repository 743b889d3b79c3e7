"""Warnings that a client can cause at will, and so must not be able to fill the log with."""

import logging

from liftmq.clock import Clock, Every

LINES = 50
PERIOD_MS = 60_000


class LimitedLog:
    """Passes on `LINES` warnings in each period, and drops the rest."""

    def __init__(self, log: logging.Logger, clock: Clock) -> None:
        self._log = log
        self._clock = clock
        self._period = Every(PERIOD_MS, clock.monotonic_ms())
        self._count = 0

    def warning(self, text: str) -> None:
        if self._period.due(self._clock.monotonic_ms()):
            self._count = 0
        self._count += 1
        if self._count <= LINES:
            last = " (more of these are left out for up to a minute)" if self._count == LINES else ""
            self._log.warning("%s%s", text, last)
