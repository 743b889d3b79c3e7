import random

import pytest

from tests.interop.clients import (
    APACHE,
    BINARY_HEADERS,
    EVERY,
    JAVA,
    message,
    numbered,
    numbers,
    texts,
    unique,
    with_clients,
)
from tests.interop.drivers import ClientError

MAX_BODY = 4 << 20


@with_clients(*APACHE, *BINARY_HEADERS)
def test_a_message_arrives_as_it_was_sent(client, server, topic):
    body = bytes(range(256))
    properties = {"城市": "杭州 🚚", "quoted": 'a "b" \\ c\n{d:1}'}
    sent = message(topic, body, tag="已付", keys=["o-17", "u-4"], properties=properties, flag=-7, queue=2)
    [receipt] = client.producer().send(sent)

    [got] = client.consumer(topic).wait_for(1)

    assert (receipt.status, receipt.queue, receipt.offset) == ("SEND_OK", 2, 0)
    assert receipt.offset_id[:16] == f"7F000001{int(server.broker_address.split(':')[1]):08X}"
    assert (got.id, got.topic, got.body, got.queue, got.offset) == (receipt.id, topic, body, 2, 0)
    assert (got.tag, got.keys.split(), got.flag, got.retries) == ("已付", ["o-17", "u-4"], -7, 0)
    assert got.properties.items() >= (properties | {"CLUSTER": "DefaultCluster"}).items()


@with_clients(*APACHE, *BINARY_HEADERS)
@pytest.mark.parametrize("mode", ["send", "send_async"])
def test_each_receipt_names_the_place_of_its_message(client, topic, mode):
    receipts = client.producer().send(*numbered(topic, 200), mode=mode)

    got = sorted(client.consumer(topic).wait_for(200), key=lambda each: each.body)

    assert texts(got) == numbers(200)
    assert [(each.queue, each.offset) for each in got] == [(each.queue, each.offset) for each in receipts]
    for queue in range(4):
        offsets = sorted(each.offset for each in receipts if each.queue == queue)
        assert offsets == list(range(len(offsets)))


@with_clients(*EVERY, *BINARY_HEADERS)
def test_one_way_sends_arrive(client, topic):
    client.producer().send(*numbered(topic, 100), mode="send_oneway")
    assert sorted(texts(client.consumer(topic).wait_for(100))) == numbers(100)


@pytest.mark.liftmq_only
@with_clients(*JAVA)
def test_pipelined_sends_keep_their_order(client, line):
    first, *rest = numbered(line, 1000)
    producer = client.producer()
    producer.send(first)  # While it is still connecting, Java 5 can open a second connection.
    producer.send(*rest, mode="send_oneway")
    assert texts(client.consumer(line).wait_for(1000)) == numbers(1000)


@with_clients(*APACHE, *BINARY_HEADERS)
def test_a_batch_takes_consecutive_offsets_and_keeps_each_entry_apart(client, line):
    producer = client.producer()
    producer.send(message(line, "before"))
    batch = [message(line, text, tag=f"t{text}", properties={"n": text}) for text in numbers(40)]
    receipt = producer.send(*batch, mode="send_batch")

    got = sorted(client.consumer(line).wait_for(41), key=lambda each: each.offset)[1:]

    assert receipt.offset == 1
    assert len(set(receipt.offset_id.split(","))) == 40
    assert [(each.offset, each.body.decode(), each.tag, each.properties["n"]) for each in got] == [
        (offset, text, f"t{text}", text) for offset, text in enumerate(numbers(40), 1)
    ]


@with_clients(*JAVA, *BINARY_HEADERS, "ons")
def test_the_vip_port_serves_producers_and_consumers(client, admin, line, group):
    client.producer(vip=True).send(*numbered(line, 10))
    consumer = client.consumer(line, group=group, vip=True)
    assert texts(consumer.wait_for(10)) == numbers(10)
    consumer.close()
    admin.wait_for_committed(group, line, [10])


@with_clients(*EVERY)
def test_a_compressed_body_is_read_by_every_other_client(client, connect, server, line):
    body = b"order,paid,17.00\n" * 20_000
    client.producer().send(message(line, body))
    consumers = [connect(name, server).consumer(line) for name in EVERY]
    assert [consumer.wait_for(1)[0].body == body for consumer in consumers] == [True] * len(EVERY)


@with_clients(*JAVA)
@pytest.mark.parametrize("codec", ["LZ4", "ZSTD"])
def test_newer_codecs_pass_through(client, java, line, codec):
    body = b"order,paid,17.00\n" * 400_000  # over the size limit unless it travels compressed
    java.producer(compression=codec).send(message(line, body))
    assert [each.body == body for each in client.consumer(line).wait_for(1)] == [True]


@with_clients(*APACHE)
def test_a_body_near_the_limit_arrives_and_one_over_it_is_refused(client, admin, line):
    noise = random.Random(1).randbytes(MAX_BODY + 1)
    producer = client.producer()
    with pytest.raises(ClientError, match=r"(?i)code\W+13\b"):
        producer.send(message(line, noise))
    producer.send(message(line, noise[:-4096]))

    assert [each.body == noise[:-4096] for each in client.consumer(line).wait_for(1)] == [True]
    assert admin.stored(line) == 1


@with_clients(*EVERY)
def test_the_first_send_creates_its_topic(client, admin):
    topic = unique("new")
    client.producer().send(message(topic, "first"))
    admin.wait_for_topic(topic)

    assert admin.route(topic=topic) == {"broker-a": 4}
    assert texts(client.consumer(topic).wait_for(1)) == ["first"]


@pytest.mark.liftmq_only
def test_without_auto_creation_only_created_topics_take_sends(own_server, connect):
    server = own_server(autoCreateTopicEnable=False)
    admin = connect("java5", server).admin()
    topic = admin.new_topic()
    for name in APACHE:
        producer = connect(name, server).producer()
        with pytest.raises(ClientError, match="route info"):
            producer.send(message("absent", "lost"))
        producer.send(message(topic, name))

    assert "absent" not in admin.topics()
    assert admin.stored(topic) == len(APACHE)


@with_clients(*APACHE)
def test_a_received_message_can_be_sent_on_with_the_properties_it_came_with(client, admin, line):
    producer, onward = client.producer(), admin.new_topic(queues=1)
    producer.send(message(line, "first hop", tag="t", properties={"order": "o-17"}))
    [got] = client.consumer(line).wait_for(1)

    producer.send(message(onward, "second hop", tag="t", properties=got.properties))

    [again] = client.consumer(onward).wait_for(1)
    assert (again.id, again.body, again.properties["order"]) == (got.id, b"second hop", "o-17")
