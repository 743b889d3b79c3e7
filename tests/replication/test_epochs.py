"""What a failover does to the logs, with the test in etcd's place."""

import contextlib

import pytest

from harness.inprocess.replicas import FAILOVER, Tie, log_of, promote
from harness.inprocess.rig import (
    EVERY_HOUR,
    HOUR,
    SECOND,
    SEGMENT,
    end_request,
    log_offset_of,
    refused,
    send_request,
)
from liftmq.broker.core.epochs import common_end
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import LockRequest, MessageQueue
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.errors import Refusal
from liftmq.replication.replica_state import ReplicaState
from liftmq.replication.slave import DivergedError
from liftmq.store.io.layout import Layout
from liftmq.store.lifecycle.rewind import Truncate
from tests.faults.disk import Crash


class Pair:
    """A master that waits for its one slave."""

    def __init__(self, make_rig, **settings):
        self.old, self.new = make_rig(**FAILOVER, **settings), make_rig(**FAILOVER, **settings)
        self.master_side = promote(self.old, "slave")
        self.tie = Tie(self.old, self.new).sync()
        self.old.create_topic("orders")

    def ask(self, request):
        opaque = self.old.client.post(request)
        self.tie.sync()
        reply = self.old.client.reply_to(opaque)
        assert reply.code == Status.SUCCESS, reply
        return reply

    def send(self, body, **properties):
        return self.ask(send_request("orders", body, properties=properties))


@pytest.fixture
def pair(make_rig):
    return Pair(make_rig)


def test_nothing_is_acknowledged_or_shown_until_the_whole_set_has_it(pair):
    pair.send(b"confirmed")
    sent = pair.old.client.post(send_request("orders", b"unconfirmed", properties={"KEYS": "k"}))
    at = pair.old.store.high_watermark
    assert pair.tie.step()
    for rig in (pair.old, pair.new):
        assert rig.client.bodies("orders") == [b"confirmed"]
        assert rig.client.by_key("orders", "k") == []
        assert rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=at).code != Status.SUCCESS
    assert pair.old.client.reply_to(sent) is None
    pair.tie.sync()
    assert log_offset_of(pair.old.client.reply_to(sent)) == at
    assert pair.new.client.bodies("orders") == [b"confirmed", b"unconfirmed"]


def test_a_master_that_is_cut_off_gives_no_receipt_and_then_refuses(pair):
    old = pair.old
    opaque = old.client.post(send_request("orders"))
    old.advance(old.settings.sync_flush_timeout + 1)
    refused(old.client.reply_to(opaque), Status.SYSTEM_ERROR, "may or may not be stored")
    old.advance(2 * SECOND)
    refused(old.client.ask(send_request("orders")), Status.SERVICE_NOT_AVAILABLE, "etcd")
    assert old.client.lock("one", "orders") is None
    pair.tie.sync().sync()
    pair.send(b"again")


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_the_old_master_truncates_to_the_common_epoch(pair, how, caplog):
    old, new = pair.old, pair.new
    pair.send(b"acknowledged")
    pair.send(b"timer", TIMER_DELAY_SEC="2")
    half = pair.send(b"half", TRAN_MSG="true", PGROUP="producers")
    old.client.post(send_request("orders", b"unconfirmed"))
    old.client.post(end_request(half, SysFlag.ROLLBACK))
    old.client.post(send_request("phantom"))
    for _ in range(20):  # Into further segments.
        old.client.post(send_request("orders", b"x" * 8000))
    old.advance(2500)
    old.checkpoint()

    promote(new)
    new.client.send("orders", b"new")
    new.advance(3 * SECOND)
    assert new.client.end_transaction(half, SysFlag.COMMIT).code == Status.SUCCESS
    old.restart(how)
    caplog.clear()
    assert Tie(new, old).sync().rewinds == ["Truncate"]
    assert "cut the log's end" in caplog.text and "torn" not in caplog.text
    assert log_of(old) == log_of(new)
    assert "phantom" not in old.broker.topics.table
    promote(old)
    old.advance(HOUR)
    assert old.client.bodies("orders") == [b"acknowledged", b"new", b"timer", b"half"]


