"""Keeps the in-flight messages of push consumers invisible while they are worked on.

If this proxy stops, their invisible time runs out and they are redelivered, so nothing is lost.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import Final

from liftmq.clock import Clock
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import MAX_POPPED, AckAction, AckRequest, ReceiptHandle
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client
from liftmq.proxy.codec import wire
from liftmq.proxy.codec.failures import Failure
from liftmq.proxy.grpc.http2 import Http2Connection

# Long enough to outlast a failover, and short enough for a dead consumer's messages to return soon.
INVISIBLE_MS: Final = 30_000
RENEW_AFTER_MS: Final = 8_000
MAX_RENEWAL_MS: Final = 3 * 3_600_000
MAX_RENEWED: Final = 1_000_000
# The acks of a consumer that is stopping may come a moment after it has said so.
_SHUTDOWN_GRACE_MS: Final = 1000
_IN_TRANSIT_MS: Final = 1000  # How long a reply may take to reach its client.
# What one tick goes through, and how many requests it starts.
_POPS_PER_TICK: Final = 4096
_SCOPES_PER_TICK: Final = 64

# A broker, a group and a topic. A receipt handle means something only within one.
PopScope = tuple[str, str, str]


@dataclass(slots=True, eq=False)
class _Pop:
    """What one receive brought, and its client has yet to ack."""

    client: Client
    connection: Http2Connection
    scope: PopScope
    pop_id: int
    handles: set[ReceiptHandle]
    since_ms: int
    renewed_ms: int
    is_renewing: bool = False

    @property
    def may_be_lost(self) -> bool:
        """Its connection broke as it was sent. Renewing what nobody got would hide it for hours."""
        return self.connection.closed and self.connection.last_active_ms < self.since_ms + _IN_TRANSIT_MS


class Renewals:
    """Owns the receipt handles that push consumers hold. `count` is their number."""

    def __init__(self, brokers: Brokers, clock: Clock, spawn: Spawn) -> None:
        self.count = 0
        self._brokers = brokers
        self._clock = clock
        self._spawn = spawn
        self._pops: dict[tuple[PopScope, int], _Pop] = {}  # By scope and pop id.
        self._of_client: dict[Client, dict[PopScope, set[_Pop]]] = {}
        self._count_of: Counter[str] = Counter()  # By group.
        self._unchecked: list[_Pop] = []

    def require_room(self, group: str) -> None:
        if self.count >= MAX_RENEWED or 2 * self._count_of[group] >= MAX_RENEWED:
            text = f"push consumers may hold {MAX_RENEWED} messages, and those of one group half of that"
            raise Failure(wire.TOO_MANY_REQUESTS, text)

    def add(
        self, client: Client, connection: Http2Connection, scope: PopScope, handles: list[ReceiptHandle]
    ) -> None:
        pop_id, now_ms = handles[0].pop_id, self._clock.monotonic_ms()
        if (repeated := self._pops.get((scope, pop_id))) is not None:
            self._drop(repeated)
        pop = _Pop(client, connection, scope, pop_id, set(handles), now_ms, now_ms)
        self._pops[scope, pop_id] = pop
        self._of_client.setdefault(client, {}).setdefault(scope, set()).add(pop)
        self._count(scope, len(pop.handles))

    def _count(self, scope: PopScope, added: int) -> None:
        self.count += added
        self._count_of[scope[1]] += added
        if self._count_of[scope[1]] == 0:
            del self._count_of[scope[1]]

    def remove(self, scope: PopScope, handles: list[ReceiptHandle]) -> None:
        if self.count == 0:
            return
        for handle in handles:
            pop = self._pops.get((scope, handle.pop_id))
            if pop is not None and handle in pop.handles:
                if len(pop.handles) == 1:
                    self._drop(pop)
                else:
                    pop.handles.remove(handle)
                    self._count(scope, -1)

    def _drop(self, pop: _Pop) -> set[ReceiptHandle]:
        handles, pop.handles = pop.handles, set()
        scope, scopes = pop.scope, self._of_client[pop.client]
        del self._pops[scope, pop.pop_id]
        scopes[scope].remove(pop)
        if not scopes[scope]:
            del scopes[scope]
            if not scopes:
                del self._of_client[pop.client]
        self._count(scope, -len(handles))
        return handles

    def give_back(
        self, scope: PopScope, handles: list[ReceiptHandle], delay_ms: int = 0, action: AckAction = "release"
    ) -> None:
        """Have messages that nobody has worked on redelivered after `delay_ms`."""
        if handles:
            self.remove(scope, handles)
            self._spawn(self._release(scope, action, sorted(handles), delay_ms))

    def give_back_all(self, client: Client) -> None:
        for scope, pops in self._of_client.get(client, {}).items():
            self._spawn(self._release_all(scope, list(pops)))

    async def _release_all(self, scope: PopScope, pops: list[_Pop]) -> None:
        while pops:
            handles: list[ReceiptHandle] = []
            while pops and len(handles) + len(pops[-1].handles) <= MAX_POPPED:
                if (pop := pops.pop()).handles:
                    handles += self._drop(pop)
            if handles:
                await self._release(scope, "release", sorted(handles), _SHUTDOWN_GRACE_MS)

    async def _release(
        self, scope: PopScope, action: AckAction, handles: list[ReceiptHandle], delay_ms: int
    ) -> None:
        with contextlib.suppress(Refusal):  # They return later, when their invisible time is over.
            await self._brokers.link(scope[0]).ack(AckRequest(scope[1], scope[2], action, handles, delay_ms))

    def tick(self) -> bool:
        """Check some of the pops. True if more are left of this round.

        A client that has lost its connection may be back, or at another proxy, so its messages are
        neither renewed nor given back.
        """
        now_ms = self._clock.monotonic_ms()
        unchecked = self._unchecked = self._unchecked or list(self._pops.values())
        due: dict[PopScope, list[_Pop]] = {}
        for _ in range(min(len(unchecked), _POPS_PER_TICK)):
            pop = unchecked.pop()
            if not pop.handles or now_ms - pop.renewed_ms < RENEW_AFTER_MS:
                continue
            scope, client = pop.scope, pop.client
            is_kept = client.is_online and not pop.may_be_lost and client.may_consume(scope[1], scope[2])
            has_lapsed = not is_kept and now_ms - pop.renewed_ms > INVISIBLE_MS
            if has_lapsed or now_ms - pop.since_ms > MAX_RENEWAL_MS:
                self._drop(pop)
            elif is_kept and not pop.is_renewing:
                pop.is_renewing = True
                due.setdefault(scope, []).append(pop)
                if len(due) >= _SCOPES_PER_TICK:
                    break
        for scope, pops in due.items():
            self._spawn(self._renew(scope, pops, now_ms))
        return len(unchecked) > 0

    async def _renew(self, scope: PopScope, pops: list[_Pop], now_ms: int) -> None:
        name, group, topic = scope
        handles = [handle for pop in pops for handle in pop.handles]
        try:
            for start in range(0, len(handles), MAX_POPPED):
                some = handles[start : start + MAX_POPPED]
                request = AckRequest(group, topic, "renew", some, INVISIBLE_MS)
                held = await self._brokers.link(name).ack(request)
                # The others were acked through another proxy.
                self.remove(scope, [each for each, is_held in zip(some, held, strict=True) if not is_held])
            for pop in pops:
                pop.renewed_ms = now_ms
        except Refusal:  # The next round tries again.
            pass
        finally:
            for pop in pops:
                pop.is_renewing = False
