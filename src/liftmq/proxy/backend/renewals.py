"""Keeps the leases of push consumers alive. If this proxy stops, they run out, and nothing is lost."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from liftmq.clock import Clock
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import MAX_POPPED, AckAction, AckRequest, ReceiptHandle
from liftmq.proxy import wire
from liftmq.proxy.backend.brokers import Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client
from liftmq.proxy.codec.failures import Failure
from liftmq.proxy.grpc.http2 import Http2Connection

# In milliseconds. A lease outlasts a failover, and a dead consumer's messages return soon enough.
LEASE: Final = 30_000
RENEW_AFTER: Final = 8_000
MAX_HOLD: Final = 3 * 3_600_000
MAX_RENEWED: Final = 1_000_000
# The acks of a consumer that is stopping may come a moment after its farewell.
_FAREWELL_GRACE: Final = 1000
_IN_TRANSIT: Final = 1000
# What one tick goes through, and how many requests it starts.
_HOLDINGS_PER_TICK: Final = 4096
_PLACES_PER_TICK: Final = 64

# A broker, a group and a topic.
Place = tuple[str, str, str]


@dataclass(slots=True, eq=False)
class _Holding:
    """What one receive brought, and its client has yet to settle."""

    client: Client
    connection: Http2Connection
    place: Place
    ticket: int
    receipts: set[ReceiptHandle]
    since: int
    renewed: int
    is_renewing: bool = False

    @property
    def may_be_lost(self) -> bool:
        """Its connection broke as it was sent. To renew what nobody has would hide it for hours."""
        return self.connection.closed and self.connection.last_active < self.since + _IN_TRANSIT


class Renewals:
    def __init__(self, brokers: Brokers, clock: Clock, spawn: Spawn) -> None:
        self.count = 0
        self._brokers = brokers
        self._clock = clock
        self._spawn = spawn
        self._holdings: dict[tuple[Place, int], _Holding] = {}  # By place and ticket.
        self._of_client: dict[Client, dict[Place, set[_Holding]]] = {}
        self._count_of: Counter[str] = Counter()  # By group.
        self._unchecked: list[_Holding] = []

    def require_room(self, group: str) -> None:
        if self.count >= MAX_RENEWED or 2 * self._count_of[group] >= MAX_RENEWED:
            text = f"push consumers may hold {MAX_RENEWED} messages, and those of one group half of that"
            raise Failure(wire.TOO_MANY_REQUESTS, text)

    def add(
        self, client: Client, connection: Http2Connection, place: Place, receipts: list[ReceiptHandle]
    ) -> None:
        ticket, now = receipts[0].pop_id, self._clock.monotonic_ms()
        if (repeated := self._holdings.get((place, ticket))) is not None:
            self._drop(repeated)
        holding = _Holding(client, connection, place, ticket, set(receipts), now, now)
        self._holdings[place, ticket] = holding
        self._of_client.setdefault(client, {}).setdefault(place, set()).add(holding)
        self._count(place, len(holding.receipts))

    def _count(self, place: Place, added: int) -> None:
        self.count += added
        self._count_of[place[1]] += added
        if self._count_of[place[1]] == 0:
            del self._count_of[place[1]]

    def remove(self, place: Place, receipts: list[ReceiptHandle]) -> None:
        if self.count == 0:
            return
        for receipt in receipts:
            holding = self._holdings.get((place, receipt.pop_id))
            if holding is not None and receipt in holding.receipts:
                if len(holding.receipts) == 1:
                    self._drop(holding)
                else:
                    holding.receipts.remove(receipt)
                    self._count(place, -1)

    def _drop(self, holding: _Holding) -> set[ReceiptHandle]:
        receipts, holding.receipts = holding.receipts, set()
        place, places = holding.place, self._of_client[holding.client]
        del self._holdings[place, holding.ticket]
        places[place].remove(holding)
        if not places[place]:
            del places[place]
            if not places:
                del self._of_client[holding.client]
        self._count(place, -len(receipts))
        return receipts

    def give_back(
        self, place: Place, receipts: Iterable[ReceiptHandle], delay: int = 0, action: AckAction = "release"
    ) -> None:
        """For messages that nobody has worked on."""
        listed = sorted(receipts)
        self.remove(place, listed)
        if listed:
            self._spawn(self._release(place, listed, delay, action))

    def give_back_all(self, client: Client) -> None:
        for place, holdings in self._of_client.get(client, {}).items():
            self._spawn(self._release_all(place, list(holdings)))

    async def _release_all(self, place: Place, holdings: list[_Holding]) -> None:
        while holdings:
            receipts: list[ReceiptHandle] = []
            while holdings and len(receipts) + len(holdings[-1].receipts) <= MAX_POPPED:
                if (holding := holdings.pop()).receipts:
                    receipts += self._drop(holding)
            if receipts:
                await self._release(place, sorted(receipts), _FAREWELL_GRACE, "release")

    async def _release(
        self, place: Place, receipts: list[ReceiptHandle], delay: int, action: AckAction
    ) -> None:
        name, group, topic = place
        with contextlib.suppress(Refusal):  # They return later, when their leases run out.
            await self._brokers.link(name).settle(AckRequest(group, topic, action, receipts, delay))

    def tick(self) -> bool:
        """Check some of the holdings. True if more are left of this round.

        A client that has lost its connection may be back, or at another proxy, so its leases just run.
        """
        now = self._clock.monotonic_ms()
        unchecked = self._unchecked = self._unchecked or list(self._holdings.values())
        due: dict[Place, list[_Holding]] = {}
        for _ in range(min(len(unchecked), _HOLDINGS_PER_TICK)):
            holding = unchecked.pop()
            if not holding.receipts or now - holding.renewed < RENEW_AFTER:
                continue
            place, client = holding.place, holding.client
            is_kept = client.is_online and not holding.may_be_lost
            is_kept = is_kept and client.may_consume(place[1], place[2])
            if now - holding.since > MAX_HOLD or (not is_kept and now - holding.renewed > LEASE):
                self._drop(holding)
            elif is_kept and not holding.is_renewing:
                holding.is_renewing = True
                due.setdefault(place, []).append(holding)
                if len(due) >= _PLACES_PER_TICK:
                    break
        for place, holdings in due.items():
            self._spawn(self._renew(place, holdings, now))
        return len(unchecked) > 0

    async def _renew(self, place: Place, holdings: list[_Holding], now: int) -> None:
        name, group, topic = place
        receipts = [receipt for holding in holdings for receipt in holding.receipts]
        try:
            for start in range(0, len(receipts), MAX_POPPED):
                some = receipts[start : start + MAX_POPPED]
                held = await self._brokers.link(name).settle(AckRequest(group, topic, "renew", some, LEASE))
                # The others were settled through another proxy.
                self.remove(place, [each for each, is_held in zip(some, held, strict=True) if not is_held])
            for holding in holdings:
                holding.renewed = now
        except Refusal:  # The next round tries again.
            pass
        finally:
            for holding in holdings:
                holding.is_renewing = False
