"""Pops over restarts, damage and retention. tests/faults/simulated/simulation.py adds power cuts."""

import pytest

from harness.inprocess.popping import (
    INVISIBLE_MS,
    RESTARTS,
    Popper,
    attempts,
    bodies,
    lose_snapshots,
    popped_in,
)
from harness.inprocess.rig import EVERY_HOUR, HOUR, send_request
from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.codes import Status


@pytest.fixture
def rig(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    rig.create_topic("orders")
    return rig


def send(rig, *texts):
    for text in texts:
        rig.client.send("orders", text, __SHARDINGKEY=text[:1].decode())


@pytest.mark.parametrize("restart", RESTARTS.values(), ids=RESTARTS)
@pytest.mark.parametrize("ordered", [False, True])
def test_pops_acks_and_attempts_outlast_a_restart(rig, restart, ordered):
    reader = Popper(rig, ordered=ordered)
    send(rig, b"acked", b"held", b"failed", b"timed out")
    acked, held, failed, _ = reader.receive()
    reader.ack(acked)
    reader.act("renew", held, delay_ms=HOUR)
    reader.act("retry", failed, delay_ms=2 * INVISIBLE_MS)
    restart(rig)
    assert reader.receive() == []
    rig.advance(INVISIBLE_MS)
    assert attempts(reader.drain()) == [(b"timed out", 2)]
    assert reader.act("renew", held, failed, delay_ms=HOUR) == [True, False]
    rig.advance(INVISIBLE_MS)
    assert attempts(reader.drain()) == [(b"failed", 2)]
    reader.ack(held)
    restart(rig)
    rig.advance(HOUR)
    assert (reader.receive(), rig.client.committed("orders")) == ([], 4)


def test_a_log_that_begins_after_a_groups_first_pop_still_has_its_in_flight_messages(rig):
    reader = Popper(rig, invisible_ms=12 * HOUR)
    reader.receive()
    rig.fill_segments(2)
    rig.advance(2 * HOUR, ticks=0)
    rig.fill_segments(1)
    send(rig, b"acked", b"held")
    reader.ack(reader.receive()[0])
    rig.run_retention()
    assert rig.store.log.start > 0
    lose_snapshots(rig)
    assert reader.receive() == []
    rig.clock.advance(12 * HOUR)
    assert attempts(reader.receive()) == [(b"held", 2)]


@pytest.mark.parametrize("kept", [slice(-1), slice(-3, None)], ids=["no end", "no start"])
def test_a_whole_rewrite_makes_up_for_one_that_is_cut_short(rig, kept):
    reader = Popper(rig, invisible_ms=12 * HOUR)
    reader.receive()
    rig.fill_segments(2)
    rig.advance(2 * HOUR, ticks=0)
    rig.fill_segments(1)
    send(rig, *[b"x"] * 61)
    reader.receive(60)
    pop_state = rig.broker.pop_state
    changes = rig.broker.offsets.state() + pop_state.clock_state()
    changes += [change for each in pop_state.all() for change in pop_state.state_of(*each.row_key)]
    rig.broker.journal.append_applied(changes[kept])
    reader.receive()
    rig.run_retention()
    assert rig.store.log.start > 0
    lose_snapshots(rig)
    rig.clock.advance(12 * HOUR)
    assert (len(reader.drain()), rig.client.committed("orders")) == (61, 61)


def test_a_damaged_record_of_a_pop_costs_repeats_and_no_message(rig):
    reader = Popper(rig)
    reader.receive()
    send(rig, b"a", b"b")
    at = rig.store.log.end
    reader.receive(1)
    reader.ack(*reader.receive(1))
    rig.kill()
    with (rig.settings.store_path_root_dir / "commitlog" / f"{0:020}").open("r+b") as segment:
        segment.seek(at + 100)
        segment.write(b"\xff\xff")
    rig.start()
    assert bodies(reader.drain()) == [b"a", b"b"]


def test_a_message_that_is_out_outlives_retention_with_its_attempts(rig, caplog):
    reader = Popper(rig, invisible_ms=6 * HOUR)
    send(rig, b"held", b"acked", b"never received")
    reader.ack(reader.receive(2)[1])
    rig.fill_segments(2)
    rig.run_retention(2 * HOUR)
    assert rig.broker.topics.get("orders").queue(0).first == 3
    assert "readers missed 1 messages of queue orders/0" in caplog.text
    assert reader.receive() == []
    rig.advance(4 * HOUR)
    assert attempts(reader.drain()) == [(b"held", 2)]
    assert [each.lag for each in rig.broker.progress.each_queue("readers", "orders")] == [0]


@pytest.mark.parametrize(("ending", "dead"), [("ack", []), ("retry", [b"a1"]), ("timeout", [b"a1"])])
def test_an_ordered_message_that_retention_reaches_keeps_its_turn_until_it_fails(rig, ending, dead):
    rig.broker.groups.update(GroupConfig("readers", consume_message_orderly=True))
    reader = Popper(rig, invisible_ms=12 * HOUR)
    send(rig, b"a1", b"a2")
    (held,) = reader.receive(1)
    assert reader.receive() == []
    rig.fill_segments(2)
    rig.advance(2 * HOUR, ticks=0)
    rig.fill_segments(1)
    send(rig, b"a3")
    rig.run_retention()
    assert reader.receive() == []
    if ending == "timeout":
        rig.clock.advance(10 * HOUR)
    else:
        assert reader.act(ending, held) == [True]
    assert bodies(reader.drain()) == [b"a3"]
    assert rig.broker.pop_state.usage.messages == 0
    rig.clock.advance(10 * HOUR)
    rig.broker.timers.fire_due()
    rig.settle()
    assert rig.client.bodies("%DLQ%readers") == dead


def test_a_pop_is_answered_only_once_its_record_is_safe(rig):
    reader = Popper(rig)
    reply = reader.hold()
    opaque = rig.client.post(send_request("orders"))
    rig.store.watermarks.report_replicated(rig.store.log.end)
    rig.settle()
    assert rig.client.reply_to(opaque).code == Status.SUCCESS
    assert reply() is None
    rig.store.watermarks.report_replicated(rig.store.log.end)
    rig.settle()
    assert len(popped_in(reply())) == 1
