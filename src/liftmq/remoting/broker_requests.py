"""The broker's whole table of requests."""

from liftmq.broker.broker import Broker
from liftmq.broker.insight.insight import Insight
from liftmq.protocol.properties import Property
from liftmq.remoting.admin_broker import BrokerAdminRequests
from liftmq.remoting.admin_clients import ClientAdminRequests
from liftmq.remoting.admin_groups import GroupAdminRequests
from liftmq.remoting.admin_insight import InsightRequests
from liftmq.remoting.assignment_requests import AssignmentRequests
from liftmq.remoting.client_requests import ClientRequests
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.growth_requests import GrowthRequests
from liftmq.remoting.lease_requests import LeaseRequests
from liftmq.remoting.offset_requests import OffsetRequests
from liftmq.remoting.outcome_requests import OutcomeRequests
from liftmq.remoting.peers import Peers
from liftmq.remoting.pop_requests import PopRequests
from liftmq.remoting.proxy_requests import ProxyRequests
from liftmq.remoting.pull_requests import PullRequests
from liftmq.remoting.registrar import Registrar
from liftmq.remoting.replication_requests import ReplicationRequests
from liftmq.remoting.send_requests import AckFormat, SendRequests
from liftmq.remoting.topic_requests import TopicRequests
from liftmq.replication.replica import Replica


class BrokerRequests:
    def __init__(self, broker: Broker, registrar: Registrar, replica: Replica) -> None:
        peers = Peers(broker.settings.broker_name)
        ack_fields = {name: broker.stamp[name] for name in (Property.REGION, Property.TRACE_ON)}
        sends = SendRequests(
            broker.sending, broker.topics, broker.store, broker.jobs, AckFormat(broker.host, ack_fields)
        )
        allow_sql = broker.settings.enable_property_filter
        clients = ClientRequests(broker, peers)
        self.growth = GrowthRequests(broker, sends)
        self.insight = Insight(broker)
        replication = ReplicationRequests(replica)
        proxies = ProxyRequests(broker)
        self._closing = (clients.on_close, replication.on_close, proxies.on_close)
        self.handlers: dict[int, Handler] = {
            **sends.handlers(),
            **PullRequests(
                broker.pulls, broker.offsets, broker.positions, broker.clients, peers, allow_sql
            ).handlers(),
            **LeaseRequests(broker).handlers(),
            **PopRequests(broker).handlers(),
            **AssignmentRequests(broker, registrar.route).handlers(),
            **clients.handlers(),
            **replication.handlers(),
            **proxies.handlers(),
            **self.growth.handlers(),
            **TopicRequests(broker, registrar).handlers(),
            **OutcomeRequests(broker, sends).handlers(),
            **BrokerAdminRequests(broker).handlers(),
            **GroupAdminRequests(broker).handlers(),
            **ClientAdminRequests(broker).handlers(),
            **InsightRequests(self.insight).handlers(),
        }
        self.handlers |= OffsetRequests(broker, peers).handlers(self.handlers)

    def on_close(self, connection: Connection) -> None:
        for tell in self._closing:
            tell(connection)
