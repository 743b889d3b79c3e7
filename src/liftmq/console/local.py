"""A broker in this process, as the HTTP thread sees it."""

import asyncio
import hmac
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Final, Protocol, TypeVar

from liftmq.acl.control import AccessControl
from liftmq.broker.insight.figures import figures
from liftmq.broker.insight.insight import Insight
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.insight import Figures

T = TypeVar("T")

READY_TIMEOUT_S: Final = 2
_FIGURES_TIMEOUT_S: Final = 30
_NOT_OPEN: Final = "the store is being opened or closed"


class Watched(Protocol):
    """What this process serves probes and metrics for: its own broker, or its workers."""

    has_accounts: bool

    async def readiness(self) -> str | None:
        """Why work should go elsewhere, or None."""

    async def figures(self, ip: str, access_key: str, secret: str) -> tuple[list[Figures], list[str]]:
        """Also the names of those that gave none. Raises a Refusal unless the caller is an admin."""


class LocalBroker:
    """Lets the HTTP thread ask a broker in this process, by running each question on the broker's loop.

    Make it on that loop. `insight` is None while the store is not open.
    """

    def __init__(self, access: AccessControl | None) -> None:
        self.insight: Insight | None = None
        self.access = access
        self.has_accounts = access is not None
        self._loop = asyncio.get_running_loop()

    @contextmanager
    def showing(self, insight: Insight) -> Iterator[None]:
        self.insight = insight
        try:
            yield
        finally:
            self.insight = None

    async def readiness(self) -> str | None:
        try:
            return await self._ask(self._readiness, READY_TIMEOUT_S)
        except Refusal as refusal:
            return refusal.remark

    async def figures(self, ip: str, access_key: str, secret: str) -> tuple[list[Figures], list[str]]:
        own = await self._ask(
            lambda insight: self._figures(insight, ip, access_key, secret), _FIGURES_TIMEOUT_S
        )
        return [own], []

    async def _ask(self, question: Callable[[Insight], Coroutine[Any, Any, T]], timeout_s: float) -> T:
        async def ask() -> T:
            if self.insight is None:
                raise Refusal(Status.SERVICE_NOT_AVAILABLE, _NOT_OPEN)
            return await question(self.insight)

        if self.insight is None:  # Recovery keeps the loop busy, so do not wait to be told.
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, _NOT_OPEN)
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), self._loop))
        except TimeoutError:
            remark = f"the broker did not answer in {timeout_s} s"
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, remark) from None

    async def _readiness(self, insight: Insight) -> str | None:
        return insight.unreadiness()

    async def _figures(self, insight: Insight, ip: str, access_key: str, secret: str) -> Figures:
        if self.access is not None:
            account = self.access.authenticate(
                ip, access_key, lambda real: hmac.compare_digest(real.encode(), secret.encode())
            )
            account.require_admin("read the metrics")
        return await insight.jobs.run(figures(insight.broker, insight.backlogs))
