import threading

import pytest

from harness.servers.processes import wait_until
from tests.client.support import take, take_until, texts, unique


def test_leaving_commits_and_an_exception_rolls_back(cluster):
    topic = cluster.topic(1)
    producer = cluster.producer()
    with pytest.raises(KeyError), producer.transaction(topic, "raised"):
        raise KeyError
    with producer.transaction(topic, "withdrawn") as transaction:
        transaction.rollback()
    with producer.transaction(topic, "committed", tag="paid") as transaction:
        producer.send(topic, "meanwhile")
    producer.send(topic, "last")
    messages = take(cluster.consumer(topic), 3)
    assert texts(messages) == ["meanwhile", "committed", "last"]
    assert (messages[1].id, messages[1].tag) == (transaction.message_id, "paid")


def test_the_checker_of_a_later_producer_settles_what_was_left_in_doubt(cluster):
    topic, group = cluster.topic(1), unique("producers")
    with cluster.producer(group=group) as first:
        for text in ("no", "yes"):
            with first.transaction(topic, text, keys=text) as transaction:
                transaction.leave_to_checker()
    asked = []

    def checker(message):
        asked.append((message.topic, message.text, *message.keys))
        if asked.count(asked[-1]) == 1:
            raise ConnectionError("the database is down")
        return message.text == "yes"

    producer = cluster.producer(group=group, checker=checker)
    consumer = cluster.consumer(topic)
    assert texts(take(consumer, 1)) == ["yes"]
    wait_until(lambda: asked.count((topic, "no", "no")) >= 2)
    producer.send(topic, "last")
    assert "no" not in texts(take_until(consumer, lambda message: message.text == "last"))


def test_the_checker_is_not_asked_about_a_block_that_is_still_running(cluster):
    topic = cluster.topic(1)
    asked, witness_checked = [], threading.Event()

    def checker(message):
        asked.append(message.text)
        witness_checked.set()
        return False

    producer = cluster.producer(group=unique("producers"), checker=checker)
    with producer.transaction(topic, "slow"):
        # The broker checks the oldest first, so it has asked about the slow one by then.
        with producer.transaction(topic, "witness") as witness:
            witness.leave_to_checker()
        wait_until(witness_checked.is_set)
    assert texts(take(cluster.consumer(topic), 1)) == ["slow"]
    assert set(asked) == {"witness"}


def test_an_interrupt_leaves_the_outcome_to_the_checker(cluster):
    topic = cluster.topic(1)
    producer = cluster.producer(group=unique("producers"), checker=lambda message: True)
    with pytest.raises(KeyboardInterrupt), producer.transaction(topic, "committed locally"):
        raise KeyboardInterrupt
    assert texts(take(cluster.consumer(topic), 1)) == ["committed locally"]
