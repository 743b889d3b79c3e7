"""The files, as RocketMQ's formats define them."""

import os
import struct
import threading

import pytest

from harness.inprocess.rig import SEGMENT, UnsyncedDisk, log_offset_of, refused, send_request
from liftmq.protocol.codes import Status
from liftmq.protocol.message.properties import hash_text
from liftmq.store.io.disk import Disk
from liftmq.store.io.workers import ThreadWorker, Workers
from liftmq.store.log import allocator


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_segments_roll_with_a_blank_and_a_spare_is_kept_ready(rig):
    folder = rig.settings.commit_log_dir
    rig.client.send("orders", b"x" * 40_000)
    end = rig.store.log.end
    assert log_offset_of(rig.client.send("orders", b"y" * 40_000)) == SEGMENT
    assert names(folder) == [f"{number * SEGMENT:020d}" for number in range(3)]
    assert all(path.stat().st_size == SEGMENT <= path.stat().st_blocks * 512 for path in folder.iterdir())
    assert (folder / ("0" * 20)).read_bytes()[end : end + 8] == struct.pack(">iI", SEGMENT - end, 0xCBD43194)
    rig.stop()
    assert len(names(folder)) == 2


def test_consume_queue_entries(rig):
    for _ in range(21):
        rig.client.send("orders", queue=3, TAGS="TagA")
    last = rig.client.drain("orders", 3)[-1]
    rig.stop()
    folder = rig.settings.consume_queue_dir / "orders" / "3"
    assert names(folder) == [f"{0:020d}", f"{400:020d}"]
    entry = struct.pack(">qiq", last.log_offset, last.size, 2598919)
    assert (folder / f"{400:020d}").read_bytes() == entry.ljust(400, b"\0")


def test_the_index_file(rig):
    offset = log_offset_of(rig.client.send("orders", UNIQ_KEY="ID"))
    now = rig.clock.now_ms()
    rig.stop()
    (path,) = rig.settings.index_dir.iterdir()
    data, key_hash = path.read_bytes(), abs(hash_text("orders#ID"))
    assert (len(path.name), len(data)) == (17, 40 + 64 * 4 + 500 * 20)
    assert struct.unpack_from(">4q2i", data) == (now, now, offset, offset, 1, 2)
    assert struct.unpack_from(">i", data, 40 + key_hash % 64 * 4) == (1,)
    assert struct.unpack_from(">iqii", data, 40 + 64 * 4 + 20) == (key_hash, offset, 0, 0)


def test_a_search_by_key_is_exact_and_keeps_to_its_time(rig):
    start = rig.clock.now_ms()
    for key in ("Aa", "BB", "Aa Aa", "订单"):  # The first two share a hash.
        rig.client.send("orders", key.encode(), KEYS=key)
        rig.advance(1500)
    rig.client.send("other", KEYS="Aa")
    assert rig.client.by_key("orders", "Aa") == [b"Aa", b"Aa Aa"]
    assert rig.client.by_key("orders", "Aa", begin=start + 1) == [b"Aa Aa"]
    assert rig.client.by_key("orders", "Aa", end=start + 2999) == [b"Aa"]
    assert rig.client.by_key("orders", "订单") == ["订单".encode()]


def test_every_store_path_takes_effect(make_rig, tmp_path):
    paths = (
        "store_path_commit_log",
        "store_path_consume_queue",
        "store_path_index",
        "store_checkpoint",
        "abort_file",
    )
    rig = make_rig(**{name: tmp_path / "elsewhere" / name for name in paths})
    rig.client.send("orders")
    rig.checkpoint()
    assert names(tmp_path / "elsewhere") == sorted(paths)
    assert names(rig.settings.store_path_root_dir) == ["liftmq", "lock"]
    rig.restart("stop")
    assert rig.client.bodies("orders") == [b"body"]
    rig.stop()
    assert not (tmp_path / "elsewhere" / "abort_file").exists()
    assert names(rig.settings.store_path_root_dir / "consumequeue" / "orders") == [
        "0"
    ]  # For Apache's broker.


@pytest.mark.parametrize("warm", [False, True])
def test_warming_writes_the_whole_spare(make_rig, warm):
    written = []

    class Watched(UnsyncedDisk):
        def open(self, path, write=False):
            file = super().open(path, write)
            if path.endswith(f"commitlog/{SEGMENT:020d}"):
                file.write = lambda position, data: written.append(len(data))
            return file

    make_rig(disk=Watched(), warm_mapped_file_enable=warm).settle()
    assert sum(written) == (SEGMENT if warm else 0)


def test_the_wait_for_a_segment_is_bounded(make_rig, monkeypatch):
    release = threading.Event()

    class Stuck(UnsyncedDisk):
        def usage(self, path):
            if threading.current_thread().name == "liftmq-allocate" and rig_is_up.is_set():
                release.wait()
            return super().usage(path)

    rig_is_up = threading.Event()
    monkeypatch.setattr(allocator, "MAX_WAIT_S", 0.01)
    rig = make_rig(disk=Stuck(), make_workers=lambda: Workers(lambda name: ThreadWorker(name, lambda: None)))
    rig.workers.drain()
    rig_is_up.set()
    try:
        for _ in range(2):
            rig.client.send("orders", b"x" * 40_000)
        refused(
            rig.client.ask(send_request("orders", b"x" * 40_000)), Status.SERVICE_NOT_AVAILABLE, "too slow"
        )
    finally:
        release.set()
    rig.workers.drain()
    assert rig.client.send("orders", b"x" * 40_000).fields["queueOffset"] == "2"


def test_a_short_write_is_completed(tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, position: real(descriptor, data[:3], position))
    Disk().replace_file(str(tmp_path / "file"), b"0123456789")
    assert (tmp_path / "file").read_bytes() == b"0123456789"
