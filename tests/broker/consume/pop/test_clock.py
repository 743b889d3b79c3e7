"""A calendar that was wrong does no lasting harm to invisible times."""

import pytest

from harness.inprocess.popping import INVISIBLE_MS, RESTARTS, Popper, attempts, popped_in, step_calendar
from harness.inprocess.replicas import FAILOVER, Tie, promote
from harness.inprocess.rig import DAY, HOUR, SECOND
from liftmq.protocol.codes import Request, Status
from tests.remoting.handlers.test_java_pops import about, batch_ack, pop


def assert_back_after(rig, reader, millis, attempt=2):
    assert reader.receive() == []
    rig.advance(millis - 1)
    assert reader.receive() == []
    rig.advance(1)
    assert attempts(reader.drain()) == [(b"a", attempt)]


@pytest.fixture
def reader(rig):
    rig.client.send("orders", b"a")
    return Popper(rig)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("restart", [lambda rig: None, *RESTARTS.values()], ids=["running", *RESTARTS])
def test_a_pop_made_while_the_clock_was_ahead_lasts_as_long_as_was_asked(rig, reader, restart, ordered):
    step_calendar(rig, DAY)
    reader.receive(invisible_ms=SECOND, ordered=ordered)
    step_calendar(rig, -DAY)
    restart(rig)
    assert_back_after(rig, reader, SECOND)


@pytest.mark.parametrize("action", ["renew", "retry"])
def test_so_does_a_renewal_or_a_retry(rig, reader, action):
    (held,) = reader.receive(invisible_ms=12 * HOUR)
    step_calendar(rig, 6 * HOUR)
    reader.act(action, held, delay_ms=SECOND)
    step_calendar(rig, -6 * HOUR)
    rig.restart()
    assert_back_after(rig, reader, SECOND)


def test_a_held_pop_wakes_when_such_a_pop_expires(rig, reader):
    step_calendar(rig, DAY)
    reader.receive(invisible_ms=SECOND)
    reply = reader.hold()
    step_calendar(rig, -DAY)
    rig.advance()
    rig.advance(SECOND)
    assert attempts(popped_in(reply())) == [(b"a", 2)]


@pytest.mark.parametrize("restart", RESTARTS.values(), ids=RESTARTS)
def test_a_pop_made_after_the_correction_is_not_cut_short_by_a_restart(rig, reader, restart):
    step_calendar(rig, DAY)
    reader.receive(invisible_ms=SECOND)
    rig.advance(SECOND)
    step_calendar(rig, -DAY)
    assert len(reader.receive()) == 1
    restart(rig)
    assert_back_after(rig, reader, INVISIBLE_MS, attempt=3)


@pytest.mark.parametrize("wrong", ["master", "slave"])
def test_a_new_master_keeps_an_invisible_time_whichever_clock_was_ahead(make_rig, wrong):
    old, new = make_rig(**FAILOVER), make_rig(**FAILOVER)
    promote(old)
    old.client.send("orders", b"a")
    tie = Tie(old, new).sync()
    step_calendar(old if wrong == "master" else new, DAY)
    Popper(old).receive()
    taken_at = old.clock.now_ms()
    tie.sync()
    new.advance()
    if wrong == "slave":
        step_calendar(new, taken_at - new.clock.now_ms())
    promote(new)
    assert_back_after(new, Popper(new), INVISIBLE_MS)


def test_javas_handles_tell_the_right_time_after_the_clock_was_a_year_ahead(rig, reader):
    step_calendar(rig, 365 * DAY + 1234)
    reader.drain()
    step_calendar(rig, -365 * DAY - 1234)
    for body in (b"b", b"c"):
        rig.client.send("orders", body)
    popped, now = rig.client.ask(pop()), rig.clock.now_ms()
    pop_time, invisible = int(popped.fields["popTime"]), int(popped.fields["invisibleTime"])
    assert now - HOUR <= pop_time <= now and pop_time + invisible == now + 10 * SECOND
    assert int(popped.fields["reviveQid"]) < 2**31
    changed = rig.client.ask(about(Request.CHANGE_MESSAGE_INVISIBLETIME, popped, 1, invisibleTime=SECOND))
    assert rig.client.ask(about(Request.ACK_MESSAGE, changed, 1)).code == Status.SUCCESS
    assert rig.client.ask(batch_ack(popped, b"\1", start=2)).code == Status.SUCCESS
    assert rig.client.committed("orders") == 3
