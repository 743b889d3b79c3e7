import pytest

from harness.inprocess.rig import DAY, SECOND, bodies, pull_request, refused
from liftmq.broker.metadata.locks import LOCK_LIFETIME_MS
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import ConsumerIdList
from liftmq.protocol.codes import Request, Status

restarts = pytest.mark.parametrize("how", ["kill", "stop"])


def members(client):
    reply = client.call(Request.GET_CONSUMER_LIST_BY_GROUP, consumerGroup="readers")
    return (
        fastjson.decode(reply.body, ConsumerIdList).consumer_id_list if reply.code == Status.SUCCESS else None
    )


def notices(client):
    return [each.fields["consumerGroup"] for each in client.requests(Request.NOTIFY_CONSUMER_IDS_CHANGED)]


@pytest.mark.parametrize("leaving", ["unregister", "disconnect", "silence"])
def test_members_are_told_of_joins_and_leaves(rig, leaving):
    first, second = rig.connect(), rig.connect()
    first.heartbeat("c1", "readers", {"orders": "*"})
    second.heartbeat("c2", "readers", {"orders": "*"})
    assert (members(first), notices(first), notices(second)) == (["c1", "c2"], ["readers"] * 2, ["readers"])
    assert rig.broker.topics.find("%RETRY%readers") is not None
    rig.advance(100 * SECOND)
    first.heartbeat("c1", "readers", {"orders": "*"}, version=2)
    assert notices(first) == []
    if leaving == "unregister":
        second.call(Request.UNREGISTER_CLIENT, clientID="c2", consumerGroup="readers", producerGroup="")
    elif leaving == "disconnect":
        second.close()
    else:
        rig.advance(25 * SECOND)
    assert (members(first), notices(first)) == (["c1"], ["readers"])


def test_members_that_disagree_are_named(rig, caplog):
    first, second = rig.connect(), rig.connect()
    first.heartbeat("c1", "readers", {"orders": "a||b"})
    second.heartbeat("c2", "readers", {"orders": "b || a"})
    assert rig.broker.clients.conflicts("readers") == []
    for _ in range(2):
        second.heartbeat("c2", "readers", {"orders": "c", "refunds": "*"})
    tags, topics = rig.broker.clients.conflicts("readers")
    assert all(word in tags for word in ("'orders'", "'c1'", "'a||b'", "'c2'", "'c'"))
    assert all(word in topics for word in ("'refunds'", "'c1'", "nothing", "'c2'"))
    assert caplog.text.count(tags) == 1
    second.close()
    assert rig.broker.clients.conflicts("readers") == []


def test_a_shared_client_id_is_named_and_listed_once(rig, caplog):
    first, second = rig.connect(), rig.connect()
    for client in (first, second):
        client.heartbeat("same", "readers", {"orders": "*"})
    (conflict,) = rig.broker.clients.conflicts("readers")
    assert all(word in conflict for word in ("'same'", first.connection.address, second.connection.address))
    assert conflict in caplog.text
    assert members(first) == ["same"]


def test_a_refused_group_does_not_fail_the_heartbeat(make_rig, caplog):
    rig = make_rig(auto_create_subscription_group=False)
    rig.client.heartbeat("c1", "readers", {"orders": "*"}, producer="producers")
    assert members(rig.client) is None
    assert "producers" in rig.broker.clients.producers
    assert "group create readers" in caplog.text


@restarts
def test_acknowledged_offsets_outlast_a_restart(rig, how):
    rig.create_topic("orders", 2)
    for number in range(14):
        rig.client.send("orders", queue=number % 2)
    rig.client.commit("orders", 7)
    rig.checkpoint()
    rig.client.commit("orders", 3)
    rig.client.commit("orders", 5, queue=1)
    rig.restart(how)
    assert [rig.client.committed("orders", queue=queue) for queue in (0, 1)] == [3, 5]
    assert rig.client.committed("orders", "others") is None


def test_offsets_that_ride_on_pulls_are_saved_within_a_second(rig):
    rig.client.send("orders")
    rig.client.pull("orders", 1, commitOffset=1)
    rig.advance(SECOND)
    rig.restart()
    assert rig.client.committed("orders") == 1


