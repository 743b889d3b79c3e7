"""Tables of topics, groups and queues are registered, listed and searched in steps."""

import asyncio
import itertools

import pytest

from harness.inprocess.clock import ManualClock
from liftmq.broker.core.journal import GroupSet, TopicSet
from liftmq.namesrv.route_table import LiveBroker, RouteTable
from liftmq.net.channel import ChannelPool
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.admin import GroupTable, TopicStats
from liftmq.protocol.bodies.common import DataVersion, GroupConfig, TopicConfig
from liftmq.protocol.bodies.routes import Registration, TopicList, TopicTable
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.extensions.growth import Inquiry, Plan, Report
from liftmq.protocol.remoting.command import Command
from tests.cluster.test_registrar import name_server, on_a_loop, registered, until

COUNT = 6000
NAMES = [f"t{number}" for number in range(COUNT)]
TOPICS = {name: TopicConfig(name, 1, 1) for name in NAMES}


def ask_in_several_turns(rig, code, body=b"", **fields):
    """Every look at the clock takes a millisecond, so a request that never yields is answered at once."""
    client, ticks = rig.connect(), itertools.count(rig.clock.monotonic_ms())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.clock, "monotonic_ms", lambda: next(ticks))
        opaque = client.post(Command(code, fields, body))
        rig.turn.finish()
        assert client.reply_to(opaque) is None
        rig.settle()
    rig.clock.advance(next(ticks) - rig.clock.monotonic_ms())
    reply = client.reply_to(opaque)
    assert reply.code == Status.SUCCESS, reply
    return reply.body


def test_all_topics_and_all_groups(rig):
    rig.broker.journal.record(*(TopicSet(each, 0) for each in TOPICS.values()))
    rig.broker.journal.record(*(GroupSet(GroupConfig(name)) for name in NAMES))

    topics = fastjson.decode(ask_in_several_turns(rig, Request.GET_ALL_TOPIC_CONFIG), TopicTable)
    assert topics.topic_config_table == rig.broker.topics.configs()
    code = Request.GET_ALL_SUBSCRIPTION_GROUP_CONFIG
    groups = fastjson.decode(ask_in_several_turns(rig, code), GroupTable)
    assert groups.subscription_group_table == rig.broker.groups.table
    assert fastjson.decode(ask_in_several_turns(rig, code, namesOnly="true"), GroupTable).group_names == NAMES
    for name, found in (("t7", ["t7"]), ("missing", [])):
        one = fastjson.decode(rig.client.call(code, onlyGroup=name).body, GroupTable)
        assert list(one.subscription_group_table) == found


def test_a_topic_of_many_queues_is_listed_and_grown(rig):
    rig.create_topic("orders", 4096)
    rig.client.send("orders", queue=4095)
    rig.client.commit("orders", 0)

    stats = ask_in_several_turns(rig, Request.GET_TOPIC_STATS_INFO, topic="orders")
    assert [each.max_offset for each in fastjson.decode(stats, TopicStats).offset_table.values()] == [
        0
    ] * 4095 + [1]
    plan = Plan("orders", rig.clock.now_ms(), {"broker-a": 4096}, 8192, 4096, 0)
    ask_in_several_turns(rig, Request.GROW_TOPIC, fastjson.encode(plan))
    assert rig.client.committed("orders", queue=8191) == 0
    for _ in range(4):
        rig.broker.growths.advance(plan)
    inquiry = fastjson.encode(Inquiry("orders", plan.id, {"readers": False}))
    report = fastjson.decode(ask_in_several_turns(rig, Request.QUERY_TOPIC_GROWTH, inquiry), Report)
    assert report.unfinished == {"readers": [4095]}


def test_a_registration_changes_no_route_before_its_last_step():
    routes = RouteTable(ManualClock())
    steps = routes.register_in_steps(LiveBroker("C", "one", 0, "h:1"), DataVersion(), TOPICS.items(), True)
    assert [routes.route("t0") for _ in steps] == [None] * 6
    assert routes.topics() == sorted(NAMES)


@on_a_loop
async def test_a_name_server_answers_others_while_it_reads_and_lists_large_tables(tmp_path):
    fields = {"clusterName": "C", "brokerName": "two", "brokerAddr": "h:2", "brokerId": "0"}
    large = Command(Request.REGISTER_BROKER, fields, fastjson.encode(Registration(TopicTable(TOPICS))))
    pool = ChannelPool()
    async with name_server(tmp_path) as namesrv, registered(namesrv.address, count=COUNT + 1):
        register, brokers_meanwhile = namesrv.handlers[Request.REGISTER_BROKER], []

        def watched(connection, request):
            reply = register(connection, request)
            brokers_meanwhile.append(list(namesrv.routes.brokers()))
            return reply

        await until(lambda: namesrv.routes.brokers())
        namesrv.handlers[Request.REGISTER_BROKER] = watched
        await pool.call(namesrv.address, large, 30)
        assert brokers_meanwhile == [["one"]]
        listed = await pool.call(namesrv.address, Command(Request.GET_ALL_TOPIC_LIST_FROM_NAMESERVER), 30)
        assert sorted(fastjson.decode(listed.body, TopicList).topic_list) == sorted([*NAMES, f"t{COUNT}"])
        await pool.close()
        await asyncio.sleep(0)
