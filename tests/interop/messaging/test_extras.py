"""Request-reply, traces and namespaces."""

import pytest

from harness.servers.processes import wait_until
from harness.wire.link import Link
from liftmq.protocol.codes import Request
from tests.interop.clients import EVERY, JAVA, message, texts, unique, with_clients

NAMESPACE = "MQ_INST_1234567890_BXa1b2c3"


@pytest.mark.parametrize(
    ("asker", "replier"),
    [("java4", "java5"), ("java5", "go"), ("go", "java4")],
)
def test_a_request_gets_its_own_reply(connect, server, line, topic, group, asker, replier):
    connect(replier, server).consumer(line, reply=True)
    producer = connect(asker, server).producer(group=group)
    if (
        asker == "go"
    ):  # It sends no heartbeat before a request, and until one no broker knows where replies go.
        producer.send(message(topic, "learns the broker's address"))
        with Link(server.broker_address) as link:
            wait_until(
                lambda: link.call(Request.GET_PRODUCER_CONNECTION_LIST, producerGroup=group).code == 0, 60
            )
    replies = [producer.request(message=message(line, question)) for question in ("price?", "价格?")]
    assert texts(replies) == ["re: price?", "re: 价格?"]


@with_clients(*JAVA)
def test_a_trace_records_the_send_and_the_consumption(client, java, admin, line, group):
    [receipt] = client.producer(trace=True).send(message(line, "traced"))
    client.consumer(line, group=group, trace=True).wait_for(1)
    traces = java.pull_consumer("RMQ_SYS_TRACE_TOPIC")

    def steps():
        entries = [entry for text in texts(traces.received()) for entry in text.split("\x02")]
        return {entry.split("\x01")[0] for entry in entries if receipt.id in entry}

    wait_until(lambda: steps() == {"Pub", "SubBefore", "SubAfter"})
    assert group in client.mqadmin("queryMsgTraceById", "-i", receipt.id)


@with_clients(*EVERY)
def test_a_namespace_keeps_topics_of_one_name_apart(client, admin):
    name = admin.new_topic(queues=1)
    inner = admin.new_topic(queues=1, name=f"{NAMESPACE}%{name}")
    client.producer(namespace=NAMESPACE).send(message(name, "inside"))
    client.producer().send(message(name, "outside"))

    assert texts(client.consumer(name, namespace=NAMESPACE).wait_for(1)) == ["inside"]
    assert texts(client.consumer(name).wait_for(1)) == ["outside"]
    assert (admin.stored(name), admin.stored(inner)) == (1, 1)


@with_clients(*JAVA, "ons")
def test_a_retry_stays_in_its_namespace(client, admin):
    name, group = unique("topic"), unique("group")
    admin.new_topic(queues=1, name=f"{NAMESPACE}%{name}")
    admin.retire(client.consumer(name, namespace=NAMESPACE, group=group), f"{NAMESPACE}%{group}")
    client.producer(namespace=NAMESPACE).send(message(name, "again", properties={"failures": 1}))

    got = client.consumer(name, namespace=NAMESPACE, group=group).wait_for(2)

    assert [(each.topic, each.retries) for each in got] == [(name, 0), (name, 1)]
