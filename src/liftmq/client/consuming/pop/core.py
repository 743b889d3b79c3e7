"""The consumer with `lease=`: members share queues message by message, and the broker keeps the count."""

import asyncio
import time
from collections import deque
from datetime import datetime
from typing import Final

from liftmq.client.consuming.core import ConsumerCore, finish_all
from liftmq.client.consuming.inbox import QueueBuffer
from liftmq.client.consuming.pop.source import PoppedBatch, PopSource
from liftmq.client.consuming.pull.offsets import SEEDING_TIME
from liftmq.client.consuming.pull.reader import POLL
from liftmq.client.consuming.settings import ConsumerSettings, Position
from liftmq.client.errors import ClientError, ServerError, UsageError
from liftmq.client.logs import log, log_trouble
from liftmq.client.messages.message import Message
from liftmq.client.session import Backoff, wait_for_event
from liftmq.client.times import DELAY_LEVELS, epoch_millis
from liftmq.net.routes import readable_queues
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.codes import Status
from liftmq.protocol.extensions.pop import EARLIEST, LATEST
from liftmq.protocol.names import retry_topic

_ROUTES_EVERY: Final = 10.0
_SHORTEST_GAP: Final = 0.1
_FIRST_RETRY_LEVEL: Final = 2  # 10 s, as for a consumer that pulls.
# A receive that has had no answer for this long is taken to be waiting at the broker.
_SETTLING: Final = 0.1


def make_core(settings: ConsumerSettings) -> ConsumerCore:
    return ConsumerCore(settings) if settings.lease is None else PopCore(settings, settings.lease)


