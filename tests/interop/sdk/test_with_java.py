"""The SDK beside Apache's and Aliyun's Java clients, and under mqadmin."""

from contextlib import ExitStack

import pytest

from harness.servers.processes import Liftmq, wait_until
from liftmq.broker.metadata.locks import LOCK_LIFETIME_MS
from tests.client.support import PATIENCE, numbers, take, texts, unique
from tests.interop.clients import Client, message
from tests.interop.clients import texts as java_texts
from tests.interop.drivers import Driver


@pytest.fixture(scope="module")
def jvm(either_server, tmp_path_factory):
    """One for each server, because mqadmin keeps a client for the first name server that it is given."""
    driver = Driver("java5", tmp_path_factory.mktemp("java5"))
    yield driver
    driver.stop()


@pytest.fixture
def java(jvm, either_server):
    with ExitStack() as cleanup:
        yield Client(jvm, either_server.address, cleanup)


@pytest.mark.parametrize("orderly", [False, True])
def test_java_and_python_share_a_group_through_joins_and_leaves(cluster, java, either_server, orderly):
    topic, group = cluster.topic(7), unique("group")
    producer = cluster.producer()
    sent, seen, members = [], [], []
    # Apache's broker grants the late renewal of a lock that Java has given up, and then keeps it for 60 s.
    patience = 30 + (LOCK_LIFETIME_MS / 1000 if orderly and not isinstance(either_server, Liftmq) else 0)

    def send_some():
        for text in numbers(70, len(sent)):
            sent.append(text)
            producer.submit(topic, text, selector=lambda queues, text=text: queues[int(text) % 7])

    def join_python():
        consumer = cluster.consumer(topic, group=group, orderly=orderly)
        cluster.running(consumer, lambda message: seen.append(message.text), concurrency=2)
        members.append((consumer, lambda: [queue.queue_id for queue in consumer.queues()]))

    def join_java():
        consumer = java.consumer(topic, group=group, orderly=orderly)
        javas.append(consumer)
        members.append((consumer, lambda: (consumer.rebalance(), consumer.queues())[1]))

    def leave():
        consumer, _ = members.pop(0)
        if consumer in javas:
            # Its inbox goes with it, so it must have nothing left to receive.
            wait_until(all_have_arrived)
            seen.extend(java_texts(consumer.received()))
            javas.remove(consumer)
        consumer.close()

    def all_have_arrived():
        return set(sent) == {*seen, *(text for each in javas for text in java_texts(each.received()))}

    def is_split_evenly():
        shares = [queues() for _, queues in members]
        sizes = [len(share) for share in shares]
        return (
            sorted(queue for share in shares for queue in share) == [*range(7)]
            and max(sizes) - min(sizes) <= 1
        )

    javas = []
    for change in (join_python, join_java, join_python, leave, join_java, leave, leave):
        send_some()
        change()
        send_some()
        wait_until(is_split_evenly, patience)
    wait_until(all_have_arrived, patience)
    assert seen and javas[0].received()


@pytest.mark.parametrize("codec", ["zlib", "lz4", "zstd"])
def test_each_reads_what_the_other_compressed(cluster, java, codec):
    topic = cluster.topic(1)
    body = "价格\0".encode() * 50_000
    fields = {"tag": "已付", "keys": ["a", "b"], "properties": {"région": "欧洲"}}
    ours = cluster.producer(compression=codec).send(topic, body, **fields)
    [theirs] = java.producer(compression=codec.upper()).send(message(topic, body, **fields))
    in_java = java.consumer(topic, tags="已付").wait_for(2)
    in_python = take(cluster.consumer({topic: "已付"}), 2)
    assert [(it.id, it.body, it.keys, it.properties["région"]) for it in in_java] == [
        (sent, body, "a b", "欧洲") for sent in (ours.message_id, theirs.id)
    ]
    assert [(it.id, it.body, it.keys, it.properties) for it in in_python] == [
        (sent, body, ["a", "b"], fields["properties"]) for sent in (ours.message_id, theirs.id)
    ]


def test_an_order_key_picks_the_queue_that_aliyuns_client_picks(cluster, connect, either_server):
    topic = cluster.topic(7)
    # The hash of the last is the least int, which has no absolute value.
    keys = ["o-17", "order-20240101-000042", "订单-9", "😀", "zzzzzzzz", "polygenelubricants"]
    aliyun = connect("ons", either_server).producer()
    aliyun.send(*[message(topic, key, order_key=key) for key in keys])
    theirs = {it.text: (it.queue, it.order_key) for it in take(cluster.consumer(topic), len(keys))}
    producer = cluster.producer()
    assert theirs == {key: (producer.send(topic, "x", order_key=key).queue, key) for key in keys}


def test_requests_and_replies_cross_languages(cluster, java):
    to_java, to_python = cluster.topic(1), cluster.topic(1)
    producer = cluster.producer()
    java.consumer(to_java, reply=True)
    cluster.running(
        cluster.consumer(to_python), lambda request: producer.reply(request, request.text.upper())
    )
    assert producer.request(to_java, "price?", timeout=PATIENCE).body == b"re: price?"
    assert java.producer().request(message=message(to_python, "price?")).body == b"PRICE?"


def test_mqadmin_inspects_and_feeds_a_python_consumer(cluster, java):
    topic, group = cluster.topic(1), unique("group")
    seen = []
    cluster.running(cluster.consumer({topic: "a || b"}, group=group), seen.append)
    receipt = cluster.producer().send(topic, "x", tag="a")
    wait_until(lambda: cluster.committed(group, topic) == [1])
    [member] = cluster.admin.members(group).members

    assert "PYTHON" in java.mqadmin("consumerConnection", "-g", group)
    status = java.mqadmin("consumerStatus", "-g", group, "-i", member.client_id)
    assert "SubExpression: a || b" in status
    assert "commitOffset=1" in status
    found = java.mqadmin("queryMsgByUniqueKey", "-t", topic, "-i", receipt.message_id)
    assert receipt.message_id in found
    fed = java.mqadmin(
        "queryMsgById", "-t", topic, "-i", receipt.offset_id, "-g", group, "-d", member.client_id
    )
    assert "CR_SUCCESS" in fed
    assert texts(seen) == ["x", "x"]
