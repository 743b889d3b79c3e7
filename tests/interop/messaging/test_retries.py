import pytest

from tests.interop.clients import EVERY, JAVA, message, texts, with_clients


def dead_letters(java, admin, group):
    admin.wait_for_topic(f"%DLQ%{group}")
    return java.pull_consumer(f"%DLQ%{group}").wait_for(1)


@with_clients(*EVERY)
def test_a_failed_message_returns_after_a_delay_and_then_is_a_dead_letter(
    client, java, admin, line, known_group
):
    body = b"compressed " * 1000
    consumer = client.consumer(line, group=known_group, tags="t", max_retries=2)
    hopeless, recovers = client.producer().send(
        message(line, body, tag="t", keys=["o-1"], properties={"failures": 99}),
        message(line, "recovers", tag="t", properties={"failures": 1}),
    )

    got = consumer.wait_for(5, timeout=30)
    [dead] = dead_letters(java, admin, known_group)

    assert [each.retries for each in got if each.id == recovers.id] == [0, 1]
    tries = [each for each in got if each.id == hopeless.id]
    assert [(each.retries, each.topic, each.body) for each in tries] == [(n, line, body) for n in range(3)]
    assert tries[1].received_at - tries[0].received_at >= 1000
    assert (dead.id, dead.body, dead.keys.strip(), dead.properties["RETRY_TOPIC"]) == (
        hopeless.id,
        body,
        "o-1",
        line,
    )
    assert len(consumer.received()) == 5
    assert admin.stored(line) == 2


@with_clients(*EVERY)
def test_an_orderly_consumer_gives_up_at_its_limit_and_moves_on(client, java, admin, line, known_group):
    client.producer().send(message(line, "poison", properties={"failures": 99}), message(line, "next"))

    tries = 4 if client.name == "go" else 3  # the client does the counting
    got = client.consumer(line, group=known_group, orderly=True, max_retries=2).wait_for(tries + 1)

    assert texts(got) == ["poison"] * tries + ["next"]
    assert texts(dead_letters(java, admin, known_group)) == ["poison"]


@pytest.mark.liftmq_only  # with checks this frequent, Apache publishes a commit more than once
@with_clients(*JAVA)
def test_a_delayed_or_transactional_message_is_retried_like_any_other(client, line, known_group):
    producer, consumer = client.producer(), client.consumer(line, group=known_group)
    producer.send(message(line, "delayed", delay_level=1, properties={"failures": 1}))
    outcome = {"local": "commit", "check": "commit", "failures": 1}
    producer.send_in_transaction(message=message(line, "committed", properties=outcome))

    got = consumer.wait_for(4)

    assert sorted((each.body, each.retries) for each in got) == [
        (b"committed", 0),
        (b"committed", 1),
        (b"delayed", 0),
        (b"delayed", 1),
    ]
