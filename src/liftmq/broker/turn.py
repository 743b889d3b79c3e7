"""The end of a turn of the event loop, and the tick that does what time brings."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from liftmq.broker.consume.held_pulls import HeldPulls
from liftmq.broker.consume.pop.held_pops import HeldPops
from liftmq.broker.core.ack_policy import AckPolicy
from liftmq.broker.core.jobs import Jobs
from liftmq.broker.metadata.clients import Clients
from liftmq.clock import Clock, Every
from liftmq.protocol.errors import Refusal
from liftmq.store.io.workers import Workers
from liftmq.store.store import Store

# After this much of a tick, the remaining chores wait for the next one.
_TICK_MS = 10

log = logging.getLogger(__name__)


@dataclass
class _Chore:
    every: Every
    work: Callable[[], bool | None]
    on_master_only: bool
    has_more: bool = False


class Turn:
    """Requests only stage what they append. `finish` writes it, and only then may they be acknowledged.

    Each phase and each chore gets a slice of the `TurnBudget` to itself, so none can starve another.
    """

    def __init__(
        self,
        store: Store,
        workers: Workers,
        ack_policy: AckPolicy,
        jobs: Jobs,
        held_pulls: HeldPulls,
        held_pops: HeldPops,
        clients: Clients,
        clock: Clock,
    ) -> None:
        # Replication's hooks.
        self.on_committed: Callable[[], None] | None = None
        self.on_tick: Callable[[], None] | None = None
        self._store = store
        self._budget = store.budget
        self._workers = workers
        self._ack_policy = ack_policy
        self._jobs = jobs
        self._held_pulls = held_pulls
        self._held_pops = held_pops
        self._clients = clients
        self._clock = clock
        self._chores: list[_Chore] = []
        self._left_of_round: deque[_Chore] = deque()
        self._last_read_error = ""

    def every(self, interval_ms: int, work: Callable[[], bool | None], on_master_only: bool = False) -> None:
        """Add a chore. One that returns True has more to do, and goes on in the next tick."""
        self._chores.append(_Chore(Every(interval_ms, self._clock.monotonic_ms()), work, on_master_only))

    def finish(self) -> None:
        budget = self._budget
        self._workers.collect()
        budget.renew()
        self._jobs.step()
        self._store.commit()
        budget.renew()
        if self._held_pops.answer_woken():
            self._store.commit()
        if self.on_committed is not None:
            self.on_committed()
        self._ack_policy.settle()
        budget.renew()
        self._held_pulls.answer_woken()
        self._clients.announce_changes()
        budget.renew()

    def tick(self) -> bool:
        """Do what time has brought, and finish the turn. True if there is more to do at once."""
        self._store.commit()
        if self.on_tick is not None:
            self.on_tick()
        began = now = self._clock.monotonic_ms()
        left = self._left_of_round
        if not left:
            left.extend(self._chores)
        while left and now - began < _TICK_MS:
            self._do_if_due(left.popleft(), now)
            now = self._clock.monotonic_ms()
        self.finish()
        return bool(left) or any(chore.has_more for chore in self._chores)

    def _do_if_due(self, chore: _Chore, now: int) -> None:
        """Work that fails is left as it was, for a later tick."""
        is_resumed, chore.has_more = chore.has_more, False
        if chore.on_master_only and self._store.write_refusal is not None:
            return
        if not (is_resumed or chore.every.due(now)):
            return
        self._budget.renew()
        try:
            chore.has_more = bool(chore.work())
        except Refusal:  # The store takes nothing just now, and has said why.
            pass
        except OSError as error:
            if str(error) != self._last_read_error:
                self._last_read_error = str(error)
                log.error("cannot read the store: %s", error)
