import pytest

from harness.inprocess.clock import ManualClock
from liftmq.config.settings import NamesrvSettings
from liftmq.namesrv import route_table
from liftmq.namesrv.name_server import NameServer
from liftmq.namesrv.route_table import LiveBroker, RouteTable
from liftmq.protocol.bodies.common import DataVersion, TopicConfig
from liftmq.protocol.bodies.routes import QueueData, TopicTable
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal


@pytest.fixture
def routes():
    return RouteTable(ManualClock())


def register(routes, address, topics=("a", "b"), name="one", broker_id=0, complete=False, **options):
    version = DataVersion(options.pop("counter", 0), options.pop("epoch", 0))
    table = TopicTable({topic: TopicConfig(topic, 4, 4) for topic in topics}, version)
    broker = LiveBroker(options.pop("cluster", "C"), name, broker_id, address, **options)
    list(routes.register_in_steps(broker, version, table.topic_config_table.items(), complete))


def addresses(routes, topic="a"):
    return {broker.broker_name: broker.broker_addrs for broker in routes.route(topic).broker_datas}


def test_a_route_lists_every_broker_that_has_the_topic(routes):
    register(routes, "h:3", ["a", "c"], name="two", cluster="D")
    register(routes, "h:1")
    register(routes, "h:2", ["a", "stale"], broker_id=1)
    assert addresses(routes) == {"one": {0: "h:1", 1: "h:2"}, "two": {0: "h:3"}}
    assert routes.route("c").queue_datas == [QueueData("two", 4, 4, 6)]
    assert routes.topics() == ["a", "b", "c"]
    assert routes.topics("D") == ["a", "c"]
    assert routes.cluster_info().cluster_addr_table == {"C": ["one"], "D": ["two"]}


def test_a_slave_keeps_the_route_until_it_too_has_gone(routes):
    master, slave = object(), object()
    register(routes, "h:1", connection=master)
    register(routes, "h:2", broker_id=1, connection=slave)
    routes.disconnect(master)
    assert addresses(routes) == {"one": {1: "h:2"}}
    routes.disconnect(slave)
    assert routes.route("a") is None
    assert routes.cluster_info().cluster_addr_table == {}


def test_an_old_connection_closing_late_leaves_the_new_registration(routes):
    old = object()
    register(routes, "h:1", connection=old)
    register(routes, "h:1", connection=object())
    routes.disconnect(old)
    assert addresses(routes) == {"one": {0: "h:1"}}


def test_a_promoted_slave_is_listed_once(routes):
    register(routes, "h:2", broker_id=1)
    register(routes, "h:2")
    assert addresses(routes) == {"one": {0: "h:2"}}


def test_of_two_brokers_with_one_name_the_later_epoch_wins_and_both_are_named(routes, caplog):
    register(routes, "h:1", epoch=2)
    register(routes, "h:2", ["x", "y"], epoch=1, complete=True)
    assert addresses(routes) == {"one": {0: "h:1"}}
    assert "'h:1' and 'h:2' both claim" in caplog.text
    routes.unregister("one", "h:1")
    assert routes.heartbeat("one", "h:2").version is None


def test_only_a_complete_table_removes_topics(routes):
    register(routes, "h:1")
    register(routes, "h:1", ["c"], counter=1)
    assert routes.topics() == ["a", "b", "c"]
    register(routes, "h:1", ["c"], counter=2, complete=True)
    assert routes.topics() == ["c"]


def test_a_single_topic_from_an_unknown_broker_is_refused(routes):
    with pytest.raises(Refusal, match="all its topics"):
        register(routes, "h:1", ["a"])
    with pytest.raises(Refusal, match="no broker named 'one'"):
        routes.put_topic("a", [QueueData("one", 1, 1, 6)])
    assert routes.brokers() == {}


def test_a_wiped_write_permission_outlasts_periodic_registration(routes):
    register(routes, "h:1")
    assert routes.set_writable("one", False) == 2
    register(routes, "h:1", complete=True)
    assert routes.route("a").queue_datas[0].perm == 4
    routes.set_writable("one", True)
    assert routes.route("a").queue_datas[0].perm == 6


def test_deleting_a_topic_in_one_cluster_spares_the_other(routes):
    register(routes, "h:1")
    register(routes, "h:3", name="two", cluster="D")
    routes.delete_topic("a", cluster="C")
    assert list(addresses(routes)) == ["two"]


def test_every_table_is_bounded(routes, monkeypatch):
    for limit, value in [("MAX_BROKER_NAMES", 1), ("MAX_REPLICAS", 1), ("MAX_ROUTES", 2)]:
        monkeypatch.setattr(route_table, limit, value)
    register(routes, "h:1")
    for attempt, cause in [
        (lambda: register(routes, "h:2", name="two"), "1 broker names"),
        (lambda: register(routes, "h:2", broker_id=1), "already has 1 brokers"),
        (lambda: register(routes, "h:1", ["c"]), "limit of 2 routes"),
        (lambda: routes.put_topic("c", [QueueData("one", 1, 1, 6)]), "limit of 2 routes"),
        (lambda: register(routes, "h:1", ["c" * 256]), "over 255 characters"),
    ]:
        with pytest.raises(Refusal, match=cause):
            attempt()
    register(routes, "h:1")
    assert routes.topics() == ["a", "b"]


def test_a_silent_broker_expires_and_a_heartbeat_defers_that(tmp_path):
    clock = ManualClock()
    namesrv = NameServer(NamesrvSettings(kv_config_path=tmp_path / "kv.json"), clock)
    register(namesrv.routes, "h:1")
    register(namesrv.routes, "h:2", name="two")
    register(namesrv.routes, "h:3", name="brief", timeout_ms=10_000)
    clock.advance(120_000)
    namesrv.tick()
    assert list(addresses(namesrv.routes)) == ["one", "two"]
    namesrv.routes.heartbeat("two", "h:2")
    clock.advance(1000)
    namesrv.tick()
    assert list(addresses(namesrv.routes)) == ["two"]
    clock.advance(120_000)
    namesrv.tick()
    with pytest.raises(Refusal) as caught:
        namesrv.route("a")
    assert caught.value.status == Status.TOPIC_NOT_EXIST


@pytest.mark.parametrize(("enabled", "expected"), [(True, "one:4"), (False, None)])
def test_the_order_configuration_is_in_a_route_only_when_enabled(tmp_path, enabled, expected):
    settings = NamesrvSettings(kv_config_path=tmp_path / "kv.json", order_message_enable=enabled)
    namesrv = NameServer(settings, ManualClock())
    register(namesrv.routes, "h:1")
    namesrv.kv.put("ORDER_TOPIC_CONFIG", "a", "one:4")
    assert namesrv.route("a").order_topic_conf == expected
