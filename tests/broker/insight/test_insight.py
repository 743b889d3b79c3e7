"""What a broker tells an operator: pages, backlogs, timelines and what needs attention."""

import itertools

import msgspec
import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper
from harness.inprocess.replicas import SLAVE, Tie
from harness.inprocess.rig import DAY, EVERY_HOUR, SECOND, log_offset_of, refused, send_request
from liftmq.broker.core import jobs
from liftmq.broker.insight import backlogs, pending
from liftmq.budget import SLICE_MS
from liftmq.protocol.bodies.common import TopicConfig
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.remoting.command import Command


def ask(rig, code, **fields):
    reply = rig.client.call(code, **fields)
    assert reply.code == Status.SUCCESS, reply
    return msgspec.msgpack.decode(reply.body)


def every(rig, code, **fields):
    share = ask(rig, code, **fields)
    items = share["items"]
    while share["next"] is not None:
        share = ask(rig, code, **fields, cursor=share["next"])
        items += share["items"]
    return items


def pick(items, *names):
    return [each[names[0]] if len(names) == 1 else tuple(each[name] for name in names) for each in items]


def story(rig, sent):
    """The events after `sent`, and each group's state."""
    timeline = ask(rig, Request.GET_TIMELINE, position=log_offset_of(sent))
    return pick(timeline["events"], "kind")[1:], dict(pick(timeline["groups"], "group", "state"))


def queues(rig, group="readers"):
    rows = every(rig, Request.LIST_GROUP_QUEUES, group=group, limit=1)
    return pick(rows, "topic", "queue", "ready", "in_flight", "retrying", "dead")


def concerns(rig, after=2 * SECOND):
    rig.advance(after)
    return pick(ask(rig, Request.GET_PULSE)["concerns"], "kind", "group")


def join(rig, expression="*", group="readers", **data):
    member = rig.connect()
    member.heartbeat(f"member-{expression}", group, {"orders": expression}, **data)
    return member


def test_pages_of_ten_thousand_topics_are_worked_out_in_slices(rig, monkeypatch):
    names = [f"topic-{number:05}" for number in range(10_000)]
    for name in reversed(names):
        rig.broker.topics._set(TopicConfig(name, 4, 4), 0)
    page = ask(rig, Request.LIST_TOPICS, cursor=names[99], limit=3)
    assert (pick(page["items"], "name"), page["next"], page["total"]) == (names[100:103], names[102], 10_000)
    assert pick(every(rig, Request.LIST_TOPICS, containing="C-0999", limit=3), "name") == names[9990:]

    # On a clock that each look moves on, a slice has room for few steps.
    other = rig.connect()
    other.send(names[1])
    with monkeypatch.context() as patch:
        ticks = itertools.count(rig.clock.monotonic_ms(), SLICE_MS - 1)
        patch.setattr(rig.clock, "monotonic_ms", lambda: next(ticks))
        patch.setattr(jobs, "MAX_JOBS", 2)
        waiting = [rig.client.post(Command(Request.LIST_TOPICS, {"limit": "1"})) for _ in range(2)]
        while rig.client.connection.is_deferred:
            rig.turn.finish()
        one_more, sent = other.post(Command(Request.LIST_TOPICS, {})), other.post(send_request(names[0]))
        while sent not in [reply.opaque for reply in other.all_replies()]:
            rig.turn.finish()
        refused(other.reply_to(one_more), Status.SYSTEM_BUSY)
        assert other.reply_to(sent).code == Status.SUCCESS
        assert rig.client.reply_to(waiting[0]) is None
        rig.broker.topics.delete(names[0])
    rig.settle()
    assert {rig.client.reply_to(each).code for each in waiting} == {Status.SUCCESS}


