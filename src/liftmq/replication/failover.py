"""Carries out the rules of `election`: watches etcd, and leads, follows or stands as they say."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Protocol

import msgspec

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.replication import election
from liftmq.replication.election import Member, Term
from liftmq.replication.etcd import EtcdError
from liftmq.replication.master import MasterSide
from liftmq.replication.membership import EtcdMembership, View
from liftmq.replication.replica import Replica
from liftmq.replication.replica_state import ReplicaState, boot_id
from liftmq.replication.slave import SlaveSide
from liftmq.store.io.layout import Layout

# In seconds.
_POLL = 0.2
_QUICK_POLL = 0.05

log = logging.getLogger(__name__)


class Duties(Protocol):
    """What failover has the rest of the broker do."""

    def follow(self, address: str | None) -> None:
        """Once it returns, nothing more is taken from, or confirmed to, an earlier master."""

    def announce(self, broker_id: int, epoch: int) -> None: ...

    def reopen(self) -> None: ...

    async def drain(self, master_side: MasterSide, is_done: Callable[[], bool], reason: str) -> bool: ...


class Failover:
    def __init__(self, replica: Replica, duties: Duties) -> None:
        broker = replica.broker
        self._replica = replica
        self._duties = duties
        self._broker = broker
        self._store = broker.store
        self._settings = settings = broker.settings
        boot = "" if settings.flush_disk_type == "SYNC_FLUSH" else boot_id()
        self.standing = ReplicaState(broker.store, Layout(settings), boot)
        self._membership = EtcdMembership(settings)
        self._token = secrets.token_hex(8)
        self._vacancy: str | None = None  # The last holder of the term, while it has none.
        self._vacant_since = 0
        self._unsettled: int | None = None  # The term's revision, while a swap of it may yet take effect.
        self._is_over = False
        self._wake = asyncio.Event()
        self._turn = asyncio.Lock()
        replica.name = self.standing.replica
        replica.switch = self._switch

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._membership.keep_alive())
            while not self._is_over:
                self._wake.clear()
                async with self._turn:
                    await self._round()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL if self._vacancy is None else self._vacant_poll()):
                        await self._wake.wait()
            renewing.cancel()

    def _vacant_poll(self) -> float:
        return _QUICK_POLL if self._vacant_for() < election.GRACE_MS else _POLL

    def _vacant_for(self) -> int:
        return self._broker.clock.monotonic_ms() - self._vacant_since

    async def close(self) -> None:
        await self._membership.close()

    def _step_down(self, reason: str) -> None:
        log.warning("opening the store again as a slave, because %s", reason)
        self._is_over = True
        if isinstance(self._replica.side, MasterSide):
            self._replica.side.close_for(f"this broker is no longer the master: {reason}")
        self._duties.reopen()

    def _report(self, part: str, problem: str | None) -> None:
        problems = self._replica.problems
        if problem is None:
            problems.pop(part, None)
            return
        if part not in problems:
            log.warning("%s", problem)
        problems[part] = problem

    async def _round(self) -> None:
        if self._is_over:
            return
        side = self._replica.side
        self.standing.note_confirmed()
        if self._store.log.sync_problem is not None:
            self._step_down("its disk has failed")
            return
        try:
            view = await self._view()
            if isinstance(side, MasterSide):
                await self._lead(side, view)
            else:
                await self._follow(side, view)
            self._report("etcd", None)
        except (EtcdError, OSError) as error:
            self._report("etcd", f"no role can change: {error}")

    async def _view(self) -> View:
        return await self._membership.view(self._me())

    def _me(self) -> Member:
        replica, store = self._replica, self._store
        return Member(
            replica.name,
            self._token,
            replica.address,
            self._settings.link_address,
            self._broker.lifecycle.identity.store_id,
            self.standing.is_whole,
            bool(store.damaged),
            self._vacancy,
            self._broker.epochs.current,
            store.log.end,
            store.high_watermark,
        )

    async def _follow(self, slave_side: SlaveSide, view: View) -> None:
        term = view.term
        if term is not None and term.holder == self._token:
            self._take_over(term)
            return
        is_counted_on = term is not None and self._replica.name in term.in_sync
        if slave_side.is_caught_up is not None and (slave_side.is_caught_up or is_counted_on):
            self.standing.set_whole(slave_side.is_caught_up)
        self._duties.announce(view.broker_id, term.epoch if term else 0)
        master = election.master_of(term, view.members)
        self._duties.follow(master.link_address if master else None)
        holder = term.holder if term else ""
        if master is not None:
            self._vacancy = None
            self._report("vacancy", None)
        elif self._vacancy != holder:
            self._vacancy, self._vacant_since = holder, self._broker.clock.monotonic_ms()
            self._wake.set()  # The others are to see where this log has ended.
        else:
            await self._consider(view)

    async def _consider(self, view: View) -> None:
        me = next(each for each in view.members if each.token == self._token)
        obstacle = election.obstacle(me, view.term, view.members)
        if view.term is None and self._settings.broker_role == "SLAVE":
            obstacle = obstacle or "the first master is never one whose brokerRole is SLAVE"
        if obstacle is not None:
            if self._vacant_for() >= election.GRACE_MS:
                self._report("vacancy", f"there is no master, and this broker cannot be it: {obstacle}")
        elif election.is_turn_of(me, view.term, view.members, self._vacant_for()):
            await self._stand(me, view)

    async def _stand(self, me: Member, view: View) -> bool:
        term = election.next_term(me, view.term, view.members, self._settings.min_in_sync_replicas)
        has_won = await self._membership.replace_term(view, term)
        if has_won:
            self._take_over(term)
        return has_won

    def _take_over(self, term: Term) -> None:
        self._duties.follow(None)
        try:
            self.standing.set_whole(True)
            master_side = self._replica.promote(
                term.epoch, term.in_sync - {self._replica.name}, term.is_doubtful
            )
        except (Refusal, OSError) as error:
            self._step_down(f"it cannot write: {error}")
            return
        log.warning("this broker is now the master, in epoch %d", term.epoch)
        master_side.on_change = self._wake.set
        self._vacancy = self._store.read_refusal = None
        self._replica.problems.clear()
        self._duties.announce(0, term.epoch)

    def _is_deposed(self, term: Term | None) -> bool:
        """A term of an earlier epoch, or none, means that etcd has lost its data."""
        return term is not None and term.holder != self._token and term.epoch >= self._broker.epochs.current

    async def _lead(self, master_side: MasterSide, view: View) -> None:
        if self._is_deposed(view.term):
            self._step_down("its term has ended")
            return
        own = frozenset({self._replica.name})
        is_own_term = view.term is not None and view.term.holder == self._token
        if view.term is not None and is_own_term and view.revision != self._unsettled:
            self._unsettled = None
            master_side.require(view.term.in_sync - own)
            if await self._make_way(master_side, view, view.term):
                return
        master_side.invite()
        joining = master_side.required | master_side.entrants()
        leaving = master_side.laggards(self._settings.slave_timeout) if is_own_term else set()
        in_sync = election.without(joining | own, leaving, self._settings.min_in_sync_replicas)
        epochs = self._broker.epochs
        term = Term(epochs.current, self._token, in_sync, is_doubtful=epochs.current in epochs.doubtful())
        if term != view.term or self._unsettled is not None:
            # Until etcd's answer is known, a failover could pick from the old set or from the new.
            master_side.require(joining)
            self._unsettled = view.revision
            if await self._membership.replace_term(view, term):
                log.info("%d replicas are in sync", len(in_sync))
                master_side.require(in_sync - own)
                self._unsettled = None

    async def _make_way(self, master_side: MasterSide, view: View, term: Term) -> bool:
        """A master that still reaches etcd would otherwise keep its term, however useless it is."""
        reason = master_side.step_down_reason()
        heir = election.stand_in(term, view.members, self._settings.min_in_sync_replicas) if reason else None
        if heir is None or not await self._vacate(view, term, heir.replica):
            return False
        self._step_down(f"{reason}, so {heir.address} takes over")
        return True

    async def _vacate(self, view: View, term: Term, successor: str) -> bool:
        vacant = msgspec.structs.replace(term, holder=election.LEFT + self._token, successor=successor)
        return await self._membership.replace_term(view, vacant)

    async def _switch(self, address: str, force: bool) -> None:
        async with self._turn:
            try:
                if force:
                    await self._force()
                else:
                    await self._hand_over(self._replica.master_side, address)
            except EtcdError as error:
                raise Refusal(Status.SYSTEM_ERROR, f"the switch may or may not happen: {error}") from None

    async def _force(self) -> None:
        view = await self._view()
        if (
            isinstance(self._replica.side, MasterSide)
            or election.master_of(view.term, view.members) is not None
        ):
            raise Refusal(Status.ILLEGAL_OPERATION, "there is a master, so nothing needs forcing")
        self._duties.follow(None)
        if not await self._stand(self._me(), view):
            raise Refusal(Status.ILLEGAL_OPERATION, "another broker has just become the master")

    async def _hand_over(self, master_side: MasterSide, address: str) -> None:
        heirs = [each for each in master_side.in_sync() if address in ("", each.address)]
        if not heirs:
            wanted = f"the broker at {quoted(address)} is not" if address else "no broker is"
            raise Refusal(Status.ILLEGAL_OPERATION, f"{wanted} an in-sync slave of this master")
        heir = max(heirs, key=lambda each: each.acked)
        store = self._store
        try:
            if not await self._duties.drain(
                master_side,
                lambda: store.high_watermark == store.log.end,
                "this broker is handing over to another master",
            ):
                raise Refusal(Status.SYSTEM_ERROR, "the slaves did not catch up in time, so the master stays")
            view = await self._view()
            if view.term is None or view.term.holder != self._token or heir.name not in view.term.in_sync:
                raise Refusal(Status.SYSTEM_ERROR, "the replica set has just changed: try again")
            if not await self._vacate(view, view.term, heir.name):
                raise Refusal(Status.SYSTEM_ERROR, "the replica set has just changed: try again")
        except BaseException:
            master_side.close_for(None)
            raise
        self._step_down(f"it has handed over to {heir.address}")
