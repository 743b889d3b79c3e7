"""The SDK on real processes that come and go."""

import contextlib

import pytest

from harness.servers.processes import wait_until
from harness.servers.replica_set import ReplicaSet
from liftmq import Admin, SendError, SendRefusedError, UnreachableError
from tests.cli.client_support import liftmq
from tests.client.support import Cluster, numbers, take, take_until, texts, unique

pytestmark = pytest.mark.system

KEYS = [f"order-{number}" for number in range(12)]


def places(producer, topic):
    """Each key's queue, or None where its send is refused."""
    found = dict.fromkeys(KEYS)
    for key in KEYS:
        with contextlib.suppress(SendRefusedError):
            found[key] = producer.send(topic, key, order_key=key).queue
    return found


def send_until_stored(producer, topic, text, **options):
    def attempt():
        with contextlib.suppress(SendError):
            return producer.send(topic, text, **options)

    return wait_until(attempt, 60)


def test_losing_a_name_server_goes_unnoticed(masters, sdk):
    topic = sdk.topic(2)
    producer, consumer = sdk.producer(), sdk.consumer(topic)
    assert {producer.send(topic, "before").queue.broker_name for _ in range(4)} == {"broker-a", "broker-b"}

    masters.name_servers[0].kill()

    later = sdk.topic(1)
    producer.send(later, "later")
    sdk.producer().send(topic, "after")
    assert sorted(texts(take(consumer, 5))) == ["after"] + ["before"] * 4
    assert texts(take(sdk.consumer(later), 1)) == ["later"]
    with pytest.raises(UnreachableError, match="every name server"):
        sdk.admin.create_topic(unique("topic"), ordered=True)

    masters.whole()
    with Admin(masters.name_servers[0].address) as admin:
        assert admin.topic_status(later).messages == 1


def test_losing_a_master_moves_ordinary_traffic_and_no_key(masters, sdk):
    plain, pinned = sdk.topic(2), unique("topic")
    sdk.admin.create_topic(pinned, 2, ordered=True)
    producer, consumer = sdk.producer(retries=1), sdk.consumer(plain)
    before = {topic: places(producer, topic) for topic in (plain, pinned)}
    take(consumer, len(KEYS))

    masters.b.kill()
    for name_server in masters.name_servers:
        masters.wait_for_masters(name_server, 1)
    # Even a name server that has never heard of the lost master keeps the keys in place.
    masters.name_servers[0].restart()
    masters.wait_for_masters(masters.name_servers[0], 1)

    assert {producer.send(plain, text).queue.broker_name for text in numbers(8)} == {"broker-a"}
    assert sorted(texts(take(consumer, 8))) == numbers(8)
    late = sdk.producer(retries=0)
    for sender, topic in ((producer, plain), (producer, pinned), (late, pinned)):
        expected = {key: it if it.broker_name == "broker-a" else None for key, it in before[topic].items()}
        assert places(sender, topic) == expected
        assert None in expected.values()
    assert "missing broker" in liftmq("doctor", "-n", masters.address, "--topic", pinned, status=1).out

    masters.whole()
    wait_until(lambda: places(late, pinned) == before[pinned])
    wait_until(lambda: producer.send(plain, "back").queue.broker_name == "broker-b")
    take_until(consumer, lambda message: (message.text, message.queue.broker_name) == ("back", "broker-b"))


def test_a_pin_follows_changes_to_its_topic_and_ends_with_it(masters, sdk):
    topic = unique("topic")

    def queues():
        seen = []
        sdk.producer().send(topic, "x", selector=lambda queues: seen.extend(queues) or queues[0])
        return [f"{each.broker_name[-1]}{each.queue_id}" for each in seen]

    sdk.admin.create_topic(topic, 1, broker="broker-b", message_type="FIFO")
    sdk.admin.create_topic(topic, 2, move_keys=True)
    assert queues() == ["a0", "a1", "b0"]
    sdk.admin.update_topic(topic, writable=False, broker="broker-a", move_keys=True)
    assert queues() == ["b0"]
    sdk.admin.delete_topic(topic)
    sdk.admin.create_topic(topic, 1)
    assert queues() == ["a0", "b0"]


def test_a_slave_serves_consumers_while_its_master_is_down(masters, sdk):
    with masters.broker("broker-a", brokerRole="SLAVE", brokerId=1):
        topic, group = sdk.topic(1), unique("group")
        producer, consumer = sdk.producer(retries=0), sdk.consumer(topic, group=group, prefetch=1)
        before = places(producer, topic)
        on_a = {key for key in KEYS if before[key].broker_name == "broker-a"}
        wait_until(lambda: [each.lag_bytes for each in sdk.admin.cluster() if each.broker_id == 1] == [0])

        masters.a.kill()
        masters.wait_for_masters(masters.name_servers[0], 1)

        assert sorted(texts(take(consumer, len(KEYS)))) == sorted(KEYS)
        assert sorted(texts(take(sdk.consumer(topic), len(KEYS)))) == sorted(KEYS)
        assert sdk.admin.topic_status(topic).messages == len(KEYS)
        assert "broker-a: it has no master" in liftmq("doctor", "-n", masters.address, status=1).out
        # The slave keeps the broker in the route, so even a new producer leaves its keys alone.
        assert {key for key, queue in places(sdk.producer(retries=0), topic).items() if not queue} == on_a

        take(consumer, len(KEYS) - len(on_a))

        masters.whole()
        wait_until(lambda: sdk.admin.lag(group, topic).lag == 0, what="the master to learn the offsets")


def test_the_sdk_follows_a_change_of_master(tmp_path):
    with ReplicaSet(tmp_path) as replicas, (sdk := Cluster(replicas.address)).cleanup:
        topic = sdk.topic(1)
        producer = sdk.producer(timeout=1)
        # Left to themselves, their held requests and heartbeats would take minutes to time out.
        options = ({}, {"orderly": True}, {"lease": 30})
        consumers = [sdk.consumer(topic, timeout=300, **each) for each in options]

        def hand_over():
            sdk.admin.switch_master("broker-a")

        for number, change in enumerate((None, hand_over, "pause", "kill")):
            old = replicas.settled()
            if change is not None:
                (getattr(old, change) if isinstance(change, str) else change)()
                assert replicas.master(among=replicas.others(old)) is not old
            send_until_stored(producer, topic, str(number), order_key="key")
            for consumer in consumers:
                take_until(consumer, lambda message, number=number: message.text == str(number))
            assert sdk.admin.topic_status(topic).messages > number
            old.heal()

        replicas.settled()
        wait_until(lambda: len(sdk.admin.cluster()) == 2)
        producer.send_batch(topic, numbers(300))
        messages = sdk.cleanup.enter_context(Admin(replicas.address, timeout=30)).messages(topic)
        next(messages)
        replicas.settled().kill()
        replicas.master(among=[each for each in replicas.nodes if each.running])
        assert [each.body.decode() for each in messages][-300:] == numbers(300)
