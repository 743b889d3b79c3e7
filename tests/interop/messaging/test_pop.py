"""Java 5's pop mode."""

import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import message, numbered, numbers, texts

CLUSTER = ("-c", "DefaultCluster")


def set_mode(java, topic, group, mode):
    assert "success" in java.mqadmin("setConsumeMode", *CLUSTER, "-t", topic, "-g", group, "-m", mode)


def join(java, topic, group, **options):
    return java.open("pop_consumer", {"topic": topic, "group": group, **options})


def test_members_share_one_queue_and_each_message_comes_once(java, admin, line, group):
    set_mode(java, line, group, "POP")
    members = [join(java, line, group, tags="t") for _ in range(2)]
    wait_until(lambda: all(each.pops() for each in members))
    producer = java.producer()
    producer.send(message(line, "unwanted", tag="other"))
    sent = 0
    while not all(each.received() for each in members):
        assert sent < 1000, "one member gets everything"
        producer.send(message(line, f"{sent:04}", tag="t"))
        sent += 1

    admin.wait_for_committed(group, line, [sent + 1])

    assert sorted(texts(members[0].received() + members[1].received())) == numbers(sent)


@pytest.mark.liftmq_only  # Apache has no dead letters in pop mode
def test_a_failed_message_returns_and_then_is_a_dead_letter(java, admin, line, group):
    java.mqadmin("updateSubGroup", *CLUSTER, "-g", group, "-r", 2)
    set_mode(java, line, group, "POP")
    body = b"compressed " * 1000
    hopeless, recovers = java.producer().send(
        message(line, body, properties={"failures": 99}),
        message(line, "recovers", properties={"failures": 1}),
    )

    got = join(java, line, group).wait_for(5)

    assert [each.retries for each in got if each.id == recovers.id] == [0, 1]
    tries = [each for each in got if each.id == hopeless.id]
    assert [(each.retries, each.topic, each.body) for each in tries] == [(n, line, body) for n in range(3)]
    assert tries[1].received_at - tries[0].received_at >= 1000
    admin.wait_for_committed(group, line, [2])
    admin.wait_for_topic(f"%DLQ%{group}")
    assert [each.id for each in java.pull_consumer(f"%DLQ%{group}").wait_for(1)] == [hopeless.id]


@pytest.mark.liftmq_only  # Apache tells no member of the change
def test_a_running_group_goes_from_pull_to_pop_and_back(java, admin, line, group):
    consumer, producer = join(java, line, group), java.producer()
    batch = numbered(line, 9)
    for step, mode in enumerate(["PULL", "POP", "PULL"]):
        set_mode(java, line, group, mode)
        wanted = (True, []) if mode == "POP" else (False, [0])
        wait_until(lambda wanted=wanted: (consumer.pops(), consumer.queues()) == wanted)
        producer.send(*batch[3 * step : 3 * step + 3])
        wait_until(lambda step=step: len(set(texts(consumer.received()))) == 3 * step + 3, timeout_s=90)
        admin.wait_for_committed(group, line, [3 * step + 3])


def test_an_ordered_pop_counts_each_delivery_whose_time_ran_out(java, line, group):
    java.producer().send(*numbered(line, 3))
    popper = join(java, line, group, orderly=True)

    for attempt in range(3):
        popper.pop(invisible=1000, attemptId=f"attempt {attempt}")

    got = popper.received()
    assert texts(got) == numbers(3) * 3
    assert [each.retries for each in got] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.liftmq_only  # It relies on what liftmq remembers of a deleted topic
def test_a_running_group_gets_all_of_a_topic_that_is_made_again(java, admin, line, group):
    set_mode(java, line, group, "POP")
    consumer, producer = join(java, line, group, start="LAST_OFFSET"), java.producer()
    wait_until(consumer.pops)
    producer.send(*[message(line, "old")] * 10)
    admin.wait_for_committed(group, line, [10])

    java.mqadmin("deleteTopic", *CLUSTER, "-t", line)
    admin.create_topic(topic=line, queues=1)
    admin.wait_for_topic(line)
    producer.send(*numbered(line, 15))

    assert sorted(texts(consumer.wait_for(25)[10:])) == numbers(15)
