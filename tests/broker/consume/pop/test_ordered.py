import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper, attempts, bodies, popped_in
from harness.inprocess.rig import DAY, HOUR, SECOND
from liftmq.broker.consume.pop import picker
from liftmq.protocol.bodies.common import GroupConfig


@pytest.fixture
def reader(rig):
    rig.create_topic("orders")
    rig.broker.groups.update(GroupConfig("readers", consume_message_orderly=True, retry_max_times=2))
    return Popper(rig)


def send(rig, text):
    """Each word is a message, whose first letter is its group."""
    for word in text.split():
        rig.client.send("orders", word.encode(), __SHARDINGKEY=word[0])


def words(messages):
    return b" ".join(bodies(messages)).decode()


def test_a_stuck_group_holds_up_only_itself(rig, reader):
    send(rig, "a1 a2 b1 a3 c1 b2")
    (stuck,) = reader.receive(1)
    assert words(reader.drain(max_count=1)) == "b1 c1 b2"
    send(rig, " ".join(f"a{number}" for number in range(4, 300)) + " b3")
    assert words(reader.receive(wait_ms=SECOND)) == "b3"
    reader.ack(stuck)
    assert words(reader.drain()) == " ".join(f"a{number}" for number in range(2, 300))


def test_an_ack_wakes_the_pop_that_waits_for_the_next_of_the_group(rig, reader):
    send(rig, "a1 a2")
    (first,) = reader.receive(1)
    reply = reader.hold()
    reader.ack(first)
    assert attempts(popped_in(reply())) == [(b"a2", 1)]


def test_delivery_restarts_at_the_first_that_is_unacknowledged(rig, reader):
    send(rig, "a1 a2 a3 a4 a5")
    a1, _, a3, a4 = reader.receive(4)
    reader.ack(a1, a3)
    rig.advance(INVISIBLE_MS)
    (again,) = reader.receive(1)
    assert attempts([again]) == [(b"a2", 2)]
    assert reader.act("ack", a4) + reader.act("renew", a4, delay_ms=HOUR) == [False, False]
    assert reader.receive() == []
    reader.ack(again)
    assert attempts(reader.drain()) == [(b"a3", 1), (b"a4", 1), (b"a5", 1)]


def test_acks_out_of_order_count_once_the_first_is_there(rig, reader):
    send(rig, "a1 a2 a3")
    for message in reversed(reader.receive()):
        reader.ack(message)
    rig.advance(DAY)
    assert (reader.receive(), rig.client.committed("orders")) == ([], 3)


def test_a_retry_waits_until_nobody_has_the_rest_of_the_batch(rig, reader):
    send(rig, "a1 a2")
    first, second = reader.receive()
    reader.act("retry", first)
    reply = reader.hold()
    reader.act("release", second)
    assert attempts(popped_in(reply())) == [(b"a1", 2), (b"a2", 1)]


def test_only_the_message_that_fails_becomes_a_dead_letter(rig, reader):
    send(rig, "a1 a2 a3")
    for attempt in (1, 2, 3):
        assert [each.attempt for each in reader.receive()] == [attempt, 1, 1]
        rig.advance(INVISIBLE_MS)
    assert attempts(reader.receive(wait_ms=SECOND)) == [(b"a2", 1), (b"a3", 1)]
    assert rig.client.bodies("%DLQ%readers") == [b"a1"]


def test_messages_with_no_group_keep_their_queues_order(rig, reader):
    for body in (b"1", b"2"):
        rig.client.send("orders", body)
    (first,) = reader.receive(1)
    assert reader.receive() == []
    reader.ack(first)
    assert words(reader.receive()) == "2"


def test_a_group_that_is_not_ordered_ignores_message_groups(rig, reader):
    send(rig, "a1 a2")
    other = Popper(rig, group="others")
    assert words(other.receive(1) + other.receive(1)) == "a1 a2"


def test_past_its_bound_the_queue_waits_and_loses_nothing(rig, reader, monkeypatch):
    monkeypatch.setattr(picker, "MAX_TRACKED_PER_POP_TOPIC", 4)
    send(rig, "a1 a2 a3 a4 a5 a6 b1")
    (first,) = reader.receive(1)
    assert reader.receive() == reader.receive() == []
    assert rig.broker.pop_state.usage.messages == 2
    reader.ack(first)
    assert words(reader.drain()).replace(" b1", "") == "a2 a3 a4 a5 a6"
    assert rig.client.committed("orders") == 7


def test_a_group_is_not_stuck_when_the_calendar_goes_back(rig, reader):
    send(rig, "a1 a2")
    reader.receive()
    rig.advance(INVISIBLE_MS)
    reader.receive(0)
    rig.clock.advance(-HOUR)
    assert words(reader.receive()) == "a1 a2"