class PopCore(ConsumerCore):
    def __init__(self, settings: ConsumerSettings, lease: float) -> None:
        super().__init__(settings)
        self._lease = lease
        self._topics = [topic for topic in settings.subscriptions if topic != retry_topic(settings.group)]
        self._sources: dict[str, dict[str, PopSource]] = {topic: {} for topic in self._topics}
        # Where to begin on a broker at which the group has no offset.
        start = settings.start
        self._starts = dict.fromkeys(
            self._topics, epoch_millis("start", start) if isinstance(start, datetime) else EARLIEST
        )
        self._lots: dict[QueueBuffer, PoppedBatch] = {}
        self._hungry = asyncio.Event()
        self._acked: deque[tuple[QueueBuffer, Message]] = deque()
        self._is_collecting = False
        self.inbox.on_ack = self._note_ack
        self.inbox.on_hunger = lambda: self.inbox.loop.call_soon_threadsafe(self._hungry.set)

    async def _join(self) -> None:
        found = {topic: await self._brokers_of(topic) for topic in self._topics}
        for failure in await self._session.announce_to_all():
            if isinstance(failure, ServerError) or not self._session.reaches_a_broker:
                raise failure
        for topic, names in found.items():
            if names is None:
                log.warning("the topic %s does not exist yet: the consumer waits for it", topic)
        await asyncio.gather(*(self._meet(topic, names) for topic, names in found.items() if names))
        self._session.spawn(self._keep_routes())

    async def _brokers_of(self, topic: str) -> list[str] | None:
        route = await self._session.route(topic)
        return None if route is None else sorted({it.broker_name for it in readable_queues(topic, route)})

    async def _meet(self, topic: str, names: list[str]) -> None:
        """`latest` skips only what a topic held when the group first met it."""
        is_new = False
        if self._settings.start == "latest":
            now = time.time_ns() // 1_000_000
            asked = [self._brokers.stored_offset(MessageQueue(name, 0, topic)) for name in names]
            offsets = await asyncio.gather(*asked, return_exceptions=True)
            is_new = None in offsets and not any(isinstance(each, int) for each in offsets)
            if is_new:
                self._starts[topic] = now
            elif None in offsets:  # Another member may be meeting the topic just now.
                await asyncio.sleep(SEEDING_TIME)
        await asyncio.gather(*(self._open(self._add_source(topic, name), is_new) for name in names))

    async def _open(self, source: PopSource, at_end: bool) -> None:
        """Raises for what retrying cannot mend, such as a bad filter or a refused key."""
        later, source.start = source.start, LATEST if at_end else source.start
        try:
            await source.open()
        except ServerError as error:
            if error.status == Status.REQUEST_CODE_NOT_SUPPORTED:
                raise ClientError(f"lease= needs a liftmq broker, and {error.address} is not one") from None
            if error.status not in (Status.SYSTEM_BUSY, Status.SERVICE_NOT_AVAILABLE, Status.FLOW_CONTROL):
                raise
        except ClientError:
            pass  # Its receives report it, and try again.
        source.start = later

    def _add_source(self, topic: str, name: str) -> PopSource:
        source = PopSource(name, topic, self._starts[topic], self._shared, self._lots, self._lease)
        self._sources[topic][name] = source
        source.run(self._hungry)
        return source

    def _all_sources(self) -> list[PopSource]:
        return [source for sources in self._sources.values() for source in sources.values()]

    async def _keep_routes(self) -> None:
        """Also during the drain, when verdicts may have to follow a failover."""
        backoff = Backoff(0.05, 1.0)
        is_settled = all(self._sources.values())
        while True:
            if is_settled:
                backoff.reset()
            await asyncio.sleep(_SHORTEST_GAP)
            await wait_for_event(self._shared.rebalance, _ROUTES_EVERY if is_settled else backoff.next())
            is_settled = all(await asyncio.gather(*map(self._follow_route, self._topics)))

    async def _follow_route(self, topic: str) -> bool:
        try:
            names = await self._brokers_of(topic)
        except ClientError as error:
            self._session.report("refresh routes", error)
            return False
        self._session.report("refresh routes", None)
        if names is None:  # The last route stands: a name server that has restarted knows no topic at first.
            return False
        for name in set(names) - self._sources[topic].keys():
            self._add_source(topic, name)
        for name, source in self._sources[topic].items():
            source.is_wanted = name in names
        return True

    def _moved(self, topic: str, broker_names: set[str]) -> None:
        super()._moved(topic, broker_names)
        for source in self._all_sources():
            if source.broker_name in broker_names:
                source.has_moved.set()

    def _note_ack(self, holding: QueueBuffer, message: Message) -> None:
        """On any thread, with the inbox's lock held."""
        self._acked.append((holding, message))
        if not self._is_collecting:
            self._is_collecting = True
            self.inbox.loop.call_soon_threadsafe(self._collect_acks)

    def _collect_acks(self) -> None:
        self._is_collecting = False
        while self._acked:
            holding, message = self._acked.popleft()
            if (lot := self._lots.get(holding)) is not None:
                lot.source.conclude(lot, message, "ack")
        self._hungry.set()

    def _failed(self, holding: QueueBuffer, message: Message, delay: float | None, for_good: bool) -> None:
        lot = self._lots.get(holding)
        if lot is None:
            return
        if self._settings.orderly:  # Before it is finished, which would let the next one start.
            lot.source.give_back_waiting(lot)
            usual = self._settings.retry_pause
        else:
            usual = DELAY_LEVELS[min(_FIRST_RETRY_LEVEL + message.retries, len(DELAY_LEVELS) - 1)]
        self.inbox.finish(holding, message)
        lot.source.conclude(lot, message, "bury" if for_good else "retry", usual if delay is None else delay)
        self._hungry.set()

    def _holdings(self) -> list[QueueBuffer]:
        return list(self._lots)

    async def queues(self) -> list[MessageQueue]:
        raise UsageError("a consumer with lease= holds no queues: all members share them")

    async def seek(self, position: Position | int, topic: str | None, queue: MessageQueue | None) -> None:
        raise UsageError("a consumer with lease= holds no queues: move the group with Admin.reset_offsets")

    @property
    def has_untold_failures(self) -> bool:
        is_on_its_way = any(map(self._is_sending_back, self._holdings()))
        return is_on_its_way or any(source.has_untold_failures for source in self._all_sources())

    async def commit(self) -> None:
        await self.tell_verdicts()

    async def tell_verdicts(self) -> None:
        await super().tell_verdicts()
        self._collect_acks()
        await finish_all([source.flush() for source in self._all_sources()])

    async def _shut(self) -> None:
        for lot in list(self._lots.values()):
            lot.source.give_back_waiting(lot)

    async def _let_go(self) -> None:
        """A message that a handler may still have keeps its lease, until that runs out."""
        self._collect_acks()
        for lot in list(self._lots.values()):
            for message in self.inbox.out(lot.holding):
                if message._taker in self.workers and not self._is_at_work(message._taker):
                    lot.source.conclude(lot, message, "renew")  # For no time, and the attempt counts.
        while any(time.monotonic() - source.asked_at < _SETTLING for source in self._all_sources()):
            await asyncio.sleep(POLL)
        try:
            await self.commit()
        except ClientError as error:
            log_trouble("cannot settle the last messages, so they may come again: %s", error)
