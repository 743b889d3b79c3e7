import errno
from pathlib import Path
from random import Random

import pytest

from harness.inprocess.rig import Rig, refused
from liftmq.protocol.codes import Request, Status
from tests.faults.disk import ReadFault, SimulatedDisk


@pytest.mark.parametrize("unreadable_queue", [0, 1])
def test_a_reset_that_fails_says_whether_any_queue_has_moved(unreadable_queue):
    rig = Rig(Path("/data/store"), SimulatedDisk(Random(0)))
    rig.create_topic("orders", 2)
    rig.client.send("orders", queue=unreadable_queue)
    rig.client.heartbeat("member", "readers", {"orders": "*"})
    rig.restart("stop")
    rig.disk.read_fault = ReadFault("read", errno.EIO, after=0, count=100)
    reply = rig.client.call(
        Request.INVOKE_BROKER_TO_RESET_OFFSET, group="readers", topic="orders", timestamp=1
    )
    refused(reply, Status.SYSTEM_ERROR)
    has_moved = rig.client.committed("orders", queue=0) is not None
    assert has_moved == ("broke off at queue orders/1" in reply.remark) == (unreadable_queue == 1)
