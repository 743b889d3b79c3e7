"""Timers and transactions go in runs, with the same outcome as one by one."""

import random

import pytest

from harness.inprocess.pending import delete_topic, recall
from harness.inprocess.rig import SECOND, end_request, log_offset_of, send_request
from liftmq.broker.deferred.parsed_message import record_at
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.remoting.command import ONE_WAY
from liftmq.protocol.remoting.frames import encode_frame

HALF = {"TRAN_MSG": "true", "PGROUP": "producers"}


def at_once(rig, requests):
    """In one read. Returns the replies, with None for a request that is one-way."""
    for opaque, request in enumerate(requests, 1_000_000):
        request.opaque = opaque
    rig.client.connection.receive(b"".join(map(encode_frame, requests)))
    rig.settle()
    return [rig.client.reply_to(request.opaque) for request in requests]


def one_by_one(rig, requests):
    return [rig.client.ask(request) for request in requests]


def one_way(request, **fields):
    request.flag |= ONE_WAY
    request.fields |= fields
    return request


def sends(numbers, properties, topic="orders"):
    return [
        send_request(
            topic, b"%d" % each, each % 3, {"UNIQ_KEY": f"号{each}", "CLUSTER": "x"} | properties(each)
        )
        for each in numbers
    ]


def published(rig, topic="orders"):
    queues = [rig.store.queues.get(topic, queue_id) for queue_id in range(3)]
    records = [record_at(rig.store, queue, offset) for queue in queues for offset in range(queue.end)]
    return [(each.queue_id, each.body, each.sys_flag, each.properties()) for each in records]


def fresh_rig(make_rig):
    rig = make_rig()
    rig.create_topic("orders", 3)
    rig.create_topic("other", 3)
    return rig


@pytest.mark.parametrize(
    "properties",
    [
        lambda number: {"TIMER_DELAY_SEC": str(5 + number // 7), "REAL_QID": "9", "REAL_TOPIC": "other"},
        lambda number: {"DELAY": "2"} if number % 5 == 0 else {"TIMER_DELAY_MS": "900", "KEYS": "k"},
        lambda number: {"TIMER_DELAY_MS": "soon" if number == 9 else "-1" if number == 20 else "70"},
        lambda number: HALF | ({"TIMER_DELAY_SEC": "5"} if number % 4 == 0 else {}),
        lambda number: HALF | {"PGROUP": ""} if number == 3 else HALF if number < 9 else {"DELAY": "1"},
    ],
)
def test_a_run_is_stored_and_answered_as_its_sends_would_be(make_rig, properties):
    seen = []
    for handle in (at_once, one_by_one):
        rig = fresh_rig(make_rig)
        replies = handle(rig, sends(range(30), properties))
        halves = [
            each for each in replies if each.code == 0 and rig.broker.transactions.find(log_offset_of(each))
        ]
        handle(rig, [one_way(end_request(each, SysFlag.COMMIT)) for each in halves])
        rig.advance(60 * SECOND)
        seen.append(([(each.code, each.remark, each.fields) for each in replies], published(rig)))
        assert len(published(rig)) == sum(each.code == Status.SUCCESS for each in replies) > 27
    assert seen[0] == seen[1]


@pytest.mark.parametrize("refused_send", [None, 105])
def test_outcomes_among_half_messages_each_count_once(make_rig, refused_send):
    rig = fresh_rig(make_rig)
    first = at_once(rig, sends(range(12), lambda _: HALF) + sends([12], lambda _: HALF, "other"))
    outcomes = [one_way(end_request(first[index], SysFlag.COMMIT)) for index in (0, 1, 1, 2, 12, 3, 0, 4)]
    outcomes += [
        one_way(end_request(first[5], SysFlag.COMMIT), transactionId="another"),
        one_way(end_request(first[6], SysFlag.COMMIT)),
        one_way(end_request(first[7], SysFlag.COMMIT, "strangers")),
        one_way(end_request(first[8], SysFlag.ROLLBACK)),
        one_way(end_request(first[8], SysFlag.COMMIT)),
        one_way(end_request(first[9], SysFlag.COMMIT)),
        one_way(end_request(first[10], SysFlag.COMMIT), tranStateTableOffset="0"),
        one_way(end_request(first[11], 0)),
    ]
    later = sends(range(100, 116), lambda number: HALF | ({"PGROUP": ""} if number == refused_send else {}))
    replies = at_once(rig, [each for pair in zip(later, outcomes, strict=True) for each in pair])[::2]
    stored = [log_offset_of(each) for each in replies if each.code == Status.SUCCESS]
    assert len(stored) == 16 - (refused_send is not None)
    rig.restart()
    assert sorted(int(body) for _, body, _, _ in published(rig)) == [0, 1, 2, 3, 4, 6, 9]
    assert len(published(rig, "other")) == 1
    assert (
        list(rig.broker.transactions.pending) == [log_offset_of(first[at]) for at in (5, 7, 10, 11)] + stored
    )


def test_a_run_stays_within_its_share(make_rig):
    rig = fresh_rig(make_rig)
    rig.broker.timers.max_pending = rig.broker.transactions.max_pending = 10
    for properties in (HALF, {"DELAY": "9"}):
        replies = at_once(rig, sends(range(6), lambda _: properties))  # noqa: B023
        assert [each.code == Status.SUCCESS for each in replies] == [True] * 5 + [False]


def test_timers_that_fire_together_skip_the_recalled_and_those_of_a_deleted_topic(make_rig):
    rig = fresh_rig(make_rig)
    at_once(rig, sends(range(100, 105), lambda _: {"TIMER_DELAY_SEC": "6"}))
    delete_topic(rig.client, "orders")
    rig.create_topic("orders", 3)
    sent = at_once(rig, sends(range(12), lambda _: {"TIMER_DELAY_SEC": "5"}))
    at_once(rig, sends(range(12, 15), lambda _: {"TIMER_DELAY_SEC": "5"}, "other"))
    assert recall(rig, sent[4]).code == Status.SUCCESS
    at_once(rig, sends(range(15, 18), lambda _: {"TIMER_DELAY_SEC": "5"}))
    rig.advance(7 * SECOND)
    rig.restart()
    rig.advance()
    assert sorted(int(body) for _, body, _, _ in published(rig)) == [0, 1, 2, 3, *range(5, 12), 15, 16, 17]
    assert len(published(rig, "other")) == 3


def test_the_first_keys_of_a_schedule_leave_none_out(rig):
    chance, schedule = random.Random(1), rig.store.schedule
    schedule.run_length = 300
    keys = [chance.randrange(5000) << 64 | number for number in range(1400)]
    for key in keys:
        schedule.push(key)
    keys.sort()
    while keys:
        last = chance.choice(keys)
        first = schedule.first_keys(last, chance.randint(1, 900))
        assert first == keys[: len(first)]
        assert first[-1] <= last
        assert sorted(schedule.drop_through(first[-1])) == first
        del keys[: len(first)]
        assert schedule.count == len(keys)
