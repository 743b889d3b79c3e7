"""A registrar and name servers, on real sockets."""

import asyncio
import contextlib
import functools

import pytest

from harness.inprocess.clock import ManualClock
from harness.servers.processes import free_port
from liftmq.broker.turn import Turn, TurnScheduler
from liftmq.cluster import registrar as module
from liftmq.cluster.registrar import Registrar
from liftmq.config.settings import BrokerSettings, NamesrvSettings
from liftmq.namesrv.name_server import NameServer
from liftmq.net.listener import bind, listen
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import TopicConfig
from liftmq.protocol.bodies.routes import Registration
from liftmq.protocol.codes import Request
from liftmq.remoting.front import Front
from liftmq.remoting.handlers.namesrv import NamesrvRequests


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), 30))

    return run


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for name in ("RETRY_INTERVAL_S", "PROBE_INTERVAL_S"):
        monkeypatch.setattr(module, name, 0.01)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def name_server(folder, port=0):
    clock = ManualClock()
    namesrv = NameServer(NamesrvSettings(kv_config_path=folder / "kv.json"), clock)
    requests = NamesrvRequests(namesrv)
    namesrv.clock, namesrv.handlers, namesrv.seen = clock, requests.handlers, []
    scheduler = TurnScheduler(asyncio.get_running_loop().call_soon)
    front = Front(requests.handlers, requests.on_close, clock, scheduler, lambda _, r: namesrv.seen.append(r))
    scheduler.start(turn := Turn(scheduler, front))
    with bind("127.0.0.1", port, "") as listening:
        namesrv.address = f"127.0.0.1:{listening.getsockname()[1]}"
        (server,) = await listen(front, [listening])
        try:
            yield namesrv
        finally:
            server.close()
            turn.close()


@contextlib.asynccontextmanager
async def registered(*addresses, count=2, period=30_000):
    topics = {f"t{number}": TopicConfig(f"t{number}", 4, 4) for number in range(count)}
    settings = BrokerSettings(broker_name="one", namesrv_addr=addresses, register_name_server_period=period)
    registrar = Registrar(settings, "h:1", lambda: topics)

    def put(name):
        topics[name] = TopicConfig(name, 1, 1)
        registrar.changed(name)

    registrar.topics, registrar.put = topics, put
    await registrar.start()
    try:
        yield registrar
    finally:
        await registrar.stop()


@on_a_loop
async def test_every_name_server_follows_the_topics_until_the_broker_stops(tmp_path):
    async with name_server(tmp_path) as one, name_server(tmp_path) as two:
        async with registered(one.address, two.address) as registrar:
            assert one.routes.topics() == two.routes.topics() == ["t0", "t1"]
            registrar.put("t2")
            del registrar.topics["t0"]
            registrar.changed("t0")
            await registrar.wait_until_registered()
            assert one.routes.topics() == two.routes.topics() == ["t1", "t2"]
            del registrar.topics["t1"]
            registrar.changed()
            await registrar.wait_until_registered()
            assert one.routes.topics() == two.routes.topics() == ["t2"]
        assert one.routes.brokers() == two.routes.brokers() == {}


@on_a_loop
async def test_topics_made_one_by_one_are_sent_once_each_and_a_burst_together(tmp_path):
    async with name_server(tmp_path) as namesrv, registered(namesrv.address) as registrar:
        for number in range(500):
            registrar.put(f"single-{number}")
            await registrar.wait_until_registered()
        assert sum(len(request.body) for request in namesrv.seen) < 500 * 300
        namesrv.seen.clear()
        for number in range(module.MAX_JSON_TOPICS):
            registrar.put(f"burst-{number}")
        await registrar.wait_until_registered()
        (burst,) = [request for request in namesrv.seen if request.code != Request.QUERY_DATA_VERSION]
        assert burst.boolean("compressed")
        assert namesrv.routes.topics() == sorted(registrar.topics)


@on_a_loop
async def test_routes_return_after_a_restart_and_each_outage_is_logged_once(tmp_path, caplog, monkeypatch):
    failures, cause_of = [], module.cause_of
    monkeypatch.setattr(module, "cause_of", lambda error: failures.append(error) or cause_of(error))
    port = free_port()
    async with registered(f"127.0.0.1:{port}") as registrar:
        for outage in (1, 2):
            registrar.put(f"while-down-{outage}")
            await registrar.wait_until_registered()
            failures.clear()
            await until(lambda: len(failures) >= 10)
            async with name_server(tmp_path, port) as namesrv:
                await until(lambda: any(r.code == Request.QUERY_DATA_VERSION for r in namesrv.seen))
                assert namesrv.routes.topics() == sorted(registrar.topics)
                assert caplog.text.count("Connection refused") == outage


@on_a_loop
async def test_a_broker_that_was_given_up_on_registers_again(tmp_path):
    async with name_server(tmp_path) as namesrv, registered(namesrv.address):
        namesrv.clock.advance(module.LIVENESS_MS + 1)
        namesrv.tick()
        assert namesrv.routes.topics() == []
        await until(lambda: namesrv.routes.topics() == ["t0", "t1"])


@on_a_loop
async def test_a_name_server_that_never_answers_holds_up_no_other(tmp_path, monkeypatch):
    for name, seconds in [("REQUEST_TIMEOUT_S", 3600), ("START_TIMEOUT_S", 0.05), ("STOP_TIMEOUT_S", 0.05)]:
        monkeypatch.setattr(module, name, seconds)
    with bind("127.0.0.1", 0, "") as silent:
        addresses = [f"127.0.0.1:{silent.getsockname()[1]}"]
        async with name_server(tmp_path) as namesrv, registered(*addresses, namesrv.address) as registrar:
            registrar.put("t2")
            await until(lambda: "t2" in namesrv.routes.topics())


@on_a_loop
async def test_a_version_4_name_server_gets_single_registrations(tmp_path):
    def as_version_4(connection, request):
        reply = register(connection, request)
        reply.version = 407
        return reply

    async with name_server(tmp_path) as namesrv:
        register = namesrv.handlers[Request.REGISTER_BROKER]
        namesrv.handlers[Request.REGISTER_BROKER] = as_version_4
        async with registered(namesrv.address) as registrar:
            registrar.put("t0")
            registrar.put("t1")
            await registrar.wait_until_registered()
            assert [namesrv.route(name).queue_datas[0].read_queue_nums for name in ("t0", "t1")] == [1, 1]
    assert Request.REGISTER_TOPIC_IN_NAMESRV not in [request.code for request in namesrv.seen]


def test_a_failure_is_logged_again_when_its_cause_changes(caplog):
    link = module._NameServerLink("127.0.0.1:1", None)
    for cause in ("refused", "refused", "denied", "denied"):
        link._fail(cause)
    assert [message.rpartition(" ")[2] for message in caplog.messages] == ["refused", "denied"]


@on_a_loop
async def test_the_periodic_table_keeps_its_version_so_that_apache_keeps_a_wiped_permission(tmp_path):
    def versions():
        tables = [each.body for each in namesrv.seen if each.code == Request.REGISTER_BROKER]
        return [fastjson.decode(body, Registration).topics.data_version for body in tables]

    async with name_server(tmp_path) as namesrv, registered(namesrv.address, period=1) as registrar:
        registrar.put("t2")
        await registrar.wait_until_registered()
        sent = len(versions())
        await until(lambda: len(versions()) > sent + 1)
    assert versions()[-1] == versions()[0]
