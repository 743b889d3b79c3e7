"""Stock mqadmin, 4.9.x and 5.x. resetOffsetByTime is in test_replay.py."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import JAVA, message, numbered, numbers, texts, unique, with_clients

pytestmark = with_clients(*JAVA)

CLUSTER = ("-c", "DefaultCluster")


@pytest.fixture
def mqadmin(client):
    def run(*words):
        printed = client.mqadmin(*words)
        assert "\tat " not in printed, printed  # it reports a failure as a stack trace
        return printed

    return run


def rows(printed, first):
    """The cells of each line that starts with the cell `first`."""
    return [cells for line in printed.splitlines() if (cells := line.split())[:1] == [first]]


def values(printed, separator):
    pairs = (line.partition(separator) for line in printed.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def shown_message(printed):
    shown = values(printed, ":")
    body_file = Path(shown["Message Body Path"])
    body = body_file.read_text()
    body_file.unlink()
    return shown["Topic"], shown["Tags"], shown["Keys"], int(shown["Queue Offset"]), body


@pytest.fixture
def behind(client, admin, line, group):
    """A group, now offline, that consumed six of ten messages."""
    producer, consumer = client.producer(), client.consumer(line, group=group)
    messages = numbered(line, 10)
    producer.send(*messages[:6])
    consumer.wait_for(6)
    consumer.close()
    admin.wait_for_committed(group, line, [6])
    producer.send(*messages[6:])
    wait_until(lambda: admin.stored(line) == 10)
    return SimpleNamespace(topic=line, group=group)


@pytest.mark.liftmq_only  # Apache 5.x lacks a figure that mqadmin 4.x reads
def test_cluster_list(mqadmin, server):
    [row] = rows(mqadmin("clusterList"), "DefaultCluster")
    assert row[1:4] == ["broker-a", "0", server.broker_address]
    assert re.fullmatch(r"V5_\d+_\d+", row[4])
    [row] = rows(mqadmin("clusterList", "-m"), "DefaultCluster")
    assert row[1] == "broker-a"
    assert [cell.isdigit() for cell in row[2:]] == [True] * 4


def test_broker_status_counts_sends(mqadmin, client, server, line):
    def stored():
        return int(values(mqadmin("brokerStatus", "-b", server.broker_address), ":")["msgPutTotalTodayNow"])

    before = stored()
    client.producer().send(*numbered(line, 7))
    wait_until(lambda: stored() >= before + 7)  # the figure is sampled, so it may lag


def test_get_broker_config(mqadmin, server):
    config = values(mqadmin("getBrokerConfig", "-b", server.broker_address), "=")
    assert (config["brokerName"], config["transactionCheckInterval"]) == ("broker-a", "500")
    assert config["listenPort"] == server.broker_address.split(":")[1]


def test_update_topic_then_list_route_and_status(mqadmin, client, admin, server):
    topic = unique("topic")
    assert "success" in mqadmin("updateTopic", *CLUSTER, "-t", topic, "-r", 3, "-w", 3)
    admin.wait_for_topic(topic)
    client.producer().send(*numbered(topic, 5, queue=1))
    wait_until(lambda: admin.stored(topic) == 5)

    assert topic in mqadmin("topicList").split()
    route = json.loads(re.sub(r"\b0:", '"0":', mqadmin("topicRoute", "-t", topic)))
    assert route["brokerDatas"][0]["brokerAddrs"] == {"0": server.broker_address}
    assert route["queueDatas"][0].items() >= {"readQueueNums": 3, "writeQueueNums": 3, "perm": 6}.items()
    status = rows(mqadmin("topicStatus", "-t", topic), "broker-a")
    assert [row[1:4] for row in status] == [["0", "0", "0"], ["1", "0", "5"], ["2", "0", "0"]]

    mqadmin("updateTopic", "-b", server.broker_address, "-t", topic, "-r", 6, "-w", 6)
    wait_until(lambda: admin.route(topic=topic) == {"broker-a": 6})


def test_a_deleted_topic_leaves_nothing_behind(mqadmin, client, admin, behind):
    assert mqadmin("deleteTopic", *CLUSTER, "-t", behind.topic).count("success") == 2
    assert behind.topic not in mqadmin("topicList").split()

    admin.new_topic(queues=1, name=behind.topic)

    assert admin.offsets(topic=behind.topic) == [[0, 0]]
    assert admin.committed(group=behind.group, topic=behind.topic) == [0]
    client.producer().send(message(behind.topic, "new life"))
    assert texts(client.consumer(behind.topic, group=behind.group).wait_for(1)) == ["new life"]


def test_update_sub_group_switches_consumption(mqadmin, client, line, group):
    assert "success" in mqadmin("updateSubGroup", *CLUSTER, "-g", group, "-s", "false", "-r", 3)
    client.producer().send(message(line, "held"))
    barred = client.consumer(line, group=group)
    wait_until(barred.queues)
    client.consumer(line).wait_for(1)

    assert barred.received() == []
    assert re.search(r"retryMaxTimes\s*=\s*3\b", mqadmin("getConsumerConfig", "-g", group))

    mqadmin("updateSubGroup", *CLUSTER, "-g", group, "-s", "true")
    assert texts(barred.wait_for(1)) == ["held"]


@pytest.mark.liftmq_only  # Apache 5.x keeps the offsets when mqadmin 4.x asks
def test_delete_sub_group(mqadmin, client, admin, behind):
    assert "success" in mqadmin("deleteSubGroup", *CLUSTER, "-g", behind.group, "-r", "true")
    assert f"%RETRY%{behind.group}" not in admin.topics()
    assert texts(client.consumer(behind.topic, group=behind.group).wait_for(10)) == numbers(10)


def test_consumer_progress_and_stats_all_show_the_backlog(mqadmin, behind):
    progress = mqadmin("consumerProgress", "-g", behind.group)
    assert rows(progress, behind.topic)[0][1:6] == ["broker-a", "0", "10", "6", "4"]
    assert re.search(r"Diff Total: 4\b", progress)

    [row] = rows(mqadmin("statsAll", "-t", behind.topic), behind.topic)
    assert row[1:3] == [behind.group, "4"]


def test_connections_and_status_name_each_client(mqadmin, client, connect, server, line, group):
    client.consumer(line, group=group, instance=f"{group}-java", tags="a||b")
    connect("ons", server).consumer(line, group=group, instance=f"{group}-ons", tags="a||b")
    client.producer(group=group, instance=f"{group}-producer").send(message(line, "hello"))

    client_id, _ = [client.client_id(group, f"{group}-{kind}") for kind in ("java", "ons")]
    connections = mqadmin("consumerConnection", "-g", group)
    assert sorted(re.findall(rf"@{group}-(\w+)\S*\s+127.0.0.1:\d+\s+JAVA", connections)) == ["java", "ons"]
    assert re.search(rf"{line}.*a\|\|b", connections)
    assert "CLUSTERING" in connections

    wait_until(lambda: f"@{group}-producer" in client.mqadmin("producerConnection", "-g", group, "-t", line))

    status = mqadmin("consumerStatus", "-g", group, "-i", client_id)
    assert re.search(rf"consumerGroup\s*: {group}\b", status)
    assert re.search(rf"Topic: {line}\s.*SubExpression: a\|\|b", status)


def test_consumer_status_reaches_a_go_client(mqadmin, client, connect, server, line, group):
    wait_until(connect("go", server).consumer(line, group=group, instance=group).queues)
    client_id = client.client_id(group, group)
    assert re.search(rf"Topic: {line}\s", mqadmin("consumerStatus", "-g", group, "-i", client_id))


def test_an_offline_group_has_no_connections(client, behind):
    assert "CODE: 206" in client.mqadmin("consumerConnection", "-g", behind.group)


def test_message_queries(mqadmin, client, admin, line):
    _, receipt = client.producer().send(
        message(line, "other"), message(line, "wanted", tag="t", keys=["o-1"])
    )
    wait_until(lambda: admin.stored(line) == 2)
    expected = (line, "[t]", "[o-1]", 1, "wanted")
    topic_for_5x = ("-t", line) if client.name == "java5" else ()

    assert shown_message(mqadmin("queryMsgById", "-i", receipt.offset_id, *topic_for_5x)) == expected
    assert shown_message(mqadmin("queryMsgByUniqueKey", "-t", line, "-i", receipt.id)) == expected
    assert (
        shown_message(mqadmin("queryMsgByOffset", "-t", line, "-b", "broker-a", "-i", 0, "-o", 1)) == expected
    )
    [row] = rows(mqadmin("queryMsgByKey", "-t", line, "-k", "o-1"), receipt.id)
    assert row[1:3] == ["0", "1"]


def test_a_message_is_tracked_and_pushed_to_one_consumer(mqadmin, client, admin, line, group):
    [receipt] = client.producer().send(message(line, "again"))
    consumer = client.consumer(line, group=group, instance=group)
    admin.wait_for_committed(group, line, [1])
    query = ("queryMsgByUniqueKey", "-t", line, "-i", receipt.id)

    tracked = client.mqadmin(*query)
    assert shown_message(tracked)[-1] == "again"
    assert f"consumerGroup={group}, trackType=CONSUMED," in tracked

    client_id = client.client_id(group, group)
    assert "CR_SUCCESS" in mqadmin(*query, "-g", group, "-d", client_id)
    assert texts(consumer.received()) == ["again"] * 2
