"""A master and its slaves with fixed roles, on the injected clock."""

import dataclasses

import pytest

from harness.inprocess.replicas import SLAVE, Tie, log_of
from harness.inprocess.rig import DAY, EVERY_HOUR, HOUR, SECOND, bodies, pull_request, refused, send_request
from liftmq.errors import LiftmqError
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.remoting.command import Command
from liftmq.replication.slave import DivergedError
from liftmq.replication.wire import MAX_READ, LogBatch
from liftmq.store.lifecycle.rewind import Truncate

AS_MASTER = {"broker_role": "ASYNC_MASTER", "broker_id": 0}


@pytest.fixture
def slave(make_rig):
    return make_rig(**SLAVE)


def test_a_new_slave_copies_the_whole_log_byte_for_byte(rig, make_rig):
    slave = make_rig(**SLAVE, mapped_file_size_commit_log=8192)
    rig.client.send("orders", b"first", KEYS="o-1")
    rig.fill_segments(3)
    rig.client.send("orders", b"last")
    assert Tie(rig, slave).sync().rewinds == ["StartEmpty"]
    assert log_of(slave) == log_of(rig)
    assert slave.client.bodies("orders") == [b"first", b"last"]
    assert slave.client.by_key("orders", "o-1") == [b"first"]


def test_a_long_backlog_comes_in_bounded_batches_of_whole_records(make_rig, slave):
    master = make_rig(mapped_file_size_commit_log=8 * MAX_READ)
    sent = [bytes([size % 251]) * size for size in (300_000, 3 * MAX_READ, *[400_001] * 14)]
    for body in sent:
        master.client.send("orders", body)
    tie, ends = Tie(master, slave), [0]
    while tie.step():
        ends.append(slave.store.log.end)
        assert len(slave.client.bodies("orders")) == slave.store.queues.get("orders", 0).end
    assert len(ends) > 5
    assert slave.client.bodies("orders") == sent


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_slave_goes_on_from_wherever_it_was_stopped(rig, slave, how):
    rig.fill_segments(3)
    has_more = True
    while has_more:  # The first steps end exactly at a segment's end.
        tie = Tie(rig, slave)
        has_more = tie.step()
        tie.cut()
        slave.restart(how)
    assert tie.rewinds == []
    assert log_of(slave) == log_of(rig)


def test_all_state_follows_from_the_log_and_a_slave_can_be_made_master(rig, slave):
    tie = Tie(rig, slave)
    rig.create_topic("orders", 2)
    rig.create_topic("gone")
    rig.client.send("gone")
    rig.broker.topics.delete("gone")
    rig.client.send("orders", b"fired", TIMER_DELAY_SEC=1)
    rig.client.send("orders", b"pending", TIMER_DELAY_SEC=3600)
    rolled_back, open_half = rig.client.prepare("orders", b"never"), rig.client.prepare("orders", b"open")
    rig.client.end_transaction(rolled_back, SysFlag.ROLLBACK)
    rig.advance(2 * SECOND)
    rig.client.commit("orders", 1)
    assert rig.client.lock("one", "orders") == [0]
    tie.sync()
    slave.advance(2 * HOUR)  # A slave fires nothing itself.
    assert log_of(slave) == log_of(rig)
    assert "gone" not in slave.broker.topics.table
    assert slave.client.committed("orders") == 1

    slave.restart("stop", **AS_MASTER)
    assert slave.client.lock("other", "orders") == []
    refused(slave.client.end_transaction(rolled_back, SysFlag.COMMIT), Status.ILLEGAL_OPERATION)
    slave.advance()
    assert slave.client.end_transaction(open_half, SysFlag.COMMIT).code == Status.SUCCESS
    assert slave.client.bodies("orders") == [b"fired", b"pending", b"open"]


def test_a_slave_takes_no_writes_and_serves_consumers(rig, slave):
    rig.client.send("orders", b"one")
    tie = Tie(rig, slave).sync()
    refused(slave.client.ask(send_request("orders")), Status.SERVICE_NOT_AVAILABLE, "slave")
    refused(slave.client.ask(send_request("new")), Status.SERVICE_NOT_AVAILABLE, "slave")
    assert slave.client.lock("one", "orders") is None
    slave.client.heartbeat("consumer", "new-group", {"orders": "*"})
    assert bodies(slave.client.pull("orders", group="new-group", commitOffset=1)) == [b"one"]
    assert slave.client.committed("orders", "new-group") == 1
    # A consumer that has read further on the master is not sent back.
    held = slave.client.post(pull_request("orders", 2, hold_ms=15_000))
    rig.client.send("orders", b"two")
    rig.client.send("orders", b"three")
    tie.sync()
    assert bodies(slave.client.reply_to(held)) == [b"three"]
    assert log_of(slave) == log_of(rig)


