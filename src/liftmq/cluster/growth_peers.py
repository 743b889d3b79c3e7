"""A broker's connections to the name servers and to the other brokers of a topic that grows."""

import asyncio
import time
from typing import Final

from liftmq.config.settings import BrokerSettings
from liftmq.net.channel import ChannelPool
from liftmq.net.dialing import cluster_credentials, cluster_tls
from liftmq.net.errors import ClientError, ServerError, UnreachableError
from liftmq.net.routes import NameServers, read_body, reading_address
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.routes import ORDER_NAMESPACE, BrokerData, TopicRoute
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.extensions.growth import Inquiry, Plan, Report
from liftmq.protocol.extensions.ordering import pin_text, pinned_counts
from liftmq.protocol.remoting.command import Command

_TIMEOUT_S: Final = 2.0
_ADDRESS_CACHE_S: Final = 0.5


class GrowthPeers:
    """Finds the other brokers by name, asks for their reports, and publishes the grown route."""

    def __init__(self, settings: BrokerSettings) -> None:
        self.pool = ChannelPool(credentials=cluster_credentials(settings), tls=cluster_tls(settings))
        self._name_servers = NameServers(list(dict.fromkeys(settings.namesrv_addr)), self.pool)
        self._brokers: dict[str, BrokerData] = {}
        self._fetched_at_s = 0.0
        self._fetching = asyncio.Lock()

    async def master(self, name: str) -> str:
        """The last known address of a broker name's master. `ask` keeps it fresh."""
        if name not in self._brokers:
            await self._fetch_addresses()
        broker = self._brokers.get(name)
        if broker is None or broker.master is None:
            raise UnreachableError(f"the broker {name} has no master")
        return broker.master

    async def ask(self, name: str, inquiry: Inquiry) -> Report:
        """A slave may answer for its master. That is safe, because its report can only be behind."""
        await self._fetch_addresses()
        address = reading_address(self._brokers[name]) if name in self._brokers else None
        if address is None:
            raise UnreachableError(f"the broker {name} is not registered")
        request = Command(Request.QUERY_TOPIC_GROWTH, body=fastjson.encode(inquiry))
        return read_body(await self.pool.call(address, request, _TIMEOUT_S), Report)

    async def _fetch_addresses(self) -> None:
        async with self._fetching:
            if time.monotonic() - self._fetched_at_s < _ADDRESS_CACHE_S:
                return
            try:
                self._brokers |= (await self._name_servers.cluster(_TIMEOUT_S)).broker_addr_table
            except ClientError:
                pass  # Keep using the last addresses.
            self._fetched_at_s = time.monotonic()

    async def publish_route(self, plan: Plan) -> str | None:
        """Check that every name server has the whole new route. Returns what is wrong, or None."""
        addresses = self._name_servers.addresses
        outcomes = await asyncio.gather(*(self._publish(each, plan) for each in addresses))
        # One that is down learns the route from the brokers later. But it would bring back an old pin.
        counted = [each for each in outcomes if plan.is_pinned or not isinstance(each, UnreachableError)]
        if not counted:
            return "no name server answers"
        return next((str(each) for each in counted if each is not None), None)

    async def _publish(self, address: str, plan: Plan) -> ClientError | None:
        name_server = NameServers([address], self.pool)
        counts = dict.fromkeys(plan.before, plan.queues)
        try:
            if plan.is_pinned:
                await _pin(name_server, plan.topic, pin_text(counts))
            route = await name_server.route(plan.topic, _TIMEOUT_S) or TopicRoute()
        except UnreachableError:
            return UnreachableError(f"the name server {address} does not answer")
        except ClientError as error:
            return error
        mastered = {each.broker_name for each in route.broker_datas if each.master}
        shown = pinned_counts(route.order_topic_conf) or {
            each.broker_name: each.write_queue_nums
            for each in route.queue_datas
            if each.broker_name in mastered
        }
        if shown == counts:
            return None
        return ClientError(
            f"the name server {address} gives producers the queues {pin_text(shown) or 'of no broker'}, "
            f"and not yet {pin_text(counts)}"
        )


async def _pin(name_server: NameServers, topic: str, text: str) -> None:
    key = {"namespace": ORDER_NAMESPACE, "key": topic}
    try:
        if (await name_server.call(Request.GET_KV_CONFIG, key, _TIMEOUT_S)).fields.get("value") == text:
            return
    except ServerError as error:
        if error.status != Status.QUERY_NOT_FOUND:
            raise
    await name_server.call(Request.PUT_KV_CONFIG, {**key, "value": text}, _TIMEOUT_S)
