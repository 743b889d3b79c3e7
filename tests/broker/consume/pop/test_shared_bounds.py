"""No one group can use up a bound that all groups share, and a failed read makes no answer false."""

import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper, bodies, fill
from harness.inprocess.rig import SECOND, refused
from liftmq.broker.consume import long_polling
from liftmq.broker.consume.pop import attempt_ids, held_pops, opening, picker, redelivery
from liftmq.protocol.codes import Status


@pytest.fixture
def other(rig):
    rig.create_topic("orders")
    return Popper(rig, group="others")


def test_in_flight_messages_over_many_topics(rig, other, monkeypatch):
    monkeypatch.setattr(picker, "MAX_TRACKED", 12)
    monkeypatch.setattr(picker, "MAX_TRACKED_PER_GROUP", 6)
    for topic in ("orders", "a", "b"):
        fill(rig, 4, topic=topic)
    assert [len(Popper(rig, topic).receive()) for topic in "ab"] == [4, 2]
    refused(rig.client.ask(Popper(rig).request()), Status.FLOW_CONTROL, "6 in all")
    assert len(other.receive()) == 4
    rig.broker.topics.delete("a")
    assert len(Popper(rig).receive()) == 4


def test_queues(rig, other, monkeypatch):
    monkeypatch.setattr(opening, "MAX_POP_QUEUES", 8)
    rig.create_topic("wide", queues=4)
    Popper(rig, "wide").receive()
    refused(rig.client.ask(Popper(rig).request()), Status.ILLEGAL_OPERATION, "4 queues")
    assert other.receive() == []


def test_held_pops(rig, other, monkeypatch):
    monkeypatch.setattr(held_pops, "MAX_HELD", 4)
    greedy = Popper(rig)
    greedy.hold(), greedy.hold()
    refused(rig.client.ask(greedy.request(wait_ms=SECOND)), Status.FLOW_CONTROL, "half")
    other.hold()
    rig.advance(20 * SECOND)
    greedy.hold()


def test_the_filters_of_held_pops(rig, other, monkeypatch):
    monkeypatch.setattr(long_polling, "MAX_HELD_FILTERS_SIZE", 20)
    greedy = Popper(rig)
    greedy.hold(expression="a" * 10), greedy.hold(expression="a" * 10)
    refused(rig.client.ask(greedy.request(wait_ms=SECOND, expression="b")), Status.FLOW_CONTROL, "half")
    other.hold(expression="c" * 10)


def test_attempt_ids(rig, other, monkeypatch):
    monkeypatch.setattr(attempt_ids, "MAX_ATTEMPT_IDS", 4)
    fill(rig, 20)
    (lost,) = other.receive(1, attempt_id="x")
    greedy = Popper(rig)
    taken = [greedy.receive(1, attempt_id=str(number))[0].receipt for number in range(10)]
    assert other.receive(1, attempt_id="x")[0].receipt == lost.receipt
    assert greedy.receive(1, attempt_id="9")[0].receipt == taken[9]
    assert greedy.receive(1, attempt_id="0")[0].receipt != taken[0]


def test_popped_messages_are_delivered_though_a_dead_letter_cannot_be_read(rig, other, monkeypatch):
    def fail(*given):
        raise OSError("the disk is gone")

    rig.client.send("orders", b"spent")
    other.receive(max_retries=0)
    rig.client.send("orders", b"good")
    rig.advance(INVISIBLE_MS)
    with monkeypatch.context() as patch:
        patch.setattr(redelivery, "read_record", fail)
        assert bodies(other.receive(max_retries=0)) == [b"good"]
        refused(rig.client.ask(other.request(max_retries=0)), Status.SYSTEM_ERROR)
    assert other.receive(max_retries=0) == []
    assert rig.client.bodies("%DLQ%others") == [b"spent"]