def test_browsing_goes_back_through_every_queue_within_the_times(rig):
    start = rig.clock.now_ms()
    for number in range(20):
        rig.client.send("orders", b"%d" % number, queue=number * number % 3)
        rig.advance(SECOND)
    assert pick(every(rig, Request.BROWSE_MESSAGES, topic="orders", limit=3), "preview") == [
        str(number) for number in reversed(range(20))
    ]
    within = {"topic": "orders", "begin": start + 5 * SECOND, "end": start + 8 * SECOND}
    assert pick(every(rig, Request.BROWSE_MESSAGES, **within, limit=3), "preview") == ["8", "7", "6", "5"]
    assert ask(rig, Request.BROWSE_MESSAGES, **within, limit=1)["total"] == 4
    refused(rig.client.call(Request.BROWSE_MESSAGES, topic="rmq_sys_liftmq_journal"), Status.TOPIC_NOT_EXIST)
    refused(rig.client.call(Request.BROWSE_MESSAGES, topic="orders", limit=501), Status.INVALID_PARAMETER)


def test_a_search_finds_each_message_once_wherever_it_is(rig):
    plain = rig.client.send("orders", b"plain", KEYS="k")
    rig.client.send_back(rig.client.drain("orders")[0], level=-1)
    rig.client.send("stock", b"fired", KEYS="k", TIMER_DELAY_SEC=1)
    rig.advance(2 * SECOND)
    rig.client.send("stock", b"waiting", KEYS="other k", TIMER_DELAY_SEC=60)
    rig.client.prepare("orders", b"half", KEYS="k")
    rig.client.end_transaction(rig.client.prepare("orders", b"undone", KEYS="k"), SysFlag.ROLLBACK)
    rig.client.send("orders", b"stranger", KEYS="kk")

    def search(key="k", **fields):
        return pick(every(rig, Request.SEARCH_MESSAGES, key=key, **fields), "preview", "state")

    in_orders = [("undone", "rolled_back"), ("half", "half"), ("plain", "stored")]
    assert search(limit=2) == [*in_orders[:2], ("waiting", "scheduled"), ("fired", "stored"), in_orders[2]]
    assert search(topic="orders") == in_orders
    assert search(topic="%DLQ%readers") == [("plain", "dead")]
    assert search(plain.fields["msgId"]) == search(plain.fields["transactionId"]) == [("plain", "stored")]
    rig.broker.topics.delete("stock")
    assert search() == in_orders


def test_a_timeline_follows_a_message_through_retries_to_its_redrive(rig):
    sent = rig.client.send("orders", TAGS="paid")
    member = join(rig)
    assert story(rig, sent) == (["stored"], {"readers": "ready"})
    member.pull("orders")
    assert story(rig, sent)[1] == {"readers": "in_flight"}
    member.send_back(rig.client.drain("orders")[0], maxReconsumeTimes=1)
    member.commit("orders", 1)
    assert story(rig, sent) == (["stored", "retry_scheduled"], {"readers": "retrying"})
    rig.advance(11 * SECOND)
    member.send_back(rig.client.drain("%RETRY%readers")[0], maxReconsumeTimes=1)
    events = ["stored", "retry_scheduled", "retried", "dead_lettered"]
    assert story(rig, sent) == (events, {"readers": "dead"})

    (dead,) = rig.client.drain("%DLQ%readers")
    rig.client.ask(send_request("%RETRY%readers", dead.body, 0, dead.properties(), j=0))
    member.pull("%RETRY%readers", 1)
    member.commit("%RETRY%readers", 2)
    assert story(rig, sent) == ([*events, "redriven"], {"readers": "consumed"})
    assert pick(ask(rig, Request.BROWSE_MESSAGES, topic="%DLQ%readers")["items"], "state") == ["redriven"]