def test_a_sync_master_says_success_only_once_a_slave_has_the_message(make_rig, slave):
    master = make_rig(broker_role="SYNC_MASTER")
    master.create_topic("orders")
    assert master.client.ask(send_request("orders", b"alone")).code == Status.SLAVE_NOT_AVAILABLE
    tie = Tie(master, slave).sync()

    sent = master.client.post(send_request("orders", b"copied"))
    assert tie.step()
    assert master.client.reply_to(sent) is None
    assert master.client.bodies("orders") == [b"alone"]
    tie.sync()
    assert master.client.reply_to(sent).code == Status.SUCCESS

    sent = master.client.post(send_request("orders", b"stalled"))
    master.advance(master.settings.slave_timeout + 1)
    late = master.client.reply_to(sent)
    assert (late.code, late.fields["queueOffset"]) == (Status.FLUSH_SLAVE_TIMEOUT, "2")
    assert master.client.commit("orders", 1).code == Status.SUCCESS

    tie.sync()
    sent = master.client.post(send_request("orders", b"left"))
    tie.cut()
    assert master.client.reply_to(sent).code == Status.SLAVE_NOT_AVAILABLE
    assert master.client.bodies("orders") == [b"alone", b"copied", b"stalled", b"left"]
    assert "too few slaves" in master.replica.status().problem


def test_in_sync_replicas_counts_the_copies(make_rig):
    master = make_rig(broker_role="SYNC_MASTER", in_sync_replicas=3)
    ties = [Tie(master, make_rig(**SLAVE), name).sync() for name in ("one", "two")]
    sent = master.client.post(send_request("orders"))
    ties[0].sync()
    assert master.client.reply_to(sent) is None
    ties[1].sync()
    assert master.client.reply_to(sent).code == Status.SUCCESS


def test_under_sync_flush_a_slave_acknowledges_only_what_it_has_synced(make_rig):
    master = make_rig(broker_role="SYNC_MASTER", flush_disk_type="SYNC_FLUSH")
    slave = make_rig(**SLAVE, flush_disk_type="SYNC_FLUSH")
    tie = Tie(master, slave).sync()
    slave.workers.flush.collect = lambda: None
    sent = master.client.post(send_request("orders"))
    tie.sync()
    assert slave.store.log.written == master.store.log.written
    assert master.client.reply_to(sent) is None
    slave.workers.flush.drain()
    tie.sync()
    assert master.client.reply_to(sent).code == Status.SUCCESS


def test_under_sync_flush_a_slave_gets_nothing_that_the_master_could_lose(make_rig, slave):
    master = make_rig(flush_disk_type="SYNC_FLUSH")
    tie = Tie(master, slave).sync()
    master.workers.flush.collect = lambda: None
    master.client.post(send_request("orders"))
    tie.sync()
    assert slave.store.log.end == master.store.log.flushed < master.store.log.written


def test_a_foreign_log_is_never_overwritten(rig, make_rig):
    other = make_rig()
    other.client.send("orders", b"mine")
    other.restart("stop", **SLAVE)
    before = log_of(other)
    with pytest.raises(DivergedError, match="another store"):
        Tie(rig, other)
    assert log_of(other) == before
    refused(other.client.pull("orders"), Status.SERVICE_NOT_AVAILABLE, "another store")


@pytest.mark.parametrize("written_again", [[], [b"same"], [b"a longer one", b"and more"]])
def test_a_master_that_lost_its_end_does_not_truncate_its_slave(rig, slave, written_again):
    rig.client.send("orders", b"kept")
    synced = rig.store.log.end
    rig.client.send("orders", b"lost")
    Tie(rig, slave).sync()
    rig.kill()
    rig.start(Truncate(synced))
    for body in written_again:
        rig.client.send("orders", body)
    with pytest.raises(DivergedError, match="lacks"):
        Tie(rig, slave)
    slave.restart("stop", **AS_MASTER)
    assert slave.client.bodies("orders") == [b"kept", b"lost"]


def test_a_slave_of_another_broker_name_or_an_older_version_is_refused(rig, make_rig):
    with pytest.raises(AssertionError, match="this is broker-a"):
        Tie(rig, make_rig(**SLAVE, broker_name="broker-b"))
    refused(rig.client.call(Request.JOIN_MASTER, linkVersion=0), Status.ILLEGAL_OPERATION, "upgrade")
    refused(rig.client.call(Request.ACKNOWLEDGE_LOG, acked=1), Status.ILLEGAL_OPERATION, "joins")


