"""Carries a worker's topics and groups to the other workers of its broker, by the rules of `Spanning`."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterable
from typing import Final

from liftmq.broker.core.role import Role
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.spanning import Spanning
from liftmq.broker.metadata.topics import Topics
from liftmq.config.settings import BrokerSettings
from liftmq.config.workers import other_workers
from liftmq.errors import LiftmqError
from liftmq.net.channel import ChannelPool
from liftmq.net.dialing import cause_of, cluster_credentials, cluster_tls
from liftmq.net.errors import UnreachableError
from liftmq.net.routes import NameServers, read_body
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request
from liftmq.protocol.extensions.workers import Offer, Shortfall
from liftmq.protocol.remoting.command import Command

_TIMEOUT_S: Final = 6.0  # Longer than the receiver waits for its disk or its slaves.
_RETRY_S: Final = 0.2
_QUIET_S: Final = 10.0  # Workers start and fail over one by one, so a shorter absence is not worth a warning.
_NEW_S: Final = 1.0  # For this long a topic counts as new: its creator has not had its answer yet.
_NAMES_PER_OFFER: Final = 64
_NAMES_PER_TURN: Final = 2000

log = logging.getLogger(__name__)


class WorkerLinks:
    """Owns a link to each other worker. A lone broker has none, and then nothing here does anything.

    What is owed to a worker that is away is kept in memory only. So a worker offers all that it has whenever
    it becomes a master, which makes up for what it or an earlier master had not yet passed on.
    """

    def __init__(
        self, settings: BrokerSettings, spanning: Spanning, topics: Topics, groups: Groups, role: Role
    ) -> None:
        self._topics = topics
        self._groups = groups
        self._role = role
        self._spanning = spanning
        self._links = [_Link(name, settings, spanning) for name in other_workers(settings)]
        self._known: set[str] | None = None  # The topics' names, once this worker is a master.
        if self._links:
            topics.watch(self._topic_moved)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(link.run()) for link in self._links]
        if tasks:
            tasks.append(asyncio.create_task(self._offer_all_as_master()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for link in self._links:
                await link.close()

    def topic_changed(self, name: str) -> None:
        """An operator has changed it here, and means all workers."""
        if self._spanning.spans(name):
            for link in self._links:
                link.owe(link.topics, name, is_change=True)

    def group_changed(self, name: str) -> None:
        for link in self._links:
            link.owe(link.groups, name, is_change=True)

    @property
    def has_others(self) -> bool:
        return bool(self._links)

    async def settled(self) -> None:
        """Wait until the changes so far have reached each worker that is not known to be away."""
        for link in self._links:
            await link.idle.wait()

    def _topic_moved(self, name: str) -> None:
        if self._known is None or not self._spanning.spans(name):
            return
        if self._topics.find(name) is None:
            self._known.discard(name)
        elif name not in self._known:
            self._known.add(name)
            if not self._spanning.is_taking_up:
                for link in self._links:
                    link.owe_new(name)

    async def _offer_all_as_master(self) -> None:
        """Once is enough: a master that steps down has its store, and all this, opened again."""
        while not self._role.is_master:
            await asyncio.sleep(_RETRY_S)
        self._known = set(self._topics.table)
        for link in self._links:
            await link.owe_all(link.groups, list(self._groups.table))
            await link.owe_all(link.topics, filter(self._spanning.spans, list(self._known)))


class _Link:
    """What one other worker is owed. It notes only names, so an offer always has the latest settings."""

    def __init__(self, name: str, settings: BrokerSettings, spanning: Spanning) -> None:
        # By name: whether an operator has changed it.
        self.topics: dict[str, bool] = {}
        self.groups: dict[str, bool] = {}
        self.idle = asyncio.Event()  # Set while nothing is owed, or nothing can be delivered.
        self.idle.set()
        self._name = name
        self._spanning = spanning
        self._new_until_s: dict[str, float] = {}  # These topics go first.
        self._pool = ChannelPool(credentials=cluster_credentials(settings), tls=cluster_tls(settings))
        self._name_servers = NameServers(list(dict.fromkeys(settings.namesrv_addr)), self._pool)
        self._address: str | None = None
        self._wake = asyncio.Event()

    def owe(self, owed: dict[str, bool], name: str, is_change: bool) -> None:
        owed[name] = is_change or owed.get(name, False)
        self.idle.clear()
        self._wake.set()

    async def owe_all(self, owed: dict[str, bool], names: Iterable[str]) -> None:
        for count, name in enumerate(names, 1):
            self.owe(owed, name, is_change=False)
            if count % _NAMES_PER_TURN == 0:
                await asyncio.sleep(0)

    def owe_new(self, topic: str) -> None:
        self._new_until_s[topic] = time.monotonic() + _NEW_S
        self.owe(self.topics, topic, is_change=False)

    async def close(self) -> None:
        self.idle.set()
        await self._pool.close()

    async def run(self) -> None:
        warn_at_s = None
        while True:
            if not self.topics and not self.groups:
                self.idle.set()
                self._wake.clear()
                await self._wake.wait()
            try:
                await self._deliver_some()
                warn_at_s = None
            except LiftmqError as error:
                self._address = None
                self.idle.set()
                warn_at_s = warn_at_s or time.monotonic() + _QUIET_S
                if time.monotonic() > warn_at_s:
                    warn_at_s = float("inf")
                    log.warning("topics and groups wait to reach %s: %s", self._name, cause_of(error))
                await asyncio.sleep(_RETRY_S)

    async def _master(self) -> str:
        """Under failover that worker's master may be on another machine."""
        if self._address is None:
            listed = (await self._name_servers.cluster(_TIMEOUT_S)).broker_addr_table.get(self._name)
            if listed is None or listed.master is None:
                raise UnreachableError("it has no master")
            self._address = listed.master
        return self._address

    async def _deliver_some(self) -> None:
        channel = await self._pool.get(await self._master())
        groups = _take(self.groups, {})
        # A topic's consume modes need their groups, so old topics wait for those.
        topics = _take(self.topics, self._new_until_s, only_first=bool(self.groups))
        new_until_s = {name: self._new_until_s.pop(name, 0.0) for name in topics}
        try:
            offer = Offer([group for it in groups.items() if (group := self._spanning.group_offer(*it))], [])
            for name, is_change in topics.items():
                if offered := self._spanning.topic_offer(
                    name, is_change, time.monotonic() < new_until_s[name]
                ):
                    offer.topics.append(offered)
                await asyncio.sleep(0)
            reply = await channel.call(
                Command(Request.OFFER_TO_WORKER, body=fastjson.encode(offer)), _TIMEOUT_S
            )
            lacking = read_body(reply, Shortfall).topics
        except LiftmqError:
            for owed, taken in ((self.groups, groups), (self.topics, topics)):
                for name, is_change in taken.items():
                    self.owe(owed, name, is_change)
            self._new_until_s |= {name: until_s for name, until_s in new_until_s.items() if until_s}
            raise
        for each in offer.topics:
            name = each.config.topic_name
            is_being_made = each.config.order and new_until_s[name]  # Its creator has yet to get there.
            if name in lacking and not each.may_create and not is_being_made:
                self._spanning.keep_from(self._name, name)


def _take(owed: dict[str, bool], first: dict[str, float], only_first: bool = False) -> dict[str, bool]:
    """Remove one offer's worth, beginning with the names in `first`."""
    names = list(itertools.islice(itertools.chain(first, () if only_first else owed), _NAMES_PER_OFFER))
    return {name: owed.pop(name) for name in names if name in owed}
