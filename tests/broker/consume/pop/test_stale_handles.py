"""A handle or an attempt id belongs to one generation of its topic and group, one reset and one master."""

import pytest

from harness.inprocess.popping import (
    INVISIBLE_MS,
    RESTARTS,
    Popper,
    attempts,
    bodies,
    popped_in,
    step_calendar,
)
from harness.inprocess.replicas import FAILOVER, Tie, promote
from harness.inprocess.rig import DAY, HOUR
from liftmq.protocol.codes import Request
from liftmq.protocol.extensions import pop

ACTIONS = ("ack", "renew", "retry", "release", "bury")


def reset(rig, timestamp=0):
    rig.client.call(
        Request.INVOKE_BROKER_TO_RESET_OFFSET,
        group="readers",
        topic="orders",
        timestamp=timestamp,
        isForce="true",
    )


def make_topic_again(rig):
    rig.broker.topics.delete("orders")
    rig.client.send("orders", b"a")


ENDINGS = {
    "reset": reset,
    "topic": make_topic_again,
    "group": lambda rig: rig.broker.groups.delete("readers", with_offsets=True),
}


def holds(reader, message):
    return [action for action in ACTIONS if reader.act(action, message) == [True]]


@pytest.mark.parametrize("restart", RESTARTS.values(), ids=RESTARTS)
@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_a_handle_from_an_earlier_generation_acks_nothing_and_claims_nothing(rig, end, restart):
    """The clock stands still, so nothing but the last pop id keeps the next from being the same."""
    rig.client.send("orders", b"a")
    reader = Popper(rig)
    (stale,) = reader.receive()
    end(rig)
    rig.settle()
    restart(rig)
    (fresh,) = reader.receive()
    assert fresh.receipt[:2] == stale.receipt[:2] and holds(reader, stale) == []
    reader.ack(fresh)
    restart(rig)
    assert holds(reader, stale) == []
    assert holds(reader, fresh) == ["ack", "bury"]


def test_an_ack_of_what_a_reset_skipped_is_no_success(rig):
    rig.client.send("orders", b"a")
    reader = Popper(rig)
    (stale,) = reader.receive()
    reset(rig, timestamp=-1)
    assert reader.receive() == [] and holds(reader, stale) == []


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_an_attempt_id_from_an_earlier_generation_repeats_nothing(rig, end):
    rig.client.send("orders", b"a")
    reader = Popper(rig)
    reader.receive(attempt_id="x")
    end(rig)
    assert len(reader.receive(attempt_id="y")) == 1
    assert reader.receive(attempt_id="x") == []


def test_an_attempt_id_whose_messages_are_visible_again_is_a_new_delivery(rig):
    rig.client.send("orders", b"a")
    reader = Popper(rig)
    for attempt in (1, 2, 3):
        assert attempts(reader.receive(attempt_id="x")) == [(b"a", attempt)]
        rig.clock.advance(INVISIBLE_MS)


def test_a_handle_whose_record_a_failover_lost_holds_no_other_message(make_rig):
    old, new = make_rig(**FAILOVER), make_rig(**FAILOVER)
    promote(old)
    old.create_topic("orders")
    Tie(old, new).sync().cut()
    old.client.send("orders", b"lost")
    (stale,) = Popper(old).receive()
    step_calendar(new, old.clock.now_ms() - new.clock.now_ms())
    promote(new)
    new.client.send("orders", b"another")
    reader = Popper(new)
    (fresh,) = reader.receive()
    assert fresh.receipt[:2] == stale.receipt[:2] and holds(reader, stale) == []
    reader.ack(fresh)
    assert holds(reader, stale) == []


@pytest.mark.parametrize("restart", [lambda rig: None, *RESTARTS.values()], ids=["running", *RESTARTS])
@pytest.mark.parametrize("queue_id", [pop.ALL_QUEUES, 1])
@pytest.mark.parametrize("start", ["latest", "time"])
def test_an_online_group_gets_all_of_a_topic_that_is_made_again(rig, start, queue_id, restart):
    rig.create_topic("orders", queues=2)
    reader = Popper(
        rig, start=pop.LATEST if start == "latest" else rig.clock.now_ms() + DAY, queue_id=queue_id
    )
    reader.receive()
    rig.advance(HOUR)
    reply = reader.hold()
    rig.client.send("orders", b"old", 1)
    reader.ack(*popped_in(reply()))
    rig.broker.topics.delete("orders")
    rig.create_topic("orders", queues=2)
    for body in (b"a", b"b"):
        rig.client.send("orders", body, 1)
    restart(rig)
    assert bodies(reader.drain()) == [b"a", b"b"]
    assert Popper(rig, group="newcomers", start=pop.LATEST).receive() == []
