import shutil

import pytest

from harness.inprocess.rig import DAY, EVERY_HOUR, HOUR, SECOND, refused, send_request
from liftmq.protocol.codes import Request, Status

BIG = {
    "mapped_file_size_commit_log": 8 * 2**20,
    "mapped_file_size_consume_queue": 200_000,
    "max_index_num": 10**5,
}


def recall(rig, sent, topic="orders"):
    return rig.client.call(Request.RECALL_MESSAGE, topic=topic, recallHandle=sent.fields["recallHandle"])


@pytest.mark.parametrize(
    ("name", "value", "delay"),
    [
        ("DELAY", 3, 10 * SECOND),
        ("DELAY", 99, 2 * HOUR),
        ("TIMER_DELAY_SEC", 40 * 86_400, 40 * DAY),
        ("TIMER_DELAY_MS", 1234, 1234),
        ("TIMER_DELIVER_MS", None, 5 * DAY),
        ("__STARTDELIVERTIME", None, 5 * DAY),
    ],
)
def test_never_early_and_then_at_once(rig, name, value, delay):
    rig.client.send("orders", b"later", 2, **{name: value or rig.clock.now_ms() + delay}, TAGS="a", KEYS="k")
    rig.advance(delay - 1)
    assert rig.client.bodies("orders", 2) == []
    rig.advance(2)
    assert rig.client.bodies("orders", 2, expression="a") == rig.client.by_key("orders", "k") == [b"later"]


@pytest.mark.parametrize(
    "properties", [{"TIMER_DELIVER_MS": 5}, {"TIMER_DELAY_MS": 0}, {"DELAY": 0}, {"DELAY": -1}]
)
def test_a_past_time_is_delivered_at_once(rig, properties):
    rig.client.send("orders", **properties)
    assert rig.client.bodies("orders") == [b"body"]


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        ({"TIMER_DELAY_SEC": str(40 * 86_400 + 1)}, "timerMaxDelaySec"),
        ({"__STARTDELIVERTIME": str(2**63 - 1)}, "timerMaxDelaySec"),
        ({"TIMER_DELAY_MS": "soon"}, "integer"),
        ({"DELAY": "1.5"}, "integer"),
    ],
)
def test_refusals(rig, properties, reason):
    refused(rig.client.ask(send_request("orders", properties=properties)), Status.MESSAGE_ILLEGAL, reason)


def test_a_delivered_message_sent_on_is_not_delayed_again(rig):
    rig.client.send("orders", TIMER_DELAY_SEC=5)
    rig.advance(6 * SECOND)
    rig.client.send("audit", **rig.client.drain("orders")[0].properties())
    assert rig.client.bodies("audit") == [b"body"]


def test_timers_fire_by_time_and_then_by_arrival(rig):
    for body, delay in ((b"c", 2), (b"a", 1), (b"b", 1)):
        rig.client.send("orders", body, TIMER_DELAY_SEC=delay)
    rig.advance(HOUR)
    assert rig.client.bodies("orders") == [b"a", b"b", b"c"]


def send_timers(rig, count, delay_of):
    for number in range(count):
        rig.client.post(
            send_request("orders", b"%d" % number, properties={"TIMER_DELAY_MS": str(delay_of(number))})
        )
        if number % 1000 == 0:
            rig.settle()
    rig.settle()


def test_restarts_while_5000_fall_due_deliver_exactly_5000(make_rig):
    rig = make_rig(**BIG)
    send_timers(rig, 5000, lambda number: 1000 + number % 7)
    rig.clock.advance(2 * SECOND)
    for how in ("kill", "stop", "kill", "kill", "stop"):
        assert rig.ticker.tick()
        assert rig.ticker.tick()
        rig.restart(how)
    rig.advance()
    assert sorted(map(int, rig.client.bodies("orders"))) == list(range(5000))


def test_many_timers_live_on_disk(make_rig):
    rig = make_rig(**BIG)
    rig.store.schedule.run_length = 1000
    count = 1100
    send_timers(rig, count, lambda number: DAY + count - number)
    rig.checkpoint()
    (run,) = (rig.settings.store_path_root_dir / "liftmq" / "timers").iterdir()
    assert [each.unsaved for each in rig.store.schedule.runs.values()] == [None]
    rig.clock.advance(DAY - 60 * SECOND + 300)
    rig.advance()
    rig.restart()
    rig.advance(DAY)
    assert list(map(int, rig.client.bodies("orders"))) == list(reversed(range(count)))
    rig.restart("stop")
    rig.restart("stop")
    assert not run.exists()


