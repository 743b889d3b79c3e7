"""Retention's copy of a half message or a timer is that message."""

import shutil

import msgspec
import pytest

from harness.inprocess.pending import checks, recall
from harness.inprocess.rig import DAY, EVERY_HOUR, SECOND, log_offset_of, refused, send_request
from liftmq.protocol.bodies.common import TopicConfig
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.message.recall import RecallHandle
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import RESEND_WINDOW

COMMIT, ROLLBACK = SysFlag.COMMIT, SysFlag.ROLLBACK


@pytest.fixture
def rig(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR)
    rig.broker.topics.update(TopicConfig("orders", 1, 1, attributes={RESEND_WINDOW: str(30 * 86_400)}))
    return rig


def copy(rig):
    """The original stays."""
    before = rig.store.log.end
    while not rig.broker.state.rewrite_pending(before):
        pass
    rig.settle()


def remove(rig):
    before = rig.store.log.end
    rig.fill_segments(2)
    rig.run_retention(4 * DAY)
    assert rig.store.log.start > before


def stop(rig):
    rig.restart("stop")


def kill(rig):
    rig.restart("kill")


def rebuild(rig):
    rig.kill()
    shutil.rmtree(rig.settings.store_path_root_dir / "liftmq" / "snapshots")
    rig.start()


HISTORIES = [
    (copy,),
    (copy, kill),
    (copy, copy, copy, stop),
    (remove,),
    (remove, remove, stop),
    (remove, remove, rebuild),
]


@pytest.fixture(params=HISTORIES, ids=lambda steps: "-".join(step.__name__ for step in steps))
def retain(request, rig):
    return lambda: [step(rig) for step in request.param]


def test_a_receipt_commits_or_rolls_back_once_with_or_without_its_id(rig, retain):
    halves = [rig.client.prepare("orders", b"%d" % number) for number in range(4)]
    retain()
    for number, half in enumerate(halves):
        if number < 2:
            half.fields["transactionId"] = ""
        outcome = ROLLBACK if number % 2 else COMMIT
        refused(rig.client.end_transaction(half, outcome, "others"), Status.ILLEGAL_OPERATION, "group")
        assert rig.client.end_transaction(half, outcome).code == Status.SUCCESS
        refused(rig.client.end_transaction(half, COMMIT), Status.ILLEGAL_OPERATION, "first outcome")
    records = rig.client.drain("orders")
    assert [record.body for record in records] == [b"0", b"2"]
    assert "__FIRST_PLACE" not in records[0].properties()
    assert not rig.broker.transactions.pending


def test_a_check_names_the_original_and_its_answer_outlives_further_copies(rig, retain):
    half = rig.client.prepare("orders")
    retain()
    (check,) = checks(rig, 6 * SECOND)
    assert check.fields["offsetMsgId"] == half.fields["msgId"]
    assert check.fields["tranStateTableOffset"] == half.fields["queueOffset"]
    retain()
    assert rig.client.end_transaction(check, COMMIT).code == Status.SUCCESS
    assert rig.client.bodies("orders") == [b"half"]


def test_a_resend_gets_the_first_receipt_until_a_rollback(rig, retain):
    half = rig.client.prepare("orders", UNIQ_KEY="half")
    timer = rig.client.send("orders", b"timer", UNIQ_KEY="timer", TIMER_DELAY_SEC=20 * 86_400)
    retain()
    assert rig.client.prepare("orders", UNIQ_KEY="half").fields == half.fields
    assert rig.client.send("orders", UNIQ_KEY="timer", TIMER_DELAY_SEC=20 * 86_400).fields == timer.fields
    rig.client.end_transaction(half, ROLLBACK)
    again = rig.client.prepare("orders", b"again", UNIQ_KEY="half")
    copy(rig)
    refused(rig.client.end_transaction(half, COMMIT), Status.ILLEGAL_OPERATION, "first outcome")
    assert rig.client.end_transaction(again, COMMIT).code == Status.SUCCESS
    assert rig.client.prepare("orders", UNIQ_KEY="half").fields == again.fields
    assert rig.client.bodies("orders") == [b"again"]


def test_a_copy_does_not_lengthen_the_resend_window(rig):
    rig.client.prepare("orders", UNIQ_KEY="half")
    rig.advance(29 * DAY)
    copy(rig)
    rig.advance(2 * DAY)
    rig.client.prepare("orders", UNIQ_KEY="half")
    assert len(rig.broker.transactions.pending) == 2


def listed(rig, code):
    return msgspec.msgpack.decode(rig.client.call(code).body)["items"]


def test_an_operators_page_and_a_recall_handle_still_hold(rig, retain):
    half = rig.client.prepare("orders")
    sent = [rig.client.send("orders", b"%d" % days, TIMER_DELAY_SEC=days * 86_400) for days in (20, 21, 22)]
    halves, timers = listed(rig, Request.LIST_HALVES), listed(rig, Request.LIST_TIMERS)
    retain()
    rig.advance()
    for code, before in ((Request.LIST_HALVES, halves), (Request.LIST_TIMERS, timers)):
        shown = [(each["id"], each["stored_at"], each["due_at"]) for each in listed(rig, code)]
        assert shown == [(each["id"], each["stored_at"], each["due_at"]) for each in before]
    viewed = rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=log_offset_of(half))
    assert Record(viewed.body).offset_id() == half.fields["msgId"]
    resolved = rig.client.call(
        Request.RESOLVE_HALF, position=halves[0]["position"], id=halves[0]["id"], commit="true"
    )
    cancelled = rig.client.call(Request.CANCEL_TIMER, position=timers[0]["position"], id=timers[0]["id"])
    assert resolved.code == cancelled.code == recall(rig, sent[1]).code == Status.SUCCESS
    rig.advance(23 * DAY)
    assert rig.client.bodies("orders") == [b"half", b"22"]


def test_a_retry_with_no_room_for_its_first_place_is_copied_without_it(rig):
    size = 32_767
    while rig.client.ask(send_request("%RETRY%readers", properties={"DELAY": "1", "p": "x" * size})).code:
        size -= 10
    copy(rig)
    rig.advance(2 * SECOND)
    assert rig.broker.timers.rewritten_through > 0
    assert rig.client.bodies("%RETRY%readers") == [b"body"]


def test_a_recalled_timer_is_not_copied_however_long_the_index_chain(make_rig):
    rig = make_rig(max_hash_slot_num=1, max_index_num=10_000)
    sent = [rig.client.send("orders", b"%d" % number, TIMER_DELAY_SEC=60) for number in range(2)]
    recall(rig, sent[0])
    rig.client.send("audit", KEYS=" ".join(map(str, range(3000))))
    before = rig.store.log.end
    job = rig.broker.timers.recalling("orders", RecallHandle.decode(sent[1].fields["recallHandle"]))
    next(job)
    while not rig.broker.timers.rewrite_pending(before):  # It copies the second while that recall has paused.
        pass
    assert len(list(job)) > 10
    rig.advance(DAY)
    assert rig.client.bodies("orders") == []
