"""Reads of what is not in the page cache wait for a worker, and hold nobody else up."""

import errno
import mmap
import os
import threading
from random import Random

import pytest

from harness.inprocess.popping import Popper, popped_in
from harness.inprocess.rig import EVERY_HOUR, UnsyncedDisk, bodies, pull_request, refused
from liftmq.broker.insight import lookup
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.remoting.command import Command
from liftmq.store.index.checked_reader import CheckedReader
from liftmq.store.index.key_search import MAX_STEPS
from liftmq.store.io.disk import Disk, File
from liftmq.store.io.workers import ThreadWorker, Worker, Workers

PAGE = 512
SENT = [b"%04d" % number * 250 for number in range(200)]


class ColdDisk(UnsyncedDisk):
    """Nothing is cached until it is loaded. It notes each read that would have stalled its thread."""

    def __init__(self):
        self.cached = None  # Everything.
        self.stalls = []
        self.is_broken = False

    def evict(self):
        self.cached = set()

    def open(self, path, write=False):
        file = super().open(path, write)
        if write:
            return file
        read, disk = file.read, self

        def pages(position, size):
            return {(path, page) for page in range(position // PAGE, (position + size - 1) // PAGE + 1)}

        def is_cached(position, size):
            return disk.cached is None or pages(position, size) <= disk.cached

        def note(position, size):
            if not is_cached(position, size):
                disk.stalls.append(path)

        def load(position, size):
            if disk.is_broken:
                raise OSError(errno.EIO, "broken")
            if disk.cached is not None:
                disk.cached |= pages(position, size)
            return read(position, size)

        class View(mmap.mmap):
            def __getitem__(self, span):  # The kernel comes this way only when it is not compiled.
                note(span.start, span.stop - span.start)
                return super().__getitem__(span)

        file.read = lambda position, size: note(position, size) or read(position, size)
        file.read_cached = lambda position, size: read(position, size) if is_cached(position, size) else None
        file.load, file.view = load, lambda: View(file._descriptor, 0, access=mmap.ACCESS_READ)
        return file


class SlowReader(Worker):
    is_held = False

    def collect(self):
        if not self.is_held:
            super().collect()


def workers():
    return Workers(lambda name: SlowReader() if name == "read" else Worker())


def filled(make_rig, **settings):
    rig = make_rig(disk=ColdDisk(), make_workers=workers, mapped_file_size_commit_log=100_000, **settings)
    rig.create_topic("orders")
    for number, body in enumerate(SENT):
        rig.client.send("orders", body, KEYS=f"key-{number}", TAGS="rare" if number % 90 == 89 else "usual")
    rig.restart("stop")
    return rig


@pytest.fixture
def cold(make_rig):
    rig = filled(make_rig)
    rig.disk.evict()
    return rig


def post_to_slow_disk(rig, request):
    rig.workers.read.is_held = True
    client = rig.connect()
    opaque = client.post(request)
    rig.advance(300)
    assert client.reply_to(opaque) is None

    def finish():
        rig.workers.read.is_held = False
        for _ in range(10):  # A load that ends begins a turn, which may ask for the next.
            rig.settle()
        return client.reply_to(opaque)

    return finish


def query(key, end=2**62):
    fields = {"topic": "orders", "key": key, "maxNum": "8", "beginTimestamp": "0", "endTimestamp": str(end)}
    return Command(Request.QUERY_MESSAGE, fields)


@pytest.mark.parametrize("hold", [0, 100, 20_000])
def test_a_pull_waits_for_the_disk_while_others_are_served(cold, hold):
    finish = post_to_slow_disk(cold, pull_request("orders", hold_ms=hold))

    cold.client.send("orders", b"new")
    assert bodies(cold.client.pull("orders", len(SENT), group="others")) == [b"new"]
    cold.disk.stalls.clear()  # This disk does not cache what is written.

    found = bodies(finish())
    assert found == SENT[: len(found)] != []
    assert (cold.disk.stalls, cold.broker.pulls.held.held_count) == ([], 0)


@pytest.mark.parametrize(("expression", "wanted"), [("*", SENT), ("rare", SENT[89::90])])
def test_a_cold_backlog_comes_whole_and_in_order(cold, expression, wanted):
    assert cold.client.bodies("orders", expression=expression) == wanted
    assert cold.disk.stalls == []


@pytest.mark.parametrize(
    ("is_always_paced", "sent_bytes", "quiet_ms", "is_paced"),
    [
        (False, 0, 0, False),
        (False, 1, 0, True),
        (False, 1, 1000, False),
        (False, 200_000, 0, False),
        (True, 0, 0, True),
        (True, 200_000, 0, True),
    ],
    ids=["no-senders", "a-sender", "it-has-stopped", "to-catch-up-with-it", "on-request", "whatever-is-sent"],
)
def test_cold_reads_pause_for_senders(make_rig, monkeypatch, is_always_paced, sent_bytes, quiet_ms, is_paced):
    rig = filled(make_rig, cold_data_flow_control_enable=is_always_paced)
    blocks = rig.store.log.end // 65_536
    rig.create_topic("other")
    for done in range(0, sent_bytes, 20_000):
        rig.client.send("other", bytes(min(sent_bytes - done, 20_000)))
    rig.advance(quiet_ms)
    rig.disk.evict()
    rig.store.cache.forget()
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    assert rig.client.bodies("orders") == SENT
    assert len(pauses) >= blocks if is_paced else pauses == []
    assert rig.disk.stalls == []


def test_what_is_cached_needs_no_worker(make_rig):
    rig = filled(make_rig)
    rig.workers.read.is_held = True
    assert rig.client.bodies("orders") == SENT
    assert rig.client.by_key("orders", "key-7") == [SENT[7]]


def test_pages_that_were_evicted_are_noticed_again(cold):
    cold.client.bodies("orders")
    cold.disk.evict()
    cold.advance(1000)
    cold.disk.stalls.clear()
    assert (cold.client.bodies("orders"), cold.disk.stalls) == (SENT, [])


@pytest.mark.parametrize("wait", [0, 20_000])
def test_a_receive_waits_for_the_disk(cold, wait):
    cold.advance()  # The watch's first round would read the age of the group's oldest message.
    finish = post_to_slow_disk(cold, Popper(cold).request(4, wait_ms=wait))
    assert [each.body for each in popped_in(finish())] == SENT[:4]
    assert cold.disk.stalls == []


def test_a_receive_that_asked_for_no_wait_ends_when_the_disk_brings_nothing(cold):
    finish = post_to_slow_disk(cold, Popper(cold).request(4, expression="absent"))
    assert popped_in(finish()) == []


def test_a_receive_that_asked_for_no_wait_is_told_when_the_disk_takes_too_long(cold):
    finish = post_to_slow_disk(cold, Popper(cold).request(4))
    cold.advance(1000)
    refused(finish(), Status.SYSTEM_BUSY, "still looking")


def test_a_look_up_waits_for_the_disk(cold):
    finish = post_to_slow_disk(cold, query("key-7"))
    cold.client.send("orders")
    cold.disk.stalls.clear()  # The send has read the newest index file's slots.
    assert bodies(finish()) == [SENT[7]]
    refused(cold.client.ask(query("absent")), Status.QUERY_NOT_FOUND)
    assert cold.disk.stalls == []


def test_a_look_up_reads_its_index_files_side_by_side(make_rig, monkeypatch):
    rig = filled(make_rig, max_index_num=50, max_hash_slot_num=16)
    rig.advance(ticks=30)
    rig.disk.evict()
    jobs, submit = [], rig.workers.read.submit
    monkeypatch.setattr(rig.workers.read, "submit", lambda job, done: jobs.append(job) or submit(job, done))
    assert rig.client.by_key("orders", "key-0") == SENT[:1]
    assert len(jobs) < len(rig.store.index.files) == 9
    assert rig.disk.stalls == []


def test_a_long_look_up_reads_each_entry_once_and_takes_many_turns(make_rig, monkeypatch):
    rig = behind_a_busy_key(make_rig, 2000)
    end = rig.clock.now_ms() - 1000
    rig.restart("stop")
    finish = post_to_slow_disk(rig, query("busy", end))
    assert bodies(finish()) == [b"wanted"]

    rig.disk.evict()
    reads, read = [], CheckedReader.read_cached
    monkeypatch.setattr(CheckedReader, "read_cached", lambda *place: reads.append(place) or read(*place))
    assert bodies(rig.client.ask(query("busy", end))) == [b"wanted"]
    assert 2000 < len(reads) < 2200
    assert rig.disk.stalls == []


def behind_a_busy_key(make_rig, count, **settings):
    rig = make_rig(disk=ColdDisk(), make_workers=workers, **{"max_index_num": 300_000} | settings)
    rig.client.send("orders", b"wanted", KEYS="busy")
    rig.advance(5000)
    for _ in range(count // 1000):
        rig.client.send("orders", b"newer", KEYS="busy " * 1000)
    return rig


@pytest.mark.parametrize("entries_per_file", [10_000, 300_000])
def test_a_look_up_passes_over_later_files_and_says_when_it_gives_up(make_rig, entries_per_file):
    rig = behind_a_busy_key(make_rig, 101_000, max_index_num=entries_per_file)
    reply = rig.client.ask(query("busy", rig.clock.now_ms() - 1000))
    if entries_per_file < MAX_STEPS:
        assert bodies(reply) == [b"wanted"]
    else:
        refused(reply, Status.SYSTEM_ERROR, "gave up")


def test_a_turn_collects_only_the_results_that_were_ready():
    finished, collected = threading.Semaphore(0), []
    worker = ThreadWorker("read", finished.release)

    def submit_and_wait(error=None):
        collected.append(error)
        if len(collected) < 10:
            worker.submit(lambda: None, submit_and_wait)
            assert finished.acquire(timeout=30)

    submit_and_wait()
    worker.collect()
    worker.close()
    assert len(collected) == 2


def test_pages_are_set_aside_ahead_of_heavy_sends_alone(make_rig, monkeypatch):
    warmed = []
    monkeypatch.setattr(File, "warm", lambda file, position, size: warmed.append((position, size)))
    rig = make_rig(mapped_file_size_commit_log=1_000_000)
    rig.client.send("orders", b"light")
    assert warmed == []
    rig.client.send("orders", bytes(100_000))
    assert warmed == [(rig.store.log.end, 1_000_000 - rig.store.log.end)]


def test_look_ups_that_wait_are_bounded(cold, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_AWAITING_DISK", 1)
    finish = post_to_slow_disk(cold, query("key-7"))
    refused(cold.client.ask(query("key-8")), Status.FLOW_CONTROL, "disk")
    finish()
    assert cold.client.by_key("orders", "key-8") == [SENT[8]]


def test_readers_go_ahead_when_loading_fails(cold):
    cold.disk.is_broken = True
    assert cold.client.bodies("orders") == SENT
    assert cold.client.by_key("orders", "key-7") == [SENT[7]]


def test_a_topic_may_go_while_a_pull_waits(cold):
    finish = post_to_slow_disk(cold, pull_request("orders"))
    cold.broker.topics.delete("orders")
    cold.checkpoint()
    refused(finish(), Status.TOPIC_NOT_EXIST)


def test_retention_may_overtake_a_pull_that_waits(make_rig):
    rig = filled(make_rig, delete_when=EVERY_HOUR, file_reserved_time=0)
    rig.disk.evict()
    finish = post_to_slow_disk(rig, pull_request("orders"))
    rig.run_retention()
    assert finish().code == Status.PULL_OFFSET_MOVED


@pytest.mark.parametrize("folder", ["consumequeue/orders/0", "index"])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_old_file_is_checked_on_the_worker_before_it_is_believed(
    make_rig, monkeypatch, folder, is_damaged
):
    monkeypatch.setattr("liftmq.store.lifecycle.recovery._CHECKED_BYTES", 0)
    monkeypatch.setattr("liftmq.store.index.extents._READ_STEP", 64)
    rig = filled(make_rig, max_index_num=50)
    if is_damaged:
        path = min((rig.settings.store_path_root_dir / folder).iterdir())
        data = bytearray(path.read_bytes())
        data[390] ^= 1
        path.write_bytes(data)
    request = query("key-0") if folder == "index" else pull_request("orders", maxMsgNums=1)

    reply = post_to_slow_disk(rig, request)()

    if is_damaged:
        refused(reply, Status.SYSTEM_ERROR, "damaged")
    else:
        assert bodies(reply) == SENT[:1]


def test_the_index_is_checked_before_the_first_look_up(make_rig, monkeypatch):
    monkeypatch.setattr("liftmq.store.lifecycle.recovery._CHECKED_BYTES", 0)
    rig = filled(make_rig, max_index_num=50)
    rig.advance(ticks=30)
    rig.workers.read.is_held = True
    refused(rig.client.ask(query("absent")), Status.QUERY_NOT_FOUND)


def test_a_real_file_gives_its_bytes_or_says_that_it_would_wait(tmp_path):
    data = Random(0).randbytes(100_000)
    (tmp_path / "file").write_bytes(data)
    file = Disk().open(str(tmp_path / "file"), write=True)
    file.sync()
    if hasattr(os, "posix_fadvise"):
        with (tmp_path / "file").open("rb") as other:
            os.posix_fadvise(other.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert file.read_cached(5000, 50_000) in (None, data[5000:55_000])
    file.warm(5000, 200_000)
    assert file.load(5000, 200_000) == file.read_cached(5000, 200_000) == data[5000:]
    file.close()
