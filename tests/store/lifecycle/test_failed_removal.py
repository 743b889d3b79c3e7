from pathlib import Path
from random import Random

from harness.inprocess.rig import DAY, EVERY_HOUR, Rig
from liftmq.store.io.layout import Layout
from tests.faults.disk import SimulatedDisk


class StubbornDisk(SimulatedDisk):
    def remove(self, path):
        if "/commitlog/" in path:
            raise PermissionError(path)
        super().remove(path)


def test_segments_that_could_not_be_removed_bring_back_no_deleted_message():
    rig = Rig(Path("/data/store"), StubbornDisk(Random(0)), delete_when=EVERY_HOUR)
    rig.client.send("orders", b"deleted")
    rig.broker.topics.delete("orders")
    rig.fill_segments(2)
    rig.create_topic("orders")
    rig.run_retention(10 * DAY)
    assert rig.store.log.start > 0
    rig.client.send("audit")
    rig.broker.lifecycle.checkpoint()
    rig.disk.replace_file(Layout(rig.settings).rebuild_request, b"")
    rig.disk.remove = lambda path: SimulatedDisk.remove(rig.disk, path)
    rig.restart()
    assert rig.store.log.start == 0
    assert rig.client.bodies("orders") == []


def test_segments_that_could_not_be_removed_come_back_with_their_queues():
    rig = Rig(Path("/data/store"), StubbornDisk(Random(0)), delete_when=EVERY_HOUR)
    for _ in range(50):
        rig.client.send("orders")
    rig.broker.lifecycle.checkpoint()
    rig.fill_segments(2)
    rig.run_retention(10 * DAY)
    assert rig.client.bodies("orders") == []
    rig.client.send("audit")
    rig.broker.lifecycle.checkpoint()
    rig.disk.remove = lambda path: SimulatedDisk.remove(rig.disk, path)
    rig.restart()
    assert rig.client.bodies("orders") == [b"body"] * 50
