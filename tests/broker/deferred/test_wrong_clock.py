"""A wrong calendar does timers, half messages, resends and the key index no lasting harm."""

import pytest

from harness.inprocess.pending import checks, recall, set_calendar
from harness.inprocess.replicas import SLAVE, Tie
from harness.inprocess.rig import DAY, HOUR, SECOND, refused
from liftmq.protocol.bodies.common import TopicConfig
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.errors import Refusal
from liftmq.protocol.names import RESEND_WINDOW

YEAR = 365 * DAY


@pytest.mark.parametrize("has_others", [False, True])
def test_a_delivered_timer_cannot_be_recalled_after_a_step_back(rig, has_others):
    sent = rig.client.send("orders", TIMER_DELAY_SEC=4)
    rig.advance(5 * SECOND)
    set_calendar(rig, -5 * SECOND)
    if has_others:
        rig.client.send("audit", TIMER_DELAY_SEC=1)
    refused(recall(rig, sent), Status.ILLEGAL_OPERATION, "too late")


def test_a_delay_is_not_cut_short_by_a_step_that_is_undone_before_the_next_tick(rig):
    rig.advance()
    rig.advance(HOUR)
    rig.clock._start += 60 * SECOND
    rig.client.send("orders", TIMER_DELAY_SEC=10)
    rig.clock._start -= 60 * SECOND
    rig.advance(SECOND)
    assert rig.client.bodies("orders") == []
    rig.advance(11 * SECOND)
    assert rig.client.bodies("orders") == [b"body"]


def test_a_step_back_that_is_shorter_than_a_delay_makes_it_late_by_that_step(rig):
    rig.client.send("orders", TIMER_DELAY_SEC=90)
    set_calendar(rig, -40 * SECOND)
    rig.advance(129 * SECOND)
    assert rig.client.bodies("orders") == []
    rig.advance(SECOND + 1)
    assert rig.client.bodies("orders") == [b"body"]


@pytest.mark.parametrize("how", [None, "kill", "stop"])
@pytest.mark.parametrize("lead", [60 * SECOND, YEAR])
def test_delays_that_began_ahead_pass_in_their_own_time_and_a_named_time_stands(rig, lead, how):
    rig.client.send("failed")
    set_calendar(rig, lead)
    rig.client.send_back(rig.client.drain("failed")[0])
    rig.client.send("orders", b"level", DELAY=3)
    delayed = rig.client.send("orders", b"delay", TIMER_DELAY_SEC=10)
    recalled = rig.client.send("orders", b"recalled", TIMER_DELAY_SEC=10)
    rig.client.send("orders", b"named", TIMER_DELIVER_MS=rig.clock.now_ms() + 10 * SECOND)
    halves = [rig.client.prepare("orders", TIMER_DELAY_SEC=10), rig.client.prepare("orders", DELAY=3)]
    set_calendar(rig, -lead)
    rig.client.send("audit", DELAY=18)
    for half in halves:
        rig.client.end_transaction(half, SysFlag.COMMIT)
    assert recall(rig, recalled).code == Status.SUCCESS
    if how:
        rig.restart(how)
        rig.advance()
    rig.advance(9 * SECOND)
    assert rig.client.bodies("orders") == rig.client.bodies("%RETRY%readers") == []
    rig.advance(2 * SECOND)
    assert rig.client.bodies("orders") == [b"level", b"delay", b"half", b"half"]
    refused(recall(rig, delayed), Status.ILLEGAL_OPERATION, "too late")
    rig.restart()
    rig.advance(lead + 2 * HOUR)
    assert rig.client.bodies("orders") == [b"level", b"delay", b"half", b"half", b"named"]
    assert rig.client.bodies("%RETRY%readers") == rig.client.bodies("audit") == [b"body"]
    assert rig.store.schedule.count == 0


def test_a_calendar_that_is_behind_for_a_while_makes_no_timer_early(rig):
    rig.client.send("orders", TIMER_DELAY_SEC=86_400)
    set_calendar(rig, -YEAR)
    rig.advance(HOUR)
    set_calendar(rig, YEAR)
    rig.advance(23 * HOUR - 1)
    assert rig.client.bodies("orders") == []
    rig.advance(2)
    assert rig.client.bodies("orders") == [b"body"]


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_an_early_delivery_whose_recall_was_not_written_is_not_repeated(rig, make_rig, how):
    slave = make_rig(**SLAVE)
    set_calendar(rig, DAY)
    rig.client.send("orders", DELAY=1)
    set_calendar(rig, -DAY)
    rig.clock.advance(2 * SECOND)
    rig.store.commit()
    rig.store.log.make_room(1000)
    room = rig.store.log.segment_end
    # The log has room for the delivery alone.
    rig.store.log.segment_end = rig.store.log.end + 400
    rig.store.log.allocator.release()
    with pytest.raises(Refusal):
        rig.broker.timers.fire_due()
    rig.store.log.segment_end = room
    assert rig.broker.timers.fired == 1
    rig.settle()
    rig.restart(how)
    Tie(rig, slave).sync()
    assert slave.store.schedule.count == rig.store.schedule.count
    rig.advance(2 * DAY)
    assert rig.client.bodies("orders") == [b"body"]


@pytest.mark.parametrize("how", [None, "kill", "stop"])
def test_checks_planned_while_the_calendar_was_ahead_are_made(rig, how):
    set_calendar(rig, YEAR)
    rig.client.prepare("orders", UNIQ_KEY="checked")
    assert len(checks(rig, 6 * SECOND)) == 1
    rig.client.prepare("orders", UNIQ_KEY="immune", CHECK_IMMUNITY_TIME_IN_SECONDS=45)
    set_calendar(rig, -YEAR)
    if how:
        rig.restart(how)
        rig.advance()
    assert checks(rig, 29 * SECOND) == []
    assert [each.fields["transactionId"] for each in checks(rig, SECOND)] == ["checked"]
    assert [each.fields["transactionId"] for each in checks(rig, 15 * SECOND)] == ["immune"]


def test_a_resend_window_that_began_ahead_lasts_its_own_time(rig):
    rig.broker.topics.update(TopicConfig("orders", 1, 1, attributes={RESEND_WINDOW: "300"}))
    set_calendar(rig, YEAR)
    rig.client.send("orders", b"first", UNIQ_KEY="ID")
    set_calendar(rig, -YEAR)
    rig.advance(299 * SECOND)
    rig.client.send("orders", b"resent", UNIQ_KEY="ID")
    rig.advance(2 * SECOND)
    rig.client.send("orders", b"reused", UNIQ_KEY="ID")
    assert rig.client.bodies("orders") == [b"first", b"reused"]


def test_a_message_stored_while_the_calendar_was_behind_hides_none_from_a_search(rig):
    rig.client.send("audit")
    rig.advance(HOUR)
    rig.client.send("orders", b"right", KEYS="k")
    set_calendar(rig, -DAY)
    rig.client.send("orders", b"behind", KEYS="k")
    set_calendar(rig, DAY)
    assert rig.client.by_key("orders", "k", begin=rig.clock.now_ms() - SECOND) == [b"right"]
    assert rig.client.by_key("orders", "k", end=rig.clock.now_ms() - HOUR) == [b"behind"]
