import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import EVERY, now, numbered, numbers, texts, with_clients


@pytest.fixture
def midway(java, line):
    """The time between the first five and the last five of ten messages in `line`."""
    producer, messages = java.producer(), numbered(line, 10)
    producer.send(*messages[:5])
    time = now() + 1
    wait_until(lambda: now() > time)
    producer.send(*messages[5:])
    return time


def consume_all_and_leave(client, admin, line, group):
    consumer = client.consumer(line, group=group)
    consumer.wait_for(10)
    consumer.close()
    admin.wait_for_committed(group, line, [10])


@with_clients(pytest.param("java4", marks=pytest.mark.liftmq_only), "java5")
def test_an_offline_group_is_reset_to_a_time(client, admin, line, group, midway):
    consume_all_and_leave(client, admin, line, group)

    printed = client.mqadmin("resetOffsetByTime", "-g", group, "-t", line, "-s", midway)

    assert ["broker-a", "0", "5"] in [row.split() for row in printed.splitlines()], printed
    assert admin.committed(group=group, topic=line) == [5]
    assert texts(client.consumer(line, group=group).wait_for(5)) == numbers(10)[5:]


def test_running_groups_are_reset_to_a_time(connect, server, java, admin, line, group, midway):
    # All at once, since each client pauses for up to half a minute before it obeys.
    consumers = {name: connect(name, server).consumer(line, group=group + name) for name in EVERY}
    for name in consumers:
        admin.wait_for_committed(group + name, line, [10])

    for name in consumers:
        printed = java.mqadmin("resetOffsetByTime", "-g", group + name, "-t", line, "-s", midway)
        assert "Exception" not in printed

    replayed = {name: sorted(texts(each.wait_for(15, timeout=60)[10:])) for name, each in consumers.items()}
    assert replayed == dict.fromkeys(consumers, numbers(10)[5:])


def test_one_queue_is_reset_to_an_offset(java, server, admin, line, group, midway):
    consume_all_and_leave(java, admin, line, group)

    java.mqadmin(
        "resetOffsetByTime",
        "-g",
        group,
        "-t",
        line,
        "-s",
        "now",
        "-b",
        server.broker_address,
        "-q",
        0,
        "-o",
        8,
    )

    assert texts(java.consumer(line, group=group).wait_for(2)) == numbers(10)[8:]
