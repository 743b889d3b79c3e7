"""All workers as one broker, for the HTTP thread's /metrics and /readyz."""

import asyncio
from collections.abc import Sequence

import msgspec

from liftmq.console.local import READY_TIMEOUT_S
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.insight import Figures
from liftmq.supervisor.control import Subject
from liftmq.supervisor.process import WorkerProcess

# Less than Prometheus gives a scrape, so that one stuck worker does not take the others' figures with it.
_STRAGGLER_S = 5.0


class Overview:
    """A `Watched` that asks each worker, on the supervisor's loop. Make it on that loop."""

    def __init__(self, workers: Sequence[WorkerProcess], has_accounts: bool) -> None:
        self.has_accounts = has_accounts
        self._workers = workers
        self._loop = asyncio.get_running_loop()

    async def readiness(self) -> str | None:
        """Ready when every worker is, since each holds messages that no other has."""
        answers = await self._ask_all("readiness", READY_TIMEOUT_S)
        return "; ".join(f"{name}: {problem}" for name, problem in answers.items() if problem) or None

    async def figures(self, ip: str, access_key: str, secret: str) -> tuple[list[Figures], list[str]]:
        """The workers check the login, so nothing is shown unless one of them has."""
        answers = await self._ask_all("figures", _STRAGGLER_S, (ip, access_key, secret))
        refusals = {name: each for name, each in answers.items() if isinstance(each, Refusal)}
        for refusal in refusals.values():
            if refusal.status == Status.NO_PERMISSION or len(refusals) == len(answers):
                raise refusal
        encoded = [each for each in answers.values() if isinstance(each, bytes)]
        return [msgspec.msgpack.decode(each, type=Figures) for each in encoded], list(refusals)

    async def _ask_all(
        self, subject: Subject, timeout_s: float, login: tuple[str, str, str] = ("", "", "")
    ) -> dict[str, object]:
        """Each worker's answer or Refusal, by its name."""

        async def ask() -> dict[str, object]:
            asking = (each.ask(subject, timeout_s, login) for each in self._workers)
            answers = await asyncio.gather(*asking, return_exceptions=True)
            return {worker.name: answer for worker, answer in zip(self._workers, answers, strict=True)}

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), self._loop))
