"""The broker's whole table of requests."""

from liftmq.broker.broker import Broker
from liftmq.broker.insight.insight import Insight
from liftmq.broker.insight.view import BrokerView
from liftmq.cluster.growth_coordinator import GrowthCoordinator
from liftmq.cluster.registrar import Registrar
from liftmq.protocol.message.properties import Property
from liftmq.remoting.admin.broker import BrokerAdminRequests
from liftmq.remoting.admin.clients import ClientAdminRequests
from liftmq.remoting.admin.groups import GroupAdminRequests
from liftmq.remoting.admin.insight import InsightRequests
from liftmq.remoting.admin.tables import TableRequests
from liftmq.remoting.admin.topics import TopicRequests
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.handlers.assignments import AssignmentRequests
from liftmq.remoting.handlers.clients import ClientRequests, LockRequests
from liftmq.remoting.handlers.growth import GrowthRequests
from liftmq.remoting.handlers.java_pops import JavaPopRequests
from liftmq.remoting.handlers.offsets import OffsetRequests
from liftmq.remoting.handlers.outcomes import OutcomeRequests
from liftmq.remoting.handlers.pops import PopRequests
from liftmq.remoting.handlers.proxies import ProxyRequests
from liftmq.remoting.handlers.pulls import PullRequests
from liftmq.remoting.handlers.replication import ReplicationRequests
from liftmq.remoting.handlers.sends import SendReplyFormat, SendRequests
from liftmq.remoting.peers import Peers
from liftmq.replication.replica import Replica


class BrokerRequests:
    """Builds each group of handlers from the parts of the broker that it needs."""

    def __init__(self, broker: Broker, registrar: Registrar, replica: Replica) -> None:
        peers = Peers(broker.settings.broker_name)
        ack_fields = {name: broker.stamp[name] for name in (Property.REGION, Property.TRACE_ON)}
        self.growth = GrowthCoordinator(
            broker.settings, broker.growths, broker.jobs, broker.role, broker.store.log
        )
        sends = SendRequests(
            broker.sending,
            broker.topics,
            broker.store,
            broker.jobs,
            SendReplyFormat(broker.host, ack_fields),
            self.growth.relay,
        )
        allow_sql = broker.settings.enable_property_filter
        clients = ClientRequests(
            broker.clients, broker.groups, broker.positions, broker.jobs, peers, allow_sql
        )
        self.insight = Insight(_view_of(broker, replica), broker.jobs)
        replication = ReplicationRequests(replica)
        proxies = ProxyRequests(broker.open_proxy_session)
        pops = PopRequests(broker.held_pops, broker.pop_acks, broker.ack_policy, broker.jobs)
        self._closing = (clients.on_close, replication.on_close, proxies.on_close)
        self.handlers: dict[int, Handler] = {
            **sends.handlers(),
            **PullRequests(
                broker.pulls, broker.offsets, broker.positions, broker.clients, peers, allow_sql
            ).handlers(),
            **pops.handlers(),
            **JavaPopRequests(pops, broker.pop_acks, broker.pop_state, broker.clock).handlers(),
            **AssignmentRequests(broker.request_modes, broker.clients, registrar.route).handlers(),
            **clients.handlers(),
            **LockRequests(
                broker.locks, broker.topics, broker.groups, broker.epochs, broker.store.log, broker.jobs
            ).handlers(),
            **replication.handlers(),
            **proxies.handlers(),
            **GrowthRequests(broker.growths, broker.jobs, sends).handlers(),
            **TopicRequests(broker.topics, broker.store, broker.lookup, registrar, broker.clock).handlers(),
            **OutcomeRequests(broker, sends).handlers(),
            **BrokerAdminRequests(broker, replica.status).handlers(),
            **TableRequests(broker).handlers(),
            **GroupAdminRequests(broker).handlers(),
            **ClientAdminRequests(broker).handlers(),
            **InsightRequests(self.insight).handlers(),
        }
        self.handlers |= OffsetRequests(
            broker.role, broker.topics, broker.groups, broker.offsets, broker.clients, broker.positions, peers
        ).handlers(self.handlers)

    def on_close(self, connection: Connection) -> None:
        for tell in self._closing:
            tell(connection)


def _view_of(broker: Broker, replica: Replica) -> BrokerView:
    return BrokerView(
        broker.settings,
        broker.clock,
        broker.store,
        broker.topics,
        broker.groups,
        broker.offsets,
        broker.clients,
        broker.progress,
        broker.pop_state,
        broker.timers,
        broker.transactions,
        broker.stats,
        broker.ack_policy.waits,
        disk_used_percent=lambda: broker.lifecycle.used_percent,
        replication=replica.status,
    )
