"""A real, small filesystem that another file fills to the last byte."""

import contextlib
import errno
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.inprocess.rig import send_request
from harness.servers.processes import Liftmq, wait_until
from harness.wire.link import Link, succeeded
from liftmq.protocol.codes import Status, SysFlag

pytestmark = pytest.mark.system

MIB = 1024 * 1024
SEGMENT = 256 * 1024
SMALL = {
    "mappedFileSizeCommitLog": SEGMENT,
    "mappedFileSizeConsumeQueue": 4000,
    "maxHashSlotNum": 4096,
    "maxIndexNum": 20_000,
    # So that checkpoints, too, meet the full disk.
    "flushIntervalConsumeQueue": 50,
    "flushConsumeQueueThoroughInterval": 50,
}


class SmallDisk:
    """`path` is where a process that `python` starts sees it."""

    def __init__(self, path, holder_pid):
        self.path = path
        self.python = path.with_name("python")
        enter = f"nsenter --target {holder_pid} --user --mount --preserve-credentials"
        self.python.write_text(f'#!/bin/sh\nexec {enter} {shlex.quote(sys.executable)} "$@"\n')
        self.python.chmod(0o755)
        self._filler = Path(f"/proc/{holder_pid}/root{path}/filler")

    def fill(self):
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError) as caught:
            for _ in range(16):
                file.write(bytes(MIB))
        assert caught.value.errno == errno.ENOSPC

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path):
    """A tmpfs in the mount namespace of a child, which needs no root and leaves nothing mounted."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && read _'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n", "this test needs user namespaces"
        yield SmallDisk(mount_point, holder.pid)


class Shop:
    """A server on the small disk, and all that it has acknowledged."""

    def __init__(self, folder, disk, settings):
        self.server = Liftmq(folder, SMALL | settings, disk.python)
        self.server.data = disk.path / "data"
        self.acknowledged = []
        self.offset = None
        self.link = None
        self._numbers = itertools.count()

    def start(self):
        self.link = Link(self.server.start().broker_address)

    def end(self, how):
        self.link.close()
        return getattr(self.server, how)()

    def send(self):
        """True if it is stored. A refusal must be the clear one."""
        key = f"key-{next(self._numbers)}"
        reply = self.link.ask(send_request("orders", key.encode().ljust(3000), properties={"KEYS": key}))
        if reply.code == Status.SUCCESS:
            self.acknowledged.append((key, reply.fields["msgId"]))
            return True
        assert reply.code == Status.SERVICE_NOT_AVAILABLE and "disk is full" in reply.remark, reply
        return False

    def send_until_refused(self):
        # The segments that are already reserved may still be filled.
        assert not all(self.send() for _ in range(3 * SEGMENT // 3000))

    def commit(self):
        self.offset = len(self.acknowledged)
        succeeded(self.link.commit("orders", self.offset))

    def check(self):
        records = self.link.drain("orders")
        assert [(each.body.decode().strip(), each.offset_id()) for each in records] == self.acknowledged
        for record in records:
            assert self.link.by_key("orders", record.body.decode().strip()) == [record.body]
        assert self.link.committed("orders") == self.offset

    def resume(self):
        wait_until(self.send, what="sends to resume")
        assert all(self.send() for _ in range(2 * SEGMENT // 3000))
        self.check()


@pytest.fixture
def open_shop(tmp_path, disk):
    with contextlib.ExitStack() as cleanup:

        def opened(**settings):
            shop = Shop(tmp_path, disk, settings)
            shop.start()
            cleanup.callback(shop.end, "kill")
            assert all(shop.send() for _ in range(120))
            shop.commit()
            return shop

        yield opened
    log = (tmp_path / "liftmq.log").read_text()
    assert not any(alarm in log for alarm in ("Traceback", "CRITICAL", "background work failed")), log


@pytest.mark.parametrize(("floor", "mode"), [(MIB, "ASYNC_FLUSH"), (0, "SYNC_FLUSH")])
def test_sends_are_refused_while_reads_go_on_and_resume_unaided(open_shop, disk, floor, mode):
    shop = open_shop(diskMinFreeBytes=floor, flushDiskType=mode)
    half = shop.link.prepare("transacted")
    disk.fill()
    shop.send_until_refused()

    shop.commit()
    shop.check()
    disk.fill()
    shop.send_until_refused()
    outcome = shop.link.end_transaction(half, SysFlag.COMMIT)
    assert outcome.code in (Status.SUCCESS, Status.SERVICE_NOT_AVAILABLE), outcome

    disk.free()
    shop.resume()
    shop.link.end_transaction(half, SysFlag.COMMIT)
    shop.end("kill")
    shop.start()
    shop.check()
    assert shop.link.bodies("transacted") == [b"half"]


@pytest.mark.parametrize(("floor", "ending"), [(MIB, "stop"), (0, "kill")])
def test_a_restart_on_the_full_disk_serves_reads_and_loses_nothing(open_shop, disk, floor, ending):
    shop = open_shop(diskMinFreeBytes=floor)
    shop.link.send("timed", b"timer", TIMER_DELAY_MS=700)
    disk.fill()
    shop.send_until_refused()
    shop.commit()

    shop.end(ending)
    disk.fill()  # A stop gives back the spare segment.
    shop.start()

    shop.check()
    disk.fill()
    shop.send_until_refused()
    shop.commit()
    disk.free()
    shop.resume()
    assert wait_until(lambda: shop.link.bodies("timed")) == [b"timer"]


def test_offset_commits_that_use_up_the_last_room_are_refused_clearly(open_shop, disk):
    shop = open_shop(diskMinFreeBytes=0)
    disk.fill()
    shop.send_until_refused()

    for offset in range(SEGMENT // 100):
        reply = shop.link.commit("orders", offset % 2)
        if reply.code != Status.SUCCESS:
            break
    assert reply.code == Status.SERVICE_NOT_AVAILABLE and "disk is full" in reply.remark, reply

    # The log now ends at the very end of its last segment.
    shop.end("kill")
    disk.fill()
    shop.start()
    shop.offset = (offset - 1) % 2
    shop.check()
    disk.free()
    shop.resume()


def test_a_first_start_on_a_full_disk_says_so_and_spoils_nothing(tmp_path, disk):
    shop = Shop(tmp_path, disk, {"diskMinFreeBytes": 0})
    disk.fill()

    with pytest.raises(RuntimeError, match=r"exited with 1:\n.*No space left on device.*\n$"):
        shop.start()

    disk.free()
    shop.start()
    try:
        shop.resume()
    finally:
        shop.end("kill")
