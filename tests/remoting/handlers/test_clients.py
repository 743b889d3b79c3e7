"""Heartbeats that are odd or large, and requests that name what cannot exist."""

import logging

import pytest

from harness.inprocess.rig import bodies, refused, send_request
from liftmq.broker.metadata import clients
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, Subscription
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.remoting.frames import encode_frame


def beat(client, *consumers, **options):
    return client.call(Request.HEART_BEAT, fastjson.encode(Heartbeat("c", [], list(consumers), **options)))


def test_a_short_heartbeat_keeps_the_subscriptions_and_asks_for_a_whole_one(rig):
    for tag in "ab":
        rig.client.send("orders", tag.encode(), TAGS=tag)
    rig.client.heartbeat("c", "readers", {"orders": "b"})
    assert beat(rig.client, ConsumerData("readers"), without_sub=True).fields == {"IS_SUB_CHANGE": "true"}
    assert bodies(rig.client.pull("orders", expression=None)) == [b"b"]
    assert beat(rig.client, ConsumerData("readers")).fields == {}
    assert rig.client.pull("orders", expression=None).code == Status.SUBSCRIPTION_NOT_EXIST


@pytest.mark.parametrize("name", ["consume_type", "message_model", "consume_from_where", "expression_type"])
def test_every_text_of_a_heartbeat_counts(rig, monkeypatch, name):
    monkeypatch.setattr(clients, "MAX_SUBSCRIPTIONS_SIZE", 10_000)
    data = ConsumerData("readers", subscription_data_set=[Subscription("orders")])
    assert beat(rig.client, data).code == Status.SUCCESS
    setattr(data if hasattr(data, name) else data.subscription_data_set[0], name, "x" * 10_000)
    refused(beat(rig.client, data), Status.SERVICE_NOT_AVAILABLE, "no room")


def test_bad_groups_cost_one_log_line_and_spare_the_others(rig, caplog):
    assert beat(rig.client, *[ConsumerData(".")] * 1000, ConsumerData("readers")).code == Status.SUCCESS
    assert rig.broker.clients.consumer_ids("readers") == ["c"]
    (line,) = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "999 more" in line
    refused(beat(rig.client, *[ConsumerData(".")] * 5000), Status.ILLEGAL_OPERATION, "4096 groups")


def test_conflicts_are_few_and_short(rig):
    rig.create_topic("orders")
    for name in "ab":
        rig.connect().heartbeat(name, "long", {"orders": "x" * 60_000 + name})
        rig.connect().heartbeat(name, "wide", {f"t{number}": name for number in range(100)})
    (conflict,) = rig.broker.clients.conflicts("long")
    assert len(conflict) < 600 and len(rig.broker.clients.conflicts("wide")) == 20


def test_an_overlong_expression_is_not_kept_and_its_pulls_are_told(rig):
    rig.create_topic("orders")
    rig.client.heartbeat("c", "readers", {"orders": "x" * 1_000_000})
    assert len(rig.broker.clients.subscription("readers", "orders").sub_string) == 65_537
    refused(rig.client.pull("orders", expression=None), Status.SUBSCRIPTION_PARSE_FAILED, "at most 65536")


@pytest.mark.parametrize("code", [29, 30, 31, 32, 208, 300])
def test_a_missing_topic_looks_empty_but_an_impossible_one_is_refused(rig, code):
    fields = {"queueId": 0, "timestamp": 0, "consumerGroup": "readers"}
    assert rig.client.call(code, topic="missing", **fields).code == Status.SUCCESS
    refused(rig.client.call(code, topic="../x", **fields), Status.INVALID_PARAMETER, "not allowed")


def test_the_list_of_members_names_the_cause(make_rig):
    client, code = make_rig(auto_create_subscription_group=False).client, Request.GET_CONSUMER_LIST_BY_GROUP
    refused(client.call(code, consumerGroup="a.b"), Status.INVALID_PARAMETER, "not allowed")
    refused(client.call(code, consumerGroup="g"), Status.SUBSCRIPTION_GROUP_NOT_EXIST, "group create g")


def test_only_a_group_that_existed_is_logged_as_deleted(rig, caplog):
    caplog.set_level(logging.INFO)
    rig.client.heartbeat("c", "readers")
    for name in ("readers", "never"):
        assert rig.client.call(Request.DELETE_SUBSCRIPTION_GROUP, groupName=name).code == Status.SUCCESS
    assert [line for line in caplog.messages if "deleted" in line] == ["group readers deleted"]


def test_a_send_whose_header_is_not_utf8_is_stored(rig):
    frame = encode_frame(send_request("orders", properties={"k": "@"})).replace(b"@", b"\xff")
    rig.client.connection.receive(frame)
    rig.settle()
    assert [record.properties()["k"] for record in rig.client.drain("orders")] == ["\ufffd"]
