"""What a name server keeps beside its routes: broker names, a wiped write permission and pins."""

import pytest

from harness.inprocess.clock import ManualClock
from liftmq.config.settings import NamesrvSettings
from liftmq.namesrv import name_server as service
from liftmq.namesrv.name_server import NameServer
from liftmq.protocol.bodies.routes import ORDER_NAMESPACE, QueueData
from liftmq.protocol.extensions.membership import BROKER_NAMES_NAMESPACE, KnownBroker
from tests.namesrv.test_route_table import register


def name_server(path):
    return NameServer(NamesrvSettings(kv_config_path=path), ManualClock())


@pytest.fixture
def namesrv(tmp_path):
    return name_server(tmp_path / "kv.json")


def test_a_wiped_write_permission_holds_until_it_is_added_or_a_master_registers_anew(namesrv):
    routes = namesrv.routes

    def perms():
        return {routes.route(topic).queue_datas[0].perm for topic in routes.topics()}

    register(routes, "h:1")
    routes.set_writable("one", False)
    routes.put_topic("%RETRY%new", [QueueData("one", 1, 1, 6)])
    register(routes, "h:1", ["a", "b", "%RETRY%new"], counter=1, complete=True)
    register(routes, "h:2", broker_id=1)
    assert perms() == {4}
    routes.set_writable("one", True)
    assert perms() == {6}

    routes.set_writable("one", False)
    routes.unregister("one", "h:1")
    register(routes, "h:1")
    assert perms() == {6}


def test_broker_names_are_bounded_and_outlast_a_restart(namesrv, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "MAX_BROKER_NAMES", 2)
    for name in ("one", "two", "three"):
        namesrv.remember(name, KnownBroker("C"))
    assert list(name_server(tmp_path / "kv.json").kv.namespace(BROKER_NAMES_NAMESPACE)) == ["one", "two"]


def test_a_name_that_cannot_be_saved_is_kept_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    namesrv = name_server(tmp_path / "file/kv.json")
    for _ in range(2):
        namesrv.remember("one", KnownBroker("C"))
    assert list(namesrv.kv.namespace(BROKER_NAMES_NAMESPACE)) == ["one"]
    assert caplog.text.count("only until a restart") == 1


def test_a_name_that_was_never_saved_can_be_forgotten(tmp_path):
    (tmp_path / "file").touch()
    namesrv = name_server(tmp_path / "file/kv.json")
    for name in ("old", "new"):
        namesrv.remember(name, KnownBroker("C", "store"))
    assert list(namesrv.kv.namespace(BROKER_NAMES_NAMESPACE)) == ["new"]
    namesrv.kv.delete(BROKER_NAMES_NAMESPACE, "new")
    assert not namesrv.kv.namespace(BROKER_NAMES_NAMESPACE)


def test_a_pin_ends_with_its_topic_unless_one_of_its_brokers_is_away(namesrv):
    register(namesrv.routes, "h:1")
    for topic, pin in (("a", "one:4"), ("b", "one:4;two:4")):
        namesrv.kv.put(ORDER_NAMESPACE, topic, pin)
        namesrv.delete_topic(topic, "")
    assert list(namesrv.kv.namespace(ORDER_NAMESPACE)) == ["b"]


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_an_old_name_that_still_lingers_is_forgotten_when_it_leaves(tmp_path, is_a_copy):
    """A host that dies closes no connection. A copy of a store has its id too, but both go on running."""
    clock = ManualClock()
    namesrv = NameServer(NamesrvSettings(kv_config_path=tmp_path / "kv.json"), clock)
    register(namesrv.routes, "h:1")
    for name in ("one", "two", *(["one"] if is_a_copy else [])):
        namesrv.remember(name, KnownBroker("C", "store"))
    clock.advance(1000)
    namesrv.tick()
    assert "one" in namesrv.kv.namespace(BROKER_NAMES_NAMESPACE)

    clock.advance(600_000)
    namesrv.tick()
    assert ("one" in namesrv.kv.namespace(BROKER_NAMES_NAMESPACE)) == is_a_copy
