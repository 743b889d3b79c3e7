"""Requests and periodic tasks about groups, offsets and locks do a bounded part of their work each turn."""

import pytest

from harness.inprocess.clock import ManualClock
from liftmq.broker.metadata.clients import SILENCE_LIMIT_MS
from liftmq.broker.metadata.locks import LATE_BATCH_RENEWAL_MS, LATE_RENEWAL_MS, LOCK_LIFETIME_MS
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, LockRequest, MessageQueue, Subscription
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.handlers.clients import MAX_BODY

QUEUES = 2500


class HurriedClock(ManualClock):
    """While `is_hurried`, a millisecond passes at each look, so a turn holds only a few steps."""

    is_hurried = False
    _looks = 0

    def monotonic_ms(self):
        self._looks += self.is_hurried
        return super().monotonic_ms() + self._looks


@pytest.fixture
def rig(make_rig):
    rig = make_rig(started=False, mapped_file_size_commit_log=4 << 20)
    rig.clock = HurriedClock()
    rig.start()
    return rig


def populate(rig, count):
    rig.create_topic("orders", count)
    rig.broker.groups.get("readers")
    for queue in rig.broker.topics.get("orders").queues():
        rig.broker.offsets.commit(rig.broker.offsets.cursor("readers", "orders", queue.queue_id), 0)


def locking(code, count):
    queues = [MessageQueue("broker-a", queue_id, "orders") for queue_id in range(count)]
    return Command(code, body=fastjson.encode(LockRequest("readers", "one", queues)))


def heartbeat(groups, topics=1):
    subscriptions = [Subscription(f"topic-{number}", "*") for number in range(topics)]
    consumers = [ConsumerData(f"group-{each}", subscription_data_set=subscriptions) for each in range(groups)]
    return Command(Request.HEART_BEAT, body=fastjson.encode(Heartbeat("one", [], consumers)))


def turns_for(rig, request):
    """How many turns the reply takes, and the reply."""
    rig.clock.is_hurried = True
    opaque, turns = rig.client.post(request), 0
    while (reply := rig.client.reply_to(opaque)) is None:
        rig.scheduler.open()
        rig.turn.finish()
        turns += 1
    rig.clock.is_hurried = False
    assert reply.code == Status.SUCCESS, reply
    return turns, reply


RESET = {"group": "readers", "topic": "orders", "timestamp": "-1", "isForce": "true"}


@pytest.mark.parametrize(
    "request_",
    [
        Command(Request.GET_CONSUME_STATS, {"consumerGroup": "readers"}),
        Command(Request.INVOKE_BROKER_TO_RESET_OFFSET, RESET),
        locking(Request.LOCK_BATCH_MQ, 200),
    ],
    ids=["stats", "reset", "lock"],
)
def test_a_request_about_many_queues_takes_a_few_in_each_turn(rig, request_):
    populate(rig, 200)
    turns, reply = turns_for(rig, request_)
    assert turns > 10
    assert reply.body.count(b'"queueId"') == 200


def test_requests_about_many_groups_take_a_few_in_each_turn(rig):
    assert turns_for(rig, heartbeat(100))[0] > 10
    assert turns_for(rig, heartbeat(1, topics=200))[0] > 10
    rig.create_topic("topic-0")
    for number in range(100):
        rig.client.commit("topic-0", 0, f"group-{number}")
    for request in (
        Command(Request.GET_ALL_CONSUMER_OFFSET),
        Command(Request.QUERY_TOPIC_CONSUME_BY_WHO, {"topic": "topic-0"}),
    ):
        turns, reply = turns_for(rig, request)
        assert turns > 5
        assert reply.body.count(b"group-") == 100


def test_a_connection_that_closes_during_its_heartbeat_stays_in_no_group(rig):
    rig.clock.is_hurried = True
    rig.client.post(heartbeat(100))
    rig.client.close()
    assert rig.broker.clients.consumers == {}


@pytest.mark.parametrize("code", [Request.HEART_BEAT, Request.LOCK_BATCH_MQ, Request.UNLOCK_BATCH_MQ])
def test_a_body_that_no_client_needs_is_refused_unread(rig, code):
    reply = rig.client.call(code, b" " * (MAX_BODY + 1))
    assert reply.code != Status.SUCCESS and "at most" in reply.remark


def steps_of(task):
    steps = 1
    while task():
        steps += 1
    return steps


def test_periodic_tasks_over_large_tables_go_in_steps(rig):
    broker = rig.broker
    populate(rig, QUEUES)
    assert steps_of(broker.offsets.save_some) > 1
    assert len(rig.client.lock("one", "orders", range(QUEUES))) == QUEUES
    rig.client.ask(heartbeat(1100))
    rig.clock.advance(max(LOCK_LIFETIME_MS, SILENCE_LIMIT_MS + 1))
    assert steps_of(broker.locks.release_expired) > 1
    assert steps_of(broker.clients.expire_silent) > 1
    assert (broker.locks.state(), broker.clients.consumers) == ([], {})
    rig.restart()
    assert rig.client.committed("orders", queue=QUEUES - 1) == 0


def test_a_deleted_topics_offsets_and_locks_are_gone_at_once_and_freed_in_steps(rig):
    broker = rig.broker
    populate(rig, QUEUES)
    for group in ("a", "b"):
        for queue_id in range(QUEUES):
            broker.offsets.cursor(group, "orders", queue_id)
    rig.client.lock("one", "orders")
    broker.topics.delete("orders")
    assert list(broker.offsets.all()) == [] and not broker.locks.is_any_held("readers")
    assert steps_of(broker.offsets.release_dropped) > 1
    assert all(broker.offsets.has_outlived(group, "orders") for group in ("readers", "a", "b"))


@pytest.mark.parametrize(("renewed", "late_ms"), [([0], LATE_RENEWAL_MS), ([0, 1], LATE_BATCH_RENEWAL_MS)])
def test_a_renewal_that_an_unlock_has_overtaken_does_not_take_the_queue_back(rig, renewed, late_ms):
    rig.create_topic("orders", 2)
    rig.client.lock("java", "orders", [0, 1])
    rig.client.lock("java", "orders", [0], code=Request.UNLOCK_BATCH_MQ)
    rig.advance(late_ms - 1)
    assert rig.client.lock("java", "orders", renewed) == renewed[1:]
    assert rig.client.lock("next", "orders", [0]) == [0]
    rig.client.lock("next", "orders", [0], code=Request.UNLOCK_BATCH_MQ)
    rig.advance(1)
    assert rig.client.lock("java", "orders", renewed) == renewed