def test_consumed_is_said_only_of_what_was_seen_delivered(rig):
    sent = rig.client.send("orders", TAGS="paid")
    for group, expression in (("took", "paid"), ("filtered", "other")):
        rig.client.pull("orders", group=group, expression=expression)
        rig.client.commit("orders", 1, group)
    rig.client.pull("orders", 1, group="late")
    rig.client.commit("orders", 1, "late")
    rig.client.pull("orders", group="skipped")
    rig.client.call(
        Request.INVOKE_BROKER_TO_RESET_OFFSET, group="skipped", topic="orders", timestamp=-1, isForce="true"
    )
    join(rig, "other", "will_filter")
    join(rig, "*", "broadcast", message_model="BROADCASTING")
    assert story(rig, sent)[1] == {
        "took": "consumed",
        "filtered": "filtered",
        "late": "passed",
        "skipped": "passed",
        "will_filter": "filtered",
        "broadcast": "unknown",
    }
    rig.restart("stop")
    assert story(rig, sent)[1] == dict.fromkeys(("took", "filtered", "late", "skipped"), "passed")


def test_a_timeline_of_a_popped_message(rig):
    sent, other = rig.client.send("orders", TAGS="paid"), rig.client.send("orders", TAGS="free")
    popper = Popper(rig, expression="paid")
    (first,) = popper.receive()
    assert [story(rig, each)[1]["readers"] for each in (sent, other)] == ["in_flight", "filtered"]
    popper.act("retry", first, delay_ms=SECOND)
    (fate,) = ask(rig, Request.GET_TIMELINE, position=log_offset_of(sent))["groups"]
    assert (fate["state"], fate["failures"]) == ("retrying", 1)
    rig.advance(2 * SECOND)
    popper.ack(*popper.receive())
    assert story(rig, sent) == (["stored"], {"readers": "consumed"})


def test_timelines_of_transactions_and_timers(make_rig):
    rig = make_rig(transaction_check_max=0)
    committed = rig.client.prepare("orders", TIMER_DELAY_SEC=3)
    undone, forgotten = rig.client.prepare("orders"), rig.client.prepare("orders")
    rig.client.end_transaction(committed, SysFlag.COMMIT)
    rig.client.end_transaction(undone, SysFlag.ROLLBACK)
    assert story(rig, forgotten)[0] == ["prepared"]
    rig.advance(10 * SECOND)
    assert story(rig, committed)[0] == ["prepared", "committed", "scheduled", "stored"]
    assert story(rig, undone)[0] == ["prepared", "rolled_back"]
    assert story(rig, forgotten)[0] == ["prepared", "abandoned"]


@pytest.mark.parametrize("position", [-1, 0, 5, 2**62])
def test_nothing_but_a_message_is_shown(rig, position):
    rig.client.send("orders")
    for code in (Request.GET_TIMELINE, Request.VIEW_MESSAGE_AT):
        refused(rig.client.call(code, position=position), Status.QUERY_NOT_FOUND)


def test_retries_and_dead_letters_count_in_the_queue_that_they_came_from(rig):
    rig.create_topic("orders", 2)
    for queue in (0, 0, 0, 1, 1, 1):
        rig.client.send("orders", queue=queue)
    member = join(rig)
    member.pull("orders", queue=0, maxMsgNums=2)
    failed = rig.client.drain("orders", 1)
    member.send_back(failed[0])
    member.send_back(failed[1], level=-1)
    member.commit("orders", 2, queue=1)
    rig.advance(3 * SECOND)
    assert queues(rig) == [("orders", 0, 1, 2, 0, 0), ("orders", 1, 1, 0, 1, 1)]
    summary = ask(rig, Request.LIST_GROUPS, group="readers")["items"]
    assert pick(summary, "members", "lag", "retrying", "dead", "oldest_age") == [(1, 5, 1, 1, 3.0)]
    member.commit("orders", 0)
    rig.restart("stop")
    assert queues(rig) == [("orders", 0, 3, 0, 0, 0), ("orders", 1, 1, 0, 1, 1)]