def test_a_restarted_replica_shows_nothing_until_its_end_is_replicated(pair):
    old, layout = pair.old, Layout(pair.old.settings)
    ReplicaState(old.store, layout, "boot")
    pair.send(b"confirmed")
    old.client.post(send_request("orders", b"unconfirmed"))
    old.settle()
    old.restart()
    ReplicaState(old.store, layout, "boot")
    promote(old, "slave")
    refused(old.client.pull("orders", group="TOOLS_CONSUMER"), Status.SERVICE_NOT_AVAILABLE, "compare")
    Tie(old, pair.new).sync()
    assert old.client.bodies("orders") == [b"confirmed", b"unconfirmed"]


def test_a_slave_never_truncates_what_it_knows_was_acknowledged(pair):
    end = pair.old.store.log.end
    pair.send(b"acknowledged")
    pair.old.kill()
    pair.old.start(Truncate(end))  # As a power cut would leave it.
    promote(pair.old)
    with pytest.raises(DivergedError):
        Tie(pair.old, pair.new)
    assert b"acknowledged" in log_of(pair.new)


def test_nothing_is_truncated_for_a_master_that_was_forced(pair):
    pair.old.client.post(send_request("orders", b"perhaps acknowledged"))
    pair.old.restart("stop")
    pair.new.replica.promote(2, frozenset(), is_doubtful=True)
    pair.new.restart("stop")
    promote(pair.new)
    with pytest.raises(DivergedError):
        Tie(pair.new, pair.old)


def test_an_earlier_epoch_proves_nothing_of_what_a_later_one_acknowledged(pair):
    promote(pair.new)
    pair.old.restart("stop")
    pair.old.replica.promote(3, frozenset())
    pair.old.client.send("orders", b"acknowledged")
    pair.old.restart("kill")
    pair.new.restart("stop")
    pair.new.replica.promote(4, frozenset(), is_doubtful=True)
    pair.new.settle()
    with pytest.raises(DivergedError):
        Tie(pair.new, pair.old)


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_log_that_differs_is_kept_when_the_master_has_expired_that_far(make_rig, is_forced):
    pair = Pair(make_rig, delete_when=EVERY_HOUR, file_reserved_time=1)
    pair.old.client.post(send_request("orders", b"the only copy"))
    pair.old.restart("stop")
    pair.new.replica.promote(2, frozenset(), is_doubtful=is_forced)
    pair.new.fill_segments(3)
    pair.new.run_retention(2 * HOUR)
    if is_forced:
        with pytest.raises(DivergedError):
            Tie(pair.new, pair.old)
    else:
        assert Tie(pair.new, pair.old).rewinds == ["StartEmpty"]


