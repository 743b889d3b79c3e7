"""Reads and opens fail at any moment. The answer to a send stays true, and a timer fires once."""

import errno
import os
import random

import pytest

from harness.inprocess.pending import recall
from harness.inprocess.replicas import SLAVE, Tie
from harness.inprocess.rig import DAY, SECOND, UnsyncedDisk, batch_request
from liftmq.protocol.bodies.common import TopicConfig
from liftmq.protocol.codes import Status
from liftmq.protocol.names import RESEND_WINDOW
from liftmq.store.io.descriptors import shares_of
from liftmq.store.io.disk import Disk, FileReader


class UnreadableDisk(UnsyncedDisk):
    """`fails` says whether the next read, or open for reading, does."""

    def __init__(self):
        self.fails = lambda: False

    def _check(self):
        if self.fails():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def open(self, path, write=False):
        if not write:
            self._check()
        file = super().open(path, write)
        read = file.read
        file.read = lambda position, size: self._check() or read(position, size)
        return file


@pytest.fixture
def rig(make_rig):
    return make_rig(disk=UnreadableDisk())


def test_the_first_send_after_a_restart_reads_nothing(rig):
    rig.client.send("orders", b"before", KEYS="k")
    rig.restart("stop")
    rig.disk.fails = lambda: True
    rig.client.send("orders", b"after", KEYS="k")
    rig.disk.fails = lambda: False
    assert rig.client.by_key("orders", "k") == [b"before", b"after"]


def timers_in_files(rig, count):
    rig.store.schedule.run_length = 150
    sent = [rig.client.send("orders", b"%d" % number, TIMER_DELAY_SEC=3600) for number in range(count)]
    rig.checkpoint()
    return sent


def test_timers_fire_once_and_recalled_ones_never_whichever_reads_fail(rig):
    for each in timers_in_files(rig, 450)[::2]:
        recall(rig, each)
    rig.checkpoint()
    chance = random.Random(1)
    rig.disk.fails = lambda: chance.random() < 0.6
    rig.advance(3600 * SECOND, ticks=200)
    rig.disk.fails = lambda: False
    rig.advance()
    assert rig.client.bodies("orders") == [b"%d" % number for number in range(1, 450, 2)]
    assert rig.store.schedule.count == 0


def test_a_snapshot_taken_after_a_failed_read_repeats_no_timer(rig):
    timers_in_files(rig, 150)
    rig.store.log.read(0, 1)
    rig.disk.fails = lambda: rig.broker.timers.fired > 0
    rig.advance(3600 * SECOND, ticks=3)
    assert 0 < rig.broker.timers.fired < 150
    rig.disk.fails = lambda: False
    rig.restart("stop")
    rig.advance()
    assert rig.client.bodies("orders") == [b"%d" % number for number in range(150)]


def test_a_batch_whose_resend_check_fails_stores_nothing(rig):
    rig.broker.topics.update(TopicConfig("orders", 1, 1, attributes={RESEND_WINDOW: "300"}))
    rig.client.send("orders", b"old", UNIQ_KEY="old")
    rig.restart("stop")
    rig.disk.fails = lambda: True
    batch = batch_request("orders", [(b"new", {"UNIQ_KEY": "new"}), (b"old", {"UNIQ_KEY": "old"})])
    assert rig.client.ask(batch).code != Status.SUCCESS
    rig.disk.fails = lambda: False
    assert rig.client.bodies("orders") == [b"old"]


def test_a_slave_that_can_read_nothing_goes_on_following(make_rig):
    master, slave = make_rig(), make_rig(**SLAVE, disk=UnreadableDisk())
    timers_in_files(master, 150)
    tie = Tie(master, slave)
    slave.store.schedule.run_length = 150
    tie.sync()
    slave.checkpoint()
    assert [run.unsaved for run in slave.store.schedule.runs.values()] == [None]
    slave.disk.fails = lambda: True
    master.advance(3600 * SECOND)
    master.fill_segments(2)
    tie.sync()
    slave.disk.fails = lambda: False
    tie.cut()
    slave.restart("stop", broker_role="ASYNC_MASTER", broker_id=0)
    slave.advance(DAY)
    assert slave.client.bodies("orders") == [b"%d" % number for number in range(150)]


@pytest.mark.parametrize("limit", [64, 256, 1024, 65_536])
def test_the_shares_of_descriptors_leave_some_over(limit):
    assert min(shares_of(limit)) >= 2
    assert sum(shares_of(limit)) <= limit - 16


def test_the_cache_gives_up_its_own_files_when_descriptors_run_out(tmp_path):
    class ThreeAtOnce(Disk):
        count = 0

        def open(self, path, write=False):
            if self.count == 3:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            file = super().open(path, write)
            self.count += 1
            close = file.close
            file.close = lambda: close() or setattr(self, "count", self.count - 1)
            return file

    reader = FileReader(ThreeAtOnce())
    for name in "abcde":
        (tmp_path / name).write_text(name)
        assert reader.read(str(tmp_path / name), 0, 1) == name.encode()
    reader.close()


def test_a_python_without_the_flag_for_reads_that_do_not_wait(rig, monkeypatch):
    rig.client.send("orders")
    rig.restart("stop")
    monkeypatch.delattr(os, "RWF_NOWAIT")
    assert rig.client.bodies("orders") == [b"body"]
