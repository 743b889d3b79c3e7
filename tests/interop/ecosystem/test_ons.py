"""What Aliyun's client does that the tests shared by every client do not reach."""

import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import message, numbered, numbers, texts, with_clients

pytestmark = with_clients("ons")


def test_a_message_arrives_as_it_was_sent(client, line):
    body = bytes(range(256))
    [receipt] = client.producer().send(
        message(line, body, tag="已付", keys=["o-17"], properties={"城市": "杭州"})
    )

    [got] = client.consumer(line).wait_for(1)

    assert (got.id, got.topic, got.body, got.tag, got.keys) == (receipt.id, line, body, "已付", "o-17")
    assert (got.properties["城市"], got.offset) == ("杭州", 0)


@pytest.mark.parametrize("mode", ["send", "send_async"])
def test_each_receipt_has_the_id_of_its_message(client, topic, mode):
    receipts = client.producer().send(*numbered(topic, 100), mode=mode)
    got = {each.id: each.body.decode() for each in client.consumer(topic).wait_for(100)}
    assert [got[receipt.id] for receipt in receipts] == numbers(100)


def test_broadcast_gives_every_member_every_message(client, topic, group):
    members = [client.consumer(topic, group=group, broadcast=True) for _ in range(2)]
    producer = client.producer()

    # A broadcast member starts at the end of each queue, so it hears only what follows its first pull.
    def everyone_listens():
        producer.send(*[message(topic, "hello") for _ in range(4)])
        return all(len({each.queue for each in member.received()}) == 4 for member in members)

    wait_until(everyone_listens)
    producer.send(*numbered(topic, 20))

    wait_until(lambda: all(set(texts(member.received())) == {"hello", *numbers(20)} for member in members))
