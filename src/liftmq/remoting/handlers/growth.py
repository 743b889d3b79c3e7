"""The requests about growing a topic, and the work that takes each growth through its phases."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Final

from liftmq.broker.broker import Broker
from liftmq.broker.core.jobs import Job
from liftmq.cluster.growth_peers import GrowthPeers
from liftmq.cluster.growth_relay import GrowthRelay
from liftmq.net.errors import ClientError
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.growth import LATEST, Inquiry, Phase, Plan, Report
from liftmq.protocol.message.hosts import NO_HOST
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.send_fields import SHORT_FIELDS
from liftmq.remoting.admin.tables import body_reply
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.handlers.sends import SendRequests
from liftmq.remoting.long_requests import answer_when_done

ROUND_INTERVAL: Final = 0.2

log = logging.getLogger(__name__)


class GrowthRequests:
    def __init__(self, broker: Broker, sends: SendRequests) -> None:
        self._broker = broker
        self._growths = broker.growths
        self._sends = sends
        self._peers = GrowthPeers(broker.settings)
        self._relay = GrowthRelay(self._peers, broker.store, sends.send)
        self._rounds: dict[tuple[str, int], asyncio.Task[None]] = {}

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.GROW_TOPIC: self.begin,
            Request.QUERY_TOPIC_GROWTH: self.report,
            Request.ABANDON_TOPIC_GROWTH: self.abandon,
            Request.RELAY_MESSAGE: self.store_relayed,
        }

    def begin(self, connection: Connection, request: Command) -> None:
        def job() -> Job[Command]:
            yield from self._growths.begin(fastjson.decode_small(request.body, Plan))
            return request.reply()

        answer_when_done(self._broker, connection, request, job(), writes=True)

    def report(self, connection: Connection, request: Command) -> None:
        inquiry = fastjson.decode_small(request.body, Inquiry)

        def job() -> Job[Command]:
            return body_reply(request, fastjson.encode((yield from self._growths.report(inquiry))))

        answer_when_done(self._broker, connection, request, job(), writes=inquiry.id != LATEST)

    def abandon(self, connection: Connection, request: Command) -> Command:
        self._growths.abandon(request.text("topic"))
        return request.reply()

    def store_relayed(self, connection: Connection, request: Command) -> None:
        try:
            born_host = bytes.fromhex(request.text("bornHost"))
        except ValueError:
            born_host = b""
        if len(born_host) != len(NO_HOST):
            raise Refusal(Status.INVALID_PARAMETER, "bornHost is not an address and a port")
        self._growths.accept_relayed(request.text(SHORT_FIELDS.topic), request.int64("growthId"))
        ack = self._sends.store(connection, request, born_host)
        if not request.is_one_way:
            connection.send_when_decided(ack)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._sends.on_diverted = self._relay.take
        asking = asyncio.create_task(self._keep_asking())
        try:
            yield
        finally:
            self._sends.on_diverted = None
            tasks = [asking, *self._rounds.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._relay.stop()
            await self._peers.pool.close()

    async def _keep_asking(self) -> None:
        """Each growth has a round of its own, so that one silent broker holds up no other topic."""
        while True:
            self._rounds = {key: task for key, task in self._rounds.items() if not task.done()}
            for growth in self._growths.all():
                plan = growth.plan
                if (plan.topic, plan.id) not in self._rounds and (inquiry := self._growths.inquiry(growth)):
                    work = self._round(plan, growth.phase, inquiry)
                    self._rounds[plan.topic, plan.id] = asyncio.create_task(work)
                    await asyncio.sleep(0)
            await asyncio.sleep(ROUND_INTERVAL)

    async def _round(self, plan: Plan, phase: Phase, inquiry: Inquiry) -> None:
        names = [name for name in plan.before if name != self._broker.settings.broker_name]
        try:
            answers = await asyncio.gather(*(self._ask(name, inquiry) for name in names))
            reports = {name: it for name, it in zip(names, answers, strict=True) if isinstance(it, Report)}
            troubles = [each for each in answers if isinstance(each, str)]
            if phase < Phase.DONE:
                troubles += [
                    f"{name} does not have the plan: run `liftmq topic grow {plan.topic}` again"
                    for name, report in reports.items()
                    if report.plan is None
                ]
            await self._broker.jobs.run(self._growths.hear(inquiry, reports))
            if self._broker.store.write_refusal is None:
                troubles += await self._advance(plan, phase, reports)
        except (Refusal, OSError) as error:
            troubles = [str(error)]
        except Exception:
            log.exception("cannot follow the growth of topic %s", plan.topic)
            troubles = ["the broker failed: see its log"]
            await asyncio.sleep(1)
        self._growths.note_trouble(plan, troubles[0] if troubles else None)

    async def _ask(self, name: str, inquiry: Inquiry) -> Report | str:
        try:
            return await self._peers.ask(name, inquiry)
        except ClientError as error:
            return f"cannot ask {name}: {error}"

    async def _advance(self, plan: Plan, phase: Phase, reports: dict[str, Report]) -> list[str]:
        if phase != Phase.SWITCHING:
            if self._growths.may_advance(plan, reports) and self._is_in(plan, phase):
                self._growths.advance(plan)
            return []
        trouble = await self._peers.publish_route(plan)
        self._growths.note_route(plan, trouble is None)
        if self._growths.may_advance(plan, reports):
            async with self._relay.drained(plan.topic):
                self._growths.advance(plan)
        # The brokers that have yet to get here are why the route is not whole.
        is_early = any(each.phase < Phase.SWITCHING for each in reports.values())
        return [] if trouble is None or is_early else [trouble]

    def _is_in(self, plan: Plan, phase: Phase) -> bool:
        growth = self._growths.find(plan.topic, plan.id)
        return growth is not None and growth.phase == phase
