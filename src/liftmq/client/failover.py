"""Following a failover: what becomes of a request that a broker's master did not carry out.

The admin client and the proxy both decide that here. Producers and consumers outlive any one request, so
their `Session` watches the routes instead, and tells them when a master has changed.
"""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto

from liftmq.clock import Clock


class Retry(Enum):
    """Where to send a request again."""

    NEVER = auto()
    ON_SAME_MASTER = auto()
    ON_NEW_MASTER = auto()


class FailoverWait:
    """One request's wait for a new master. Make it at the first failure, and keep it through later ones.

    It sends nothing and reads no errors. The caller must be sure that the request was not carried out, since
    a retry would otherwise repeat its effect.
    """

    def __init__(self, clock: Clock, patience_ms: float, pause_ms: float) -> None:
        self._clock = clock
        self._deadline_ms = clock.monotonic_ms() + patience_ms
        self._pause_ms = pause_ms

    @property
    def is_over(self) -> bool:
        return self._clock.monotonic_ms() >= self._deadline_ms

    async def follow(self, has_new_master: Callable[[], Awaitable[bool]], *, if_unchanged: Retry) -> Retry:
        """Looks for a new master, and says where to retry. `NEVER` once the time is up.

        If the master is unchanged, `if_unchanged` decides: give up now, retry there after a pause, or keep
        looking for a new one.
        """
        while not self.is_over:
            if await has_new_master():
                return Retry.ON_NEW_MASTER
            if if_unchanged is Retry.NEVER:
                break
            await asyncio.sleep(self._pause_ms / 1000)
            if if_unchanged is Retry.ON_SAME_MASTER:
                return Retry.ON_SAME_MASTER
        return Retry.NEVER
