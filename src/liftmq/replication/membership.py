"""One broker name's keys in etcd: the term, and a leased key for each running broker."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass

import msgspec

from liftmq.config.settings import BrokerSettings
from liftmq.replication.election import Member, Term
from liftmq.replication.etcd import Entry, Etcd, EtcdError


@dataclass(frozen=True)
class View:
    """A replica set's keys in etcd at one moment."""

    term: Term | None
    revision: int  # The term's, for a compare-and-swap.
    members: list[Member]
    broker_id: int  # The id that this broker has while it is a slave.


def _is_outdated(listed: Member, me: Member) -> bool:
    return listed != me and (listed.is_whole != me.is_whole or (me.vacancy, listed.vacancy) != (None, None))


class EtcdMembership:
    """Owns this broker's lease and member key, and reads the term and the other members."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._etcd = Etcd(settings)
        self._lease_s = settings.etcd_lease_seconds
        self._prefix = (
            f"/{settings.etcd_prefix}/{settings.broker_cluster_name}/{settings.broker_name}/".encode()
        )
        self._lease = 0
        self._read_at_s = 0.0

    async def keep_alive(self) -> None:
        """Renew the lease, but only while reads work. A master that cannot hear etcd must lose its term."""
        while True:
            await asyncio.sleep(self._lease_s / 6)
            lease = self._lease if time.monotonic() - self._read_at_s < self._lease_s / 2 else 0
            with contextlib.suppress(EtcdError):  # `view` meets the same failure, and reports it.
                if lease and not await self._etcd.renew(lease) and lease == self._lease:
                    self._lease = 0

    async def close(self) -> None:
        with contextlib.suppress(EtcdError):  # The lease then runs out by itself.
            if self._lease:
                await self._etcd.revoke(self._lease)
        await self._etcd.close()

    async def view(self, me: Member) -> View:
        """Read the keys, after adding or updating `me`. It seldom writes, since etcd keeps every revision."""
        while True:
            term, revision, members = await self._read()
            own = next((id_ for id_, (each, _) in members.items() if each.token == me.token), None)
            if own is None:
                await self._enter(me, members)
            elif _is_outdated(members[own][0], me):
                await self._put(own, members[own][1].mod_revision, me, members[own][1].lease)
            else:
                return View(term, revision, [each for each, _ in members.values()], own)

    async def replace_term(self, view: View, term: Term) -> bool:
        return await self._etcd.swap(self._prefix + b"term", view.revision, msgspec.json.encode(term))

    async def _read(self) -> tuple[Term | None, int, dict[int, tuple[Member, Entry]]]:
        term, revision, members = None, 0, {}
        for entry in await self._etcd.entries(self._prefix):
            folder, _, name = entry.key.removeprefix(self._prefix).partition(b"/")
            try:
                if folder == b"term":
                    term, revision = msgspec.json.decode(entry.value, type=Term), entry.mod_revision
                elif folder == b"members":
                    members[int(name)] = msgspec.json.decode(entry.value, type=Member), entry
            except ValueError as error:
                raise EtcdError(f"etcd's key {entry.key!r} is not liftmq's: {error}") from None
        self._read_at_s = time.monotonic()
        if term is not None and term.format > 1:
            raise EtcdError(f"the keys in etcd have format {term.format}: upgrade this broker")
        return term, revision, members

    async def _enter(self, me: Member, members: dict[int, tuple[Member, Entry]]) -> None:
        for other, entry in members.values():
            if other.replica == me.replica and other.address != me.address:
                raise EtcdError(
                    f"the broker at {other.address} has this one's replica id: "
                    "if this store is a copy of its store, delete liftmq/replica here"
                )
            if other.replica == me.replica:  # This broker holds the store's lock, so that one is dead.
                await self._etcd.revoke(entry.lease)
                return
        if not self._lease or not await self._etcd.renew(self._lease):
            self._lease = await self._etcd.grant(self._lease_s)
        await self._put(next(id_ for id_ in itertools.count(1) if id_ not in members), 0, me, self._lease)

    async def _put(self, broker_id: int, revision: int, me: Member, lease: int) -> None:
        key = self._prefix + b"members/%d" % broker_id
        await self._etcd.swap(key, revision, msgspec.json.encode(me), lease)