def test_the_backlog_of_a_popping_group(rig):
    rig.create_topic("orders")
    for _ in range(10):
        rig.client.send("orders")
    popper = Popper(rig)
    held = popper.receive(6)
    popper.ack(*held[3:])
    popper.act("retry", held[0], delay_ms=INVISIBLE_MS)
    popper.act("bury", held[1])
    assert queues(rig) == [("orders", 0, 4, 1, 1, 1)]


def test_a_count_of_retries_says_when_it_could_not_look_at_every_timer(rig, monkeypatch):
    monkeypatch.setattr(backlogs, "MAX_TIMERS", 2)
    rig.client.send("orders")
    for _ in range(3):
        rig.client.send_back(rig.client.drain("orders")[0])
    assert pick(ask(rig, Request.LIST_GROUPS)["items"], "retrying", "retrying_is_partial") == [(2, True)]


def test_timers_are_listed_in_order_from_memory_and_files_and_cancelled_for_good(rig, monkeypatch):
    rig.store.schedule.run_length = 7
    delays = [100 + number * 17 % 30 for number in range(30)]
    for delay in delays:
        rig.client.send("orders" if delay % 10 else "rare", b"%d" % delay, TIMER_DELAY_SEC=delay)
        if delay == 115:
            rig.checkpoint()
    listed = every(rig, Request.LIST_TIMERS, limit=4)
    assert sorted(pick(listed, "preview")) == sorted(map(str, delays))
    assert pick(listed, "due_at") == sorted(pick(listed, "due_at"))
    monkeypatch.setattr(pending, "MAX_EXAMINED", 4)
    assert sorted(pick(every(rig, Request.LIST_TIMERS, topic="rare"), "preview")) == ["100", "110", "120"]

    gone = listed.pop(5)
    refused(
        rig.client.call(Request.CANCEL_TIMER, position=gone["position"], id="other"), Status.QUERY_NOT_FOUND
    )
    named = {"position": gone["position"], "id": gone["id"]}
    assert rig.client.call(Request.CANCEL_TIMER, **named).code == Status.SUCCESS
    refused(rig.client.call(Request.CANCEL_TIMER, **named), Status.ILLEGAL_OPERATION)
    rig.restart()
    assert every(rig, Request.LIST_TIMERS) == every(rig, Request.LIST_TIMERS, limit=1) == listed
    rig.advance(DAY)
    assert sorted(rig.client.bodies("orders") + rig.client.bodies("rare")) == sorted(
        each["preview"].encode() for each in listed
    )
    fired = {"position": listed[0]["position"], "id": listed[0]["id"]}
    refused(rig.client.call(Request.CANCEL_TIMER, **fired), Status.ILLEGAL_OPERATION, "fired")


