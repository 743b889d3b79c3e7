import pytest

from tests.interop.clients import APACHE, message, now, texts, with_clients
from tests.interop.drivers import ClientError

DAY = 86_400_000


@with_clients(*APACHE)
def test_delay_levels_hold_messages_back(client, line):
    producer, consumer = client.producer(), client.consumer(line)
    producer.send(message(line, "at once"))
    consumer.wait_for(1)
    sent = now()
    producer.send(*[message(line, f"level {level}", delay_level=level, tag="t") for level in (2, 1)])

    _, first, second = consumer.wait_for(3)

    assert texts([first, second]) == ["level 1", "level 2"]
    assert first.received_at >= sent + 1000
    assert second.received_at >= sent + 2000
    assert (second.topic, second.tag, second.offset) == (line, "t", 2)


@pytest.mark.liftmq_only  # Apache may fire up to a second early, and ignores Aliyun's spelling
@with_clients("java5", "java4", "ons")
def test_timers_fire_in_time_order_and_never_early(client, line):
    producer, consumer = client.producer(), client.consumer(line)
    producer.send(message(line, "past", deliver_at=now() - DAY))
    consumer.wait_for(1)
    due = {"far": now() + 39 * DAY, "second": now() + 1700, "first": now() + 1200}
    receipts = producer.send(*[message(line, name, deliver_at=time) for name, time in due.items()])

    _, first, second = consumer.wait_for(3)

    assert texts(consumer.received()) == ["past", "first", "second"]
    assert [second.id, first.id] == [receipt.id for receipt in receipts[1:]]
    assert first.received_at >= due["first"]
    assert second.received_at >= due["second"]


def test_relative_timers(java, line):
    consumer, sent = java.consumer(line), now()
    java.producer().send(
        message(line, "seconds", properties={"TIMER_DELAY_SEC": 4}),
        message(line, "milliseconds", properties={"TIMER_DELAY_MS": 2000}),
    )

    first, second = consumer.wait_for(2)

    assert texts([first, second]) == ["milliseconds", "seconds"]
    assert first.received_at >= sent + 1000  # Apache rounds down to a second
    assert second.received_at >= sent + 3000


@with_clients("java5", pytest.param("ons", marks=pytest.mark.liftmq_only))
def test_a_timer_beyond_the_limit_is_refused(client, line):
    with pytest.raises(ClientError, match="CODE: 13"):
        client.producer().send(message(line, "too far", deliver_at=now() + 41 * DAY))


def test_a_recalled_timer_never_fires(java, admin, line):
    producer, due = java.producer(), now() + 2500
    recalled, _ = producer.send(
        message(line, "recalled", deliver_at=due), message(line, "kept", deliver_at=due + 1000)
    )

    assert producer.recall(topic=line, handle=recalled.recall_handle) == recalled.id

    assert texts(java.consumer(line).wait_for(1)) == ["kept"]
    assert admin.stored(line) == 1
    with pytest.raises(ClientError, match="CODE: 604"):
        producer.recall(topic=line, handle=recalled.recall_handle)