@pytest.mark.parametrize("segments_lost", [1, 2])
def test_a_new_slave_that_retention_overtakes_before_it_knows_an_epoch_goes_on(make_rig, segments_lost):
    master = make_rig(**FAILOVER, delete_when=EVERY_HOUR, file_reserved_time=1)
    promote(master)
    for end in (1, 1 + segments_lost, 6):  # Three stretches, each 40 minutes after the last.
        while master.store.log.end < end * SEGMENT:
            master.client.send("orders", b"x" * 8000)
        master.clock.advance(2 * HOUR // 3 if end < 6 else 0)
    master.run_retention()
    slave = make_rig(**FAILOVER)
    tie = Tie(master, slave)
    assert tie.step() and (slave.store.log.end, slave.broker.epochs.current) == (2 * SEGMENT, 0)
    tie.cut()
    master.run_retention(HOUR // 2)
    assert master.store.log.start == (1 + segments_lost) * SEGMENT
    Tie(master, slave).sync()
    assert log_of(slave, master.store.log.start) == log_of(master)


def test_a_shortened_log_is_whole_again_only_with_all_that_earlier_masters_acknowledged(make_rig):
    pair, third = Pair(make_rig), make_rig(**FAILOVER)
    Tie(pair.old, third, "third").sync().cut()  # As a power cut would leave it.
    for _ in range(10):  # The slave does not hear that these are acknowledged.
        pair.old.client.post(send_request("orders", b"x" * 8000))
    replicated = pair.new.store.watermarks.replicated_offset
    pair.tie.sync()
    pair.new.store.watermarks.restore_replicated(replicated)
    pair.new.store.commit()
    promote(pair.new, "third")
    tie = Tie(pair.new, third, "third")
    assert tie.step() and third.store.log.end < pair.old.store.high_watermark
    assert third.replica.side.is_caught_up is None
    assert tie.sync() and third.replica.side.is_caught_up


def test_a_slow_disk_gives_no_receipt_that_a_failover_could_take_back(make_rig):
    old = Pair(make_rig, flush_disk_type="SYNC_FLUSH").old
    old.workers.flush.collect = lambda: None
    opaque = old.client.post(send_request("orders"))
    old.advance(old.settings.sync_flush_timeout + 1)
    refused(old.client.reply_to(opaque), Status.SYSTEM_ERROR, "may or may not be stored")


def test_asking_again_for_a_lock_or_an_offset_waits_until_the_first_is_replicated(pair):
    first, again = pair.old.connect(), pair.old.connect()
    wanted = fastjson.encode(LockRequest("readers", "one", [MessageQueue("broker-a", 0, "orders")]))
    for client in (first, again):
        assert client.call(Request.LOCK_BATCH_MQ, wanted) is None
    assert again.commit("orders", 0) is None and again.commit("orders", 0) is None
    assert again.all_replies() == []
    pair.tie.sync()
    assert [reply.code for reply in again.all_replies()] == [Status.SUCCESS] * 3
    pair.old.client.post(send_request("orders"))
    assert first.lock("one", "orders") == [0]  # A renewal waits for nothing else.


def test_a_replica_that_cannot_begin_its_epoch_takes_no_writes(pair, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(Refusal):
        patched.setattr(pair.new.store.log, "write_problem", "the disk has failed")
        promote(pair.new)
    refused(pair.new.client.ask(send_request("orders")), Status.SERVICE_NOT_AVAILABLE, "slave")


def test_a_set_whose_disks_are_full_frees_them(make_rig):
    settings = {"delete_when": EVERY_HOUR, "file_reserved_time": 1, "disk_min_free_bytes": 9 * SEGMENT}
    pair = Pair(make_rig, **settings, min_in_sync_replicas=2, slave_timeout=100 * HOUR)
    for _ in range(15):
        pair.send(b"x" * 8000, TIMER_DELAY_SEC="86400")
    for rig in (pair.old, pair.new):
        rig.disk.usage = lambda path: (SEGMENT, 8 * SEGMENT)
        rig.advance(2 * HOUR)
    for _ in range(8):
        pair.old.advance(60 * SECOND, ticks=4)
        pair.new.advance(60 * SECOND, ticks=4)
        with contextlib.suppress(Refusal):  # The link tries again.
            Tie(pair.old, pair.new).sync()
    assert pair.new.store.log.start >= SEGMENT and pair.old.store.log.start >= SEGMENT


def test_a_new_master_never_removes_a_timer_that_it_has_not_copied_on(make_rig):
    pair = Pair(make_rig, delete_when=EVERY_HOUR, file_reserved_time=1, slave_timeout=100 * HOUR)
    for _ in range(10):
        pair.send(b"x" * 8000)
    for _ in range(3):
        pair.old.run_retention(2 * HOUR)
        Tie(pair.old, pair.new).sync()
    new = pair.new
    assert new.store.log.start == 0 < pair.old.store.log.start
    master_side = promote(new)
    new.clock.advance(3 * HOUR)
    new.broker.lifecycle.checkpoint()
    master_side.require(frozenset({"absent"}))
    new.advance(new.settings.clean_resource_interval, ticks=3)
    master_side.pause_writes("it is handing over")
    new.advance(ticks=4)
    master_side.pause_writes(None)
    master_side.require(frozenset())
    new.client.send("orders", b"late", TIMER_DELAY_SEC=86_400)
    new.fill_segments(3)
    new.run_retention(10 * HOUR)
    new.advance(24 * HOUR)
    assert new.client.bodies("orders") == [b"late"]


def test_what_a_failed_copy_left_behind_the_log_never_comes_back(pair, monkeypatch):
    pair.tie.sync()
    for body in (b"x" * 2000, b"cut off"):
        pair.old.client.post(send_request("orders", body))
    write = pair.new.store.log._unsynced[-1].write

    def fail_at_the_last(position, data):
        write(position, data)
        raise OSError("the disk has failed")

    with monkeypatch.context() as patched, pytest.raises(Refusal):
        patched.setattr(pair.new.store.log._unsynced[-1], "write", fail_at_the_last)
        pair.tie.step()
    pair.new.settle()
    promote(pair.new)
    pair.new.restart("kill")
    assert not pair.new.store.damaged and b"cut off" not in log_of(pair.new)


def test_a_crash_in_start_up_does_not_make_a_shortened_log_whole(pair, monkeypatch):
    rig, layout = pair.new, Layout(pair.new.settings)
    state, end = ReplicaState(rig.store, layout, ""), rig.store.log.end
    pair.send(b"acknowledged")
    state.close()
    rig.kill()
    rig.start(Truncate(end))

    def crash(*_):
        raise Crash

    with monkeypatch.context() as patched, pytest.raises(Crash):
        patched.setattr(ReplicaState, "_save", crash)
        ReplicaState(rig.store, layout, "")
    assert not ReplicaState(rig.store, layout, "").is_whole


def test_retention_waits_until_its_copies_of_timers_are_replicated(make_rig):
    pair = Pair(make_rig, delete_when=EVERY_HOUR, file_reserved_time=0, slave_timeout=HOUR)
    pair.send(b"late", TIMER_DELAY_SEC="86400")
    for _ in range(10):
        pair.send(b"x" * 8000)
    pair.old.run_retention()
    assert pair.old.store.log.start == 0
    pair.tie.sync()
    pair.old.run_retention()
    assert pair.old.store.log.start > 0


def test_a_new_master_gives_locks_their_whole_time(pair):
    opaque = pair.old.client.post(send_request("orders"))
    assert pair.old.broker.locks.acquire("readers", "one", pair.old.store.queues.get("orders", 0))
    pair.tie.sync()
    assert pair.old.client.reply_to(opaque).code == Status.SUCCESS
    pair.new.advance(HOUR)
    promote(pair.new)
    assert pair.new.client.lock("other", "orders") == []


def test_too_few_replicas_refuse_writes(make_rig):
    master = make_rig(**FAILOVER, min_in_sync_replicas=2)
    master_side = promote(master)
    refused(master.client.ask(send_request("orders")), Status.SERVICE_NOT_AVAILABLE, "minInSyncReplicas")
    tie = Tie(master, make_rig(**FAILOVER)).sync()
    assert master_side.ready_to_enter() == {"slave"}
    master_side.require(frozenset({"slave"}))
    opaque = master.client.post(send_request("orders"))
    tie.sync()
    assert master.client.reply_to(opaque).code == Status.SUCCESS
    tie.cut()
    refused(master.client.ask(send_request("orders")), Status.SERVICE_NOT_AVAILABLE, "minInSyncReplicas")


def test_a_slave_enters_the_set_only_with_all_that_is_acknowledged(make_rig):
    master = make_rig(**FAILOVER)
    master_side = promote(master)
    tie = Tie(master, make_rig(**FAILOVER)).sync()
    master.client.send("orders")
    assert master_side.ready_to_enter() == set()
    tie.sync()
    assert master_side.ready_to_enter() == {"slave"}


@pytest.mark.parametrize(
    ("boot", "how", "is_whole"), [("one", "kill", True), ("two", "kill", False), ("two", "close", True)]
)
def test_a_replica_knows_when_a_power_cut_may_have_shortened_its_log(make_rig, boot, how, is_whole):
    rig = make_rig(**FAILOVER)
    layout = Layout(rig.settings)
    first = ReplicaState(rig.store, layout, "one")
    if how == "close":
        first.close()
    for _ in range(2):  # The doubt outlasts another restart.
        rig.restart()
        again = ReplicaState(rig.store, layout, boot)
        assert (again.replica, again.is_whole) == (first.replica, is_whole)


@pytest.mark.parametrize(
    ("ours", "our_end", "theirs", "their_end", "agreed"),
    [
        ([(0, 0), (1, 0)], 90, [(0, 0), (1, 0), (2, 70)], 200, 70),
        ([(0, 0), (1, 0)], 50, [(0, 0), (1, 0), (2, 70)], 200, 50),
        ([(0, 0), (1, 0), (2, 60)], 90, [(0, 0), (1, 0), (3, 70)], 200, 60),
        ([(0, 0), (1, 0), (2, 80)], 90, [(0, 0), (1, 0), (3, 70), (4, 99)], 200, 70),
        ([(5, 10)], 90, [(7, 20)], 200, 0),
    ],
)
def test_two_logs_agree_to_the_end_of_their_last_shared_epoch(ours, our_end, theirs, their_end, agreed):
    assert common_end(ours, our_end, theirs, their_end) == agreed