@pytest.mark.parametrize("lose_snapshots", [False, True])
def test_timers_outlive_retention_with_their_recalls(make_rig, lose_snapshots):
    rig = make_rig(delete_when=EVERY_HOUR, file_reserved_time=48)
    sent = {
        body: rig.client.send("orders", body, TIMER_DELAY_SEC=days * 86_400, KEYS="k", x="y")
        for body, days in ((b"soon", 1), (b"kept", 30), (b"recalled early", 20), (b"recalled late", 21))
    }
    assert recall(rig, sent[b"recalled early"]).code == Status.SUCCESS
    rig.advance(DAY + 1)
    assert rig.client.bodies("orders") == [b"soon"]
    for round_number in range(3):
        rig.fill_segments(2)
        start = rig.store.log.start
        rig.run_retention(3 * DAY)
        assert rig.store.log.start > start
        rig.kill()
        if lose_snapshots:
            shutil.rmtree(rig.settings.store_path_root_dir / "liftmq" / "snapshots")
        rig.start()
        if round_number == 1:
            assert recall(rig, sent[b"recalled late"]).code == Status.SUCCESS
    assert rig.broker.timers.pending_count <= 5
    rig.advance(19 * DAY)
    assert rig.client.bodies("orders") == []
    rig.advance(DAY)
    (record,) = rig.client.drain("orders")
    assert (record.body, record.queue_offset, record.properties()["x"]) == (b"kept", 1, "y")
    assert rig.store.schedule.count == 0


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_recall_cancels_only_its_own_message(rig, how):
    first = rig.client.send("orders", b"first", TIMER_DELAY_SEC=14 * 86_400, UNIQ_KEY="reused")
    rig.client.send("orders", b"second", TIMER_DELAY_SEC=21 * 86_400, UNIQ_KEY="reused")
    for _ in range(2):
        assert recall(rig, first).fields == {"msgId": "reused"}
    rig.restart(how)
    rig.advance(30 * DAY)
    assert rig.client.bodies("orders") == [b"second"]


def test_recalls_that_are_refused(rig):
    sent = rig.client.send("orders", TIMER_DELAY_SEC=5)
    assert "recallHandle" not in rig.client.send("orders", DELAY=2).fields
    refused(recall(rig, sent, topic="other"), Status.ILLEGAL_OPERATION, "another topic")
    refused(
        rig.client.call(Request.RECALL_MESSAGE, topic="orders", recallHandle="x"), Status.ILLEGAL_OPERATION
    )
    rig.advance(6 * SECOND)
    refused(recall(rig, sent), Status.ILLEGAL_OPERATION, "too late")
    rig.restart(recall_message_enable=False)
    refused(recall(rig, sent), Status.NO_PERMISSION, "recallMessageEnable")


def test_setting_the_calendar_back_neither_delays_nor_repeats_timers(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    rig.client.send("orders", b"first", TIMER_DELAY_SEC=10 * 86_400)
    rig.fill_segments(2)
    rig.clock.advance(11 * DAY)
    rig.broker.timers.fire_due()
    rig.clock.advance(-11 * DAY)
    rig.client.send("orders", b"second", TIMER_DELAY_SEC=86_400)
    rig.run_retention(2 * HOUR)
    assert rig.store.log.start > 0
    rig.restart()
    rig.advance(DAY)
    assert rig.client.bodies("orders") == [b"first", b"second"]
    rig.advance(20 * DAY)
    assert rig.client.bodies("orders") == [b"first", b"second"]


def test_a_timer_that_can_no_longer_be_stored_holds_up_no_other(rig, caplog):
    size = 32_767
    while rig.client.ask(send_request("%RETRY%readers", properties={"DELAY": "1", "p": "x" * size})).code:
        size -= 10
    rig.client.send("orders", DELAY=2)
    rig.restart(region_id="a-longer-name-than-before")
    rig.advance(HOUR)
    assert rig.client.bodies("orders") == [b"body"]
    assert "set-aside" in caplog.text