def test_a_slave_cannot_acknowledge_what_it_was_never_sent(make_rig, slave):
    master = make_rig(broker_role="SYNC_MASTER")
    tie = Tie(master, slave).sync()
    refused(tie.client.call(Request.ACKNOWLEDGE_LOG, acked=1 << 40), Status.ILLEGAL_OPERATION)
    assert master.client.ask(send_request("orders")) is None


def test_a_batch_that_changed_on_its_way_is_refused(slave):
    batch = LogBatch(0, b"records", False, 0, 7, 7)
    reply = batch.as_reply(Command(0))
    assert LogBatch.of_reply(reply) == batch
    for fields, body in [({}, b"recorts"), ({"log": "0 0 0 7 9"}, b"records"), ({"log": ""}, b"records")]:
        with pytest.raises(MalformedError):
            LogBatch.of_reply(Command(0, reply.fields | fields, body))
    with pytest.raises(MalformedError, match="does not fit"):
        slave.replica.side.append(dataclasses.replace(batch, offset=5))


def test_a_slave_removes_what_its_master_has_and_keeps_the_pending_timers(make_rig, slave):
    master = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    master.client.send("orders", b"late", TIMER_DELAY_SEC=3 * 86_400)
    master.fill_segments(3)
    Tie(master, slave).sync()
    slave.restart("stop", delete_when=EVERY_HOUR, file_reserved_time=0)
    slave.run_retention(DAY)
    assert slave.store.log.start == 0

    master.run_retention(2 * HOUR)
    assert Tie(master, slave).sync().rewinds == []
    slave.checkpoint()
    slave.advance(ticks=4)
    assert slave.store.log.start == master.store.log.start > 0
    slave.restart("kill", **AS_MASTER, delete_when=frozenset())
    slave.advance(3 * DAY)
    assert slave.client.bodies("orders") == [b"late"]


@pytest.mark.parametrize("had_copied", [False, True])
def test_a_slave_starts_at_what_the_master_still_has(make_rig, slave, had_copied):
    master = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    master.client.send("orders", b"expired")
    master.client.send("orders", b"late", TIMER_DELAY_SEC=86_400)
    master.client.commit("orders", 1)
    if had_copied:
        Tie(master, slave).sync().cut()
    master.fill_segments(3)
    master.run_retention(2 * HOUR)
    assert Tie(master, slave).sync().rewinds == ["StartEmpty"]
    assert log_of(slave) == log_of(master)
    slave.restart("kill", **AS_MASTER)
    slave.advance(2 * DAY)
    assert [(each.queue_offset, each.body) for each in slave.client.drain("orders")] == [(1, b"late")]
    assert slave.client.committed("orders") == 1


def test_a_log_that_was_found_to_differ_is_kept_when_the_master_has_expired_that_far(make_rig, slave):
    master = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    end = master.store.log.end
    master.client.send("orders", b"the only copy")
    Tie(master, slave).sync()
    master.kill()
    master.start(Truncate(end))
    for _ in range(2):
        with pytest.raises(DivergedError):
            Tie(master, slave)
        master.fill_segments(3)
        master.run_retention(2 * HOUR)


def test_a_slave_that_fails_to_apply_a_record_saves_no_state_without_it(rig, slave, monkeypatch):
    tie = Tie(rig, slave).sync()
    rig.client.post(send_request("orders", b"late", properties={"TIMER_DELAY_SEC": "60"}))
    rig.client.send("orders", b"now")
    monkeypatch.setattr(slave.broker.journal, "replay", lambda record: 1 // 0)
    with pytest.raises(MalformedError, match="cannot apply"):
        tie.step()
    slave.restart("stop", **AS_MASTER)
    slave.advance(HOUR)
    assert slave.client.bodies("orders") == [b"now", b"late"]


def test_retention_between_the_offer_and_the_comparison_is_no_difference(make_rig, slave):
    master = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    Tie(master, slave).sync().cut()
    master.fill_segments(3)
    offer = master.replica.master_side.offer(master.replica.identity)
    master.run_retention(2 * HOUR)
    with pytest.raises(LiftmqError, match="removed a segment"):
        slave.replica.side.compare(offer, b"")
    assert Tie(master, slave).rewinds == ["StartEmpty"]


def test_a_new_slave_cuts_a_torn_write_and_does_not_take_it_for_damage(rig, slave):
    Tie(rig, slave).sync().cut()
    end = slave.store.log.end
    rig.client.send("orders", b"x" * 2000)
    rig.client.send("orders", b"after the hole")
    Tie(rig, slave).sync()
    slave.kill()
    with open(f"{slave.store.log.folder}/{0:020d}", "r+b") as segment:
        segment.seek(end)
        segment.write(bytes(1024))
    slave.start()
    assert (slave.store.log.end, slave.store.damaged) == (end, {})