def test_a_new_group_starts_a_young_queue_at_zero(rig):
    rig.client.send("orders")
    reply = rig.client.call(Request.QUERY_CONSUMER_OFFSET, consumerGroup="new", topic="orders", queueId=0)
    assert reply.fields == {"offset": "0"}


def test_bad_commits(rig):
    refused(rig.client.commit("orders", 1), Status.TOPIC_NOT_EXIST)
    rig.create_topic("orders")
    refused(rig.client.commit("orders", -1), Status.INVALID_PARAMETER, "negative")
    refused(rig.client.commit("orders", 1, group="g" * 121), Status.INVALID_PARAMETER, "120")


@pytest.mark.parametrize("restart", [False, True])
def test_a_reset_overrules_the_consumer_until_it_has_heard(rig, restart):
    for _ in range(3):
        rig.client.send("orders")
    held = rig.client.post(pull_request("orders", 3, hold_ms=15 * SECOND, commitOffset=3))
    rig.broker.resets.reset_queue("readers", rig.broker.topics.get("orders").queue(0), 1)
    if restart:
        rig.store.commit()
        rig.restart()
        rig.client.commit("orders", 3)
        held = rig.client.post(pull_request("orders", 3, commitOffset=3))
    rig.settle()
    moved = rig.client.reply_to(held)
    assert (moved.code, moved.fields["nextBeginOffset"]) == (Status.PULL_OFFSET_MOVED, "1")
    assert rig.client.committed("orders") == 1
    assert len(bodies(rig.client.pull("orders", 1, commitOffset=1))) == 2
    rig.client.pull("orders", 3, commitOffset=2)
    assert rig.client.committed("orders") == 2


def test_a_lock_has_one_owner_until_it_is_released_or_lapses(rig):
    rig.create_topic("orders", 2)
    assert rig.client.lock("c1", "orders", [0, 9]) == [0]
    assert rig.client.lock("c2", "orders", [0, 1]) == [1]
    assert rig.client.lock("c2", "orders", group="others") == [0]
    rig.client.lock("c2", "orders", [0], code=Request.UNLOCK_BATCH_MQ)
    rig.advance(LOCK_LIFETIME_MS - 1)
    assert rig.client.lock("c1", "orders") == [0]
    rig.advance(LOCK_LIFETIME_MS - 1)
    assert rig.client.lock("c3", "orders", [0, 1]) == [1]
    rig.client.lock("c1", "orders", code=Request.UNLOCK_BATCH_MQ)
    assert rig.client.lock("c3", "orders") == [0]


@restarts
def test_a_restart_never_hands_a_queue_out_twice(rig, how):
    rig.create_topic("orders")
    rig.client.lock("c1", "orders")
    rig.restart(how)
    assert rig.client.lock("c2", "orders") == []
    rig.advance(LOCK_LIFETIME_MS)
    assert rig.client.lock("c2", "orders") == [0]


@restarts
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_deleted_topic_leaves_nothing_behind(rig, how, checkpoint):
    rig.client.send("orders", b"old", KEYS="k")
    rig.client.send("orders", b"old timer", TIMER_DELAY_SEC=3600)
    half = rig.client.prepare("orders")
    rig.client.commit("orders", 1)
    rig.client.lock("c1", "orders")
    rig.checkpoint()
    held = rig.client.post(pull_request("orders", 1, hold_ms=15 * SECOND))
    rig.broker.topics.delete("orders")
    rig.advance(SECOND if checkpoint else 250, ticks=2)
    assert rig.client.reply_to(held).code == Status.TOPIC_NOT_EXIST
    if checkpoint:
        assert not (rig.settings.consume_queue_dir / "orders").exists()
    assert rig.client.send("orders", b"new").fields["queueOffset"] == "0"
    rig.restart(how)
    rig.client.end_transaction(half, 8)
    assert rig.client.lock("c2", "orders") == [0]
    rig.advance(DAY)
    assert rig.client.bodies("orders") == [b"new"]
    assert rig.client.by_key("orders", "k") == []
    assert rig.client.committed("orders") is None
