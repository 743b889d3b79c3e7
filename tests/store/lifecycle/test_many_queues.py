"""A checkpoint of many queues syncs their file system once, and leaves them as safe as one of few."""

import threading
from random import Random

import pytest

from harness.inprocess.rig import UnsyncedDisk, send_request
from liftmq.store.io.disk import Disk
from liftmq.store.io.workers import ThreadWorker, Worker, Workers
from tests.faults.disk import SimulatedDisk


def send_to_each(rig, count, body):
    for queue in range(count):
        rig.client.post(send_request("orders", body, queue))
    rig.settle()


@pytest.mark.parametrize("count", [3, 130])
def test_saved_queues_outlast_a_power_cut(make_rig, caplog, count):
    synced = []
    disk = SimulatedDisk(Random(0), lambda path: synced.append(path))
    rig = make_rig(disk=disk)
    rig.create_topic("orders", count)
    for body in (b"new files", b"old files"):
        send_to_each(rig, count, body)
        synced.clear()
        rig.checkpoint()
        assert rig.store.unsaved_entries == 0
        assert len([path for path in synced if "/orders" in path]) <= (0 if count > 128 else 2 * count + 1)
        rig.kill()
        disk.revive(after_power_cut=True)
        rig.start()

    assert "rebuilding" not in caplog.text
    assert all(rig.client.bodies("orders", queue) == [b"new files", b"old files"] for queue in range(count))


@pytest.mark.skipif(not Disk().can_sync_file_system(), reason="only Linux has the call")
def test_a_real_file_system_is_synced_or_says_why_not(tmp_path):
    Disk().sync_file_system("/dev/shm")  # It has nothing to write, whatever else the machine is doing.
    with pytest.raises(FileNotFoundError):
        Disk().sync_file_system(str(tmp_path / "absent"))


def test_the_loop_lends_a_bounded_time_to_a_checkpoint_that_falls_behind(make_rig, monkeypatch):
    is_writing, may_go_on, lent = threading.Event(), threading.Event(), []

    class SlowDisk(UnsyncedDisk):
        def open(self, path, write=False):
            if write and "/orders/" in path:
                is_writing.set()
                may_go_on.wait(60)
            return super().open(path, write)

    def worker(name):
        return ThreadWorker(name, lambda: None) if name == "checkpoint" else Worker()

    monkeypatch.setattr("liftmq.store.lifecycle.checkpoints._ENTRIES_PER_LENT_MS", 1)
    rig = make_rig(disk=SlowDisk(), make_workers=lambda: Workers(worker))
    rig.create_topic("orders", 50)
    rig.client.send("orders")
    rig.checkpoint()
    assert is_writing.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr(rig.workers.checkpoint, "wait", lent.append)
        rig.advance()
        assert lent == []
        send_to_each(rig, 50, b"more")
        rig.advance()
    may_go_on.set()
    assert lent == [0.02]
