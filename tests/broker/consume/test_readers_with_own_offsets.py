"""What the check of positions does to readers that seek, look offsets up, or keep their own."""

import random

import pytest

from harness.inprocess.pulling import Member, fill, make_again, reset
from harness.inprocess.replicas import SLAVE, Tie
from harness.inprocess.rig import SECOND, bodies, pull_request
from liftmq.broker.consume import sessions
from liftmq.broker.consume.positions import GRACE_MS
from liftmq.protocol.codes import PullFlag, Request, Status
from tests.faults.disk import SimulatedDisk

either_reader = pytest.mark.parametrize("is_lite", [False, True], ids=["pull", "lite-pull"])


def pull(client, offset, is_lite):
    request = pull_request("orders", offset)
    request.fields["sysFlag"] = str(PullFlag.SUBSCRIPTION | (16 if is_lite else 0))
    return client.ask(request)


@either_reader
def test_a_reader_that_restores_a_checkpoint_after_a_restart_is_not_moved_past_messages(rig, is_lite):
    fill(rig, 4)
    pull(rig.client, 0, is_lite)
    rig.client.commit("orders", 4)
    rig.restart("stop")
    new = fill(rig, 6, "new")
    pull(rig.client, 4, is_lite)
    rig.client.commit("orders", 10)
    assert bodies(pull(rig.connect(), 6, is_lite)) == new[2:]


@pytest.mark.parametrize(("is_lite", "committed"), [(True, None), (True, 1), (False, 1)])
def test_a_reconnection_after_a_restart_repeats_only_what_came_since(rig, is_lite, committed):
    fill(rig, 20)
    pull(rig.client, 0, is_lite)
    if committed is not None:
        rig.client.commit("orders", committed)
    rig.restart("stop")
    fill(rig, 3, "new")
    pull(rig.client, 20, is_lite)
    reply = pull(rig.connect(), 23, is_lite)
    assert (reply.code, reply.fields["nextBeginOffset"]) == (Status.PULL_OFFSET_MOVED, "20")


@pytest.mark.parametrize("change", ["reset", "new topic"])
def test_a_push_consumer_that_watches_its_lag_is_still_corrected(rig, change):
    fill(rig, 10)
    member = Member(rig)
    member.fetch()
    member.finish(3)
    if change == "reset":
        reset(rig, 10)
    else:
        make_again(rig)
    new = fill(rig, 15, "new")
    member.client.call(Request.GET_MAX_OFFSET, topic="orders", queueId=0)
    member.commit()
    assert rig.client.committed("orders") == (10 if change == "reset" else None)
    assert member.consume() == new


def test_all_connections_share_a_bound_on_what_is_remembered_of_them(rig, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 100)
    sent = fill(rig, 3)

    def ask_about_groups(client):
        for number in range(100):
            client.call(Request.QUERY_CONSUMER_OFFSET, consumerGroup=f"g{number}", topic="orders", queueId=0)

    def remembered():
        return [len(each.sessions) for each in rig.broker.positions._consumers.values()]

    clients = [rig.connect() for _ in range(3)]
    for client in clients:
        ask_about_groups(client)
    assert remembered() == [100, 16, 16]
    assert Member(rig).consume() == sent
    for client in clients:
        client.close()
    ask_about_groups(rig.connect())
    assert remembered() == [1, 99]


@either_reader
def test_a_reader_is_sent_to_what_replaced_the_messages_that_a_power_cut_lost(make_rig, is_lite):
    disk = SimulatedDisk(random.Random(1))
    rig = make_rig(disk=disk, flush_disk_type="ASYNC_FLUSH")
    fill(rig, 4)
    rig.client.commit("orders", 2)
    rig.checkpoint()
    fill(rig, 6, "lost")
    pull(rig.client, 2, is_lite)
    rig.kill()
    disk.revive(after_power_cut=True)
    rig.start()
    new = fill(rig, 10, "new")
    reply = pull(rig.client, 10, is_lite)
    assert reply.code == Status.PULL_OFFSET_MOVED
    assert bodies(pull(rig.client, int(reply.fields["nextBeginOffset"]), is_lite)) == new


def test_a_broadcasting_member_that_is_back_from_a_slave_repeats_only_what_it_read_there(make_rig):
    master, slave = make_rig(), make_rig(**SLAVE)
    fill(master, 2)
    master.restart("stop")
    fill(master, 10)
    member = Member(master, broadcast=True)
    member.consume()
    master.advance(GRACE_MS + SECOND)
    new = fill(master, 3, "new")
    Tie(master, slave).sync()
    member.connect(slave)
    assert member.consume() == new
    member.connect(master)
    assert member.consume() == new


def test_a_reader_that_never_follows_a_reset_is_not_refused_for_ever(rig):
    sent = fill(rig, 10)
    member = Member(rig)
    member.consume()
    reset(rig, 2)
    assert rig.connect().pull("orders", 7).code == Status.PULL_OFFSET_MOVED
    rig.advance(GRACE_MS + SECOND)
    member.connect(rig)
    member.commit()
    assert rig.client.committed("orders") == 2
    assert bodies(rig.connect().pull("orders", 7)) == sent[7:]
