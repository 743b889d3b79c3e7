import re

import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import (
    APACHE,
    BINARY_HEADERS,
    EVERY,
    JAVA,
    message,
    now,
    numbered,
    numbers,
    texts,
    with_clients,
)
from tests.interop.drivers import ClientError

# Clients rebalance unprompted every 20 s and hold a pull for 15 s. Sooner than this, the broker told them.
PROMPTLY = 10


def to_each_queue(topic, text):
    return [message(topic, f"{text} {queue}", queue=queue) for queue in range(4)]


def wait_for_shares(members, shares):
    wait_until(lambda: sorted(member.queues() for member in members) == shares, PROMPTLY, what=shares)


@with_clients(*EVERY)
def test_a_send_wakes_a_held_pull(client, line):
    producer, consumer = client.producer(), client.consumer(line)
    for count, each in enumerate(numbered(line, 5), 1):
        producer.send(each)
        assert texts(consumer.wait_for(count, PROMPTLY)) == numbers(count)


@with_clients(*APACHE)
def test_members_share_the_queues_as_they_come_and_go(client, admin, topic, group):
    producer, first = client.producer(), client.consumer(topic, group=group)
    wait_for_shares([first], [[0, 1, 2, 3]])

    second = client.consumer(topic, group=group)
    wait_for_shares([first, second], [[0, 1], [2, 3]])
    producer.send(*to_each_queue(topic, "shared"))
    for member in first, second:
        assert sorted(texts(member.wait_for(2))) == [f"shared {queue}" for queue in member.queues()]

    second.close()
    wait_for_shares([first], [[0, 1, 2, 3]])
    producer.send(*to_each_queue(topic, "alone"))
    wait_until(lambda: set(texts(first.received())) >= {f"alone {queue}" for queue in range(4)}, PROMPTLY)


def test_a_killed_member_loses_its_queues(connect, driver, server, java, topic, group):
    survivor = java.consumer(topic, group=group)
    victim = connect("go", server).consumer(topic, group=group)
    wait_for_shares([survivor, victim], [[0, 1], [2, 3]])
    driver("go").stop()
    wait_for_shares([survivor], [[0, 1, 2, 3]])


@with_clients(*APACHE)
def test_broadcast_gives_every_member_every_message(client, topic, group):
    members = [client.consumer(topic, group=group, broadcast=True) for _ in range(2)]
    client.producer().send(*numbered(topic, 40))
    assert [sorted(texts(member.wait_for(40))) for member in members] == [numbers(40)] * 2


@with_clients(*EVERY)
def test_a_group_resumes_where_it_committed(client, admin, line, group):
    producer, consumer = client.producer(), client.consumer(line, group=group)
    producer.send(*numbered(line, 10))
    consumer.wait_for(10)
    admin.wait_for_committed(group, line, [10])
    consumer.close()

    producer.send(message(line, "while away"))

    assert texts(client.consumer(line, group=group).wait_for(1)) == ["while away"]
    assert texts(client.consumer(line).wait_for(11))[-1:] == ["while away"], (
        "another group has its own offsets"
    )


@with_clients(*APACHE)
def test_a_new_group_at_the_last_offset_misses_nothing_on_a_young_topic(client, line):
    client.producer().send(message(line, "before the first rebalance"))
    assert texts(client.consumer(line, start="LAST_OFFSET").wait_for(1)) == ["before the first rebalance"]


@with_clients(*APACHE, *BINARY_HEADERS)
def test_a_pull_consumer_reads_each_queue_in_order_and_commits(client, admin, topic, group):
    client.producer().send(*[each for queue in range(4) for each in numbered(topic, 25, queue=queue)])
    consumer = client.pull_consumer(topic, group=group)

    got = consumer.wait_for(100)
    consumer.commit()

    assert [texts(each for each in got if each.queue == queue) for queue in range(4)] == [numbers(25)] * 4
    admin.wait_for_committed(group, topic, [25] * 4)


@with_clients(*JAVA)
def test_a_pull_consumer_seeks(client, line):
    client.producer().send(*numbered(line, 10))
    consumer = client.pull_consumer(line)
    consumer.wait_for(10)

    consumer.seek(queue=0, offset=7)

    assert texts(consumer.wait_for(13, timeout=30))[10:] == numbers(10)[7:]
    with pytest.raises(ClientError, match="max offset = 10"):
        consumer.seek(queue=0, offset=11)


@with_clients(*JAVA)
def test_offsets_are_found_by_time(client, line):
    producer, admin = client.producer(), client.admin()
    producer.send(*numbered(line, 3))
    sent = now()
    wait_until(lambda: now() > sent + 1)
    producer.send(*numbered(line, 2))
    stored = [each.stored_at for each in client.consumer(line).wait_for(5)]

    times = [0, stored[2] + 1, stored[3], stored[4] + 1]
    assert [admin.search_offset(topic=line, queue=0, time=time) for time in times] == [0, 3, 3, 5]
    assert admin.offsets(topic=line) == [[0, 5]]
    assert admin.earliest_store_time(topic=line, queue=0) == stored[0]


@with_clients(*JAVA)
def test_messages_are_found_by_id_and_by_key(client, topic, line):
    admin = client.admin()
    receipts = client.producer().send(
        message(line, "other topic", keys=["o-1"]),
        message(topic, "created", keys=["o-1", "用户-9"]),
        message(topic, "paid", keys=["o-1"]),
        message(topic, "other order", keys=["o-2"]),
    )
    wait_until(lambda: admin.stored(topic) == 3)

    assert admin.view(topic=topic, id=receipts[2].offset_id).body == b"paid"
    assert admin.view(topic=topic, id=receipts[1].id).body == b"created"
    assert sorted(texts(admin.query(topic=topic, key="o-1"))) == ["created", "paid"]
    assert texts(admin.query(topic=topic, key="用户-9")) == ["created"]
    with pytest.raises(ClientError, match="no message"):
        admin.query(topic=topic, key="o-3")


@pytest.mark.liftmq_only
def test_members_that_disagree_are_named_in_the_log(connect, server, line, group):
    connect("java4", server).consumer(line, group=group, instance=f"{group}-one", tags="paid")
    connect("go", server).consumer(line, group=group, instance=f"{group}-two", tags="refunded")

    words = [f"@{group}-one", f"@{group}-two", "paid", "refunded"]
    wait_until(lambda: any(all(word in entry for word in words) for entry in server.output.splitlines()))


@pytest.mark.liftmq_only
def test_members_that_share_a_client_id_are_named_in_the_log(connect, server, line, group):
    for name in JAVA:
        connect(name, server).consumer(line, group=group, instance=f"{group}-twin")

    wait_until(lambda: re.search(rf"WARNING.*(share.*@{group}-twin|@{group}-twin.*share)", server.output))


@with_clients(*JAVA)
def test_one_pull_brings_at_most_32_messages(client, admin, line):
    client.producer().send(*numbered(line, 50), mode="send_batch")
    wait_until(lambda: admin.stored(line) == 50)
    consumer = client.pull_consumer(line, pull_batch_size=50)
    assert texts(wait_until(consumer.drain)) == numbers(32)