def test_what_retention_has_rewritten_is_listed_once_and_can_still_be_resolved(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    rig.client.send("orders", b"timer", TIMER_DELAY_SEC=30 * 86_400)
    rig.client.prepare("orders", b"half")
    rig.fill_segments(3)
    rig.run_retention(DAY)
    assert rig.store.log.start > 0
    ((timer,), (half,)) = every(rig, Request.LIST_TIMERS), every(rig, Request.LIST_HALVES)
    rig.client.call(Request.CANCEL_TIMER, position=timer["position"], id=timer["id"])
    rig.client.call(Request.RESOLVE_HALF, position=half["position"], id=half["id"], commit="true")
    assert rig.client.bodies("orders") == [b"half"]
    rig.advance(31 * DAY)
    assert b"timer" not in rig.client.bodies("orders")


def test_an_operator_s_outcome_stands_against_the_producer_s(rig):
    sent = [rig.client.prepare("orders", b"%d" % number) for number in range(3)]
    halves = every(rig, Request.LIST_HALVES, limit=2)
    assert pick(halves, "preview", "group", "checks") == [(text, "producers", 0) for text in "012"]
    named = [{"position": each["position"], "id": each["id"]} for each in halves]
    refused(rig.client.call(Request.RESOLVE_HALF, **named[0]), Status.INVALID_PARAMETER)
    refused(rig.client.call(Request.RESOLVE_HALF, **named[0], commit="True"), Status.INVALID_PARAMETER)
    rig.client.call(Request.RESOLVE_HALF, **named[0], commit="true")
    rig.client.call(Request.RESOLVE_HALF, **named[1], commit="false")
    refused(rig.client.call(Request.RESOLVE_HALF, **named[1], commit="true"), Status.ILLEGAL_OPERATION)
    refused(rig.client.end_transaction(sent[1], SysFlag.COMMIT), Status.ILLEGAL_OPERATION)
    assert (rig.client.bodies("orders"), every(rig, Request.LIST_HALVES)) == ([b"0"], halves[2:])


def test_what_needs_attention_comes_and_goes(rig):
    for _ in range(3):
        rig.client.send("orders")
    member = join(rig)
    member.commit("orders", 0)
    assert concerns(rig) == concerns(rig, 50 * SECOND) == []
    assert concerns(rig, 11 * SECOND) == [("stalled", "readers")]
    member.commit("orders", 1)
    assert concerns(rig) == []

    rival = join(rig, "paid")
    member.send_back(rig.client.drain("orders")[0], level=-1)
    assert concerns(rig) == [("mismatch", "readers"), ("dead_letters", "readers")]
    rival.close()
    member.close()
    assert concerns(rig, 601 * SECOND) == [("unattended", "readers")]
    pulse = ask(rig, Request.GET_PULSE)
    assert (pulse["points"][-1]["lag"], pulse["dead"], pick(pulse["laggards"], "group")) == (
        2,
        1,
        ["readers"],
    )


def test_a_popping_group_has_not_stalled_while_only_one_message_holds_its_offset(rig):
    rig.create_topic("orders")
    popper = Popper(rig)
    rig.client.send("orders")
    popper.act("retry", *popper.receive(), delay_ms=3600 * SECOND)
    for _ in range(4):
        popper.drain()
        rig.client.send("orders")
        assert concerns(rig, 40 * SECOND) == []
    assert concerns(rig, 61 * SECOND) == [("unattended", "readers")]


def test_a_filling_disk_and_a_full_one(make_rig):
    rig = make_rig(disk_max_used_space_ratio=75, disk_min_free_bytes=10)
    for free, kinds in ((60, []), (20, ["disk"]), (5, ["store", "disk"])):
        rig.disk.usage = lambda folder, free=free: (100 - free, free)
        assert [kind for kind, _ in concerns(rig)] == kinds
    assert rig.insight.unreadiness() is None


def test_latency_is_the_wait_for_the_reply(rig):
    rig.client.send("orders")
    concerns(rig)
    for wait in (40, 20):
        rig.client.post(send_request("orders"))
        rig.clock.advance(wait)
        rig.settle()
    concerns(rig)
    concerns(rig)
    points = ask(rig, Request.GET_PULSE)["points"]
    assert pick(points[-2:], "latency", "latency_max") == [(30, 40), (None, None)]
    assert ask(rig, Request.GET_FIGURES)["waits"] == [1, 1, 1, 1, 3, 3, 3, 3]


def test_a_slave_is_ready_once_it_has_caught_up_and_changes_nothing(make_rig):
    master, slave = make_rig(), make_rig(**SLAVE)
    master.client.send("orders", TIMER_DELAY_SEC=60)
    assert "not caught up" in slave.insight.unreadiness()
    Tie(master, slave).sync()
    assert (master.insight.unreadiness(), slave.insight.unreadiness()) == (None, None)
    (timer,) = every(slave, Request.LIST_TIMERS)
    cancel = slave.client.call(Request.CANCEL_TIMER, position=timer["position"], id=timer["id"])
    refused(cancel, Status.SERVICE_NOT_AVAILABLE)
    slave.replica.problems["link"] = "the master does not answer"
    assert "not following" in slave.insight.unreadiness()
