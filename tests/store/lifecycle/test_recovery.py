import shutil

import pytest

from harness.inprocess.files import fingerprint, flip, overwrite
from harness.inprocess.rig import DAY, EVERY_HOUR, SEGMENT, bodies, log_offset_of, refused
from liftmq.errors import StartError
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.message.record import checksum
from liftmq.store.io.sealed import FORMAT_VERSION
from liftmq.store.lifecycle import recovery

restarts = pytest.mark.parametrize("how", ["kill", "stop"])


def segment(rig, offset=0):
    return rig.settings.commit_log_dir / f"{offset - offset % SEGMENT:020d}"


def own(rig, name):
    return rig.settings.store_path_root_dir / "liftmq" / name


def send_keyed(rig, numbers, size=0):
    return [rig.client.send("orders", b"%d" % n + b" " * size, KEYS=f"k{n} all", TAGS="t") for n in numbers]


def assert_holds(rig, numbers):
    assert [int(body) for body in rig.client.bodies("orders", expression="t")] == list(numbers)
    assert [int(body) for n in numbers for body in rig.client.by_key("orders", f"k{n}")] == list(numbers)


@restarts
def test_messages_and_keys_outlast_restarts_across_files(rig, how):
    for first in (0, 150, 300):
        send_keyed(rig, range(first, first + 100), size=300)
        rig.checkpoint()
        send_keyed(rig, range(first + 100, first + 150), size=300)
        rig.restart(how)
    assert_holds(rig, range(450))
    assert len(list(rig.settings.index_dir.iterdir())) > 1
    assert [int(body) for body in rig.client.by_key("orders", "all")] == list(range(450 - 64, 450))


def test_recovery_reads_only_the_log_after_the_checkpoint(rig, caplog):
    send_keyed(rig, range(50))
    rig.checkpoint()
    send_keyed(rig, range(3))
    rig.restart()
    assert "read 3 records" in caplog.text


@pytest.mark.parametrize("size", [0, 100, SEGMENT])
def test_an_empty_newest_segment(rig, size):
    send_keyed(rig, range(20))
    rig.kill()
    segment(rig, SEGMENT).write_bytes(bytes(size))
    rig.start()
    send_keyed(rig, range(20, 40), size=5000)
    assert_holds(rig, range(40))


def test_a_write_torn_at_any_byte_costs_only_itself_and_cannot_come_back(rig):
    send_keyed(rig, range(3))
    rig.checkpoint()
    start = log_offset_of(send_keyed(rig, [3])[0])
    end = rig.store.log.end
    rig.kill()
    whole = segment(rig).read_bytes()
    for cut in range(start, end):
        segment(rig).write_bytes(whole[:cut].ljust(SEGMENT, b"\0"))
        rig.start()
        assert (rig.store.recovered_end, rig.store.damaged) == (start, {}), cut
        rig.kill()
        assert not any(segment(rig).read_bytes()[start:])
    rig.start()
    assert send_keyed(rig, [4])[0].fields["queueOffset"] == "3"
    assert_holds(rig, [0, 1, 2, 4])


def test_what_follows_a_hole_in_the_unsynced_end_goes_too_and_is_kept_aside(rig):
    sent = send_keyed(rig, range(5), size=2000)
    rig.kill()
    hole = log_offset_of(sent[2])
    overwrite(segment(rig), hole - hole % 512 + 1024, bytes(512))
    rig.start()
    assert_holds(rig, [0, 1])
    assert b"KEYS\1k4" in (own(rig, "set-aside") / f"{hole:020d}").read_bytes()


@pytest.mark.parametrize(
    ("state", "victim"), [("unsynced", 1), ("unsynced", 2), ("synced", 2), ("checkpointed", 1)]
)
def test_a_changed_byte_costs_its_record_alone(make_rig, state, victim, caplog):
    rig = make_rig(mapped_file_size_commit_log=4096)
    rig.create_topic("orders")

    offsets = [*map(log_offset_of, send_keyed(rig, range(3))), rig.store.log.end]
    {"unsynced": rig.settle, "synced": rig.broker.lifecycle.sync, "checkpointed": rig.checkpoint}[state]()
    rig.kill()
    root, pristine = rig.settings.store_path_root_dir, rig.settings.store_path_root_dir.with_name("pristine")
    shutil.copytree(root, pristine)
    for at in range(offsets[victim], offsets[victim + 1]):
        flip(segment(rig), at)
        caplog.clear()
        rig.start()
        assert_holds(rig, [n for n in range(3) if n != victim])
        assert rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=offsets[victim]).code != Status.SUCCESS
        assert f"log offset {offsets[victim]}" in caplog.text, at
        assert (own(rig, "set-aside") / f"{offsets[victim]:020d}").exists()
        if victim == 1 or state != "unsynced":  # The unsynced last record may as well be a torn one.
            assert send_keyed(rig, [3])[0].fields["queueOffset"] == "3", at
        rig.kill()
        shutil.rmtree(root)
        shutil.copytree(pristine, root)


def test_a_zeroed_stretch_of_the_synced_log_costs_only_its_records(rig):
    sent = send_keyed(rig, range(6), size=1000)
    rig.broker.lifecycle.sync()
    rig.kill()
    overwrite(segment(rig), log_offset_of(sent[2]), bytes(2000))
    rig.start()
    assert [record.queue_offset for record in rig.client.drain("orders")] == [0, 1, 4, 5]


@pytest.mark.parametrize("byte", range(8))
def test_a_damaged_end_of_file_blank_hides_nothing(rig, byte):
    send_keyed(rig, range(10), size=10_000)
    rig.kill()
    flip(segment(rig), segment(rig).read_bytes().index(bytes.fromhex("CBD43194")) - 4 + byte)
    rig.start()
    assert_holds(rig, range(10))


def busy_store(rig):
    """Every kind of state, with both snapshots behind some of it."""
    send_keyed(rig, range(30), size=3000)
    rig.store.schedule.run_length = 2
    for _ in range(3):
        rig.client.send("later", TIMER_DELAY_SEC=3600)
    rig.client.commit("orders", 10)
    rig.checkpoint()
    rig.client.commit("orders", 20)
    send_keyed(rig, range(30, 40))


def assert_busy_store(rig):
    assert_holds(rig, range(40))
    assert rig.client.committed("orders") == 20
    rig.advance(DAY)
    assert len(rig.client.bodies("later")) == 3
    assert send_keyed(rig, [40])[0].fields["queueOffset"] == "40"


HARMS = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:13]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": lambda path: flip(path, min(19, path.stat().st_size - 1)),
    "flipped late": lambda path: flip(path, len(path.read_bytes().rstrip(b"\0")) - 1),
}


@restarts
@pytest.mark.parametrize("harm", HARMS)
def test_any_one_file_beside_the_log_is_rebuilt(rig, how, harm):
    busy_store(rig)
    getattr(rig, how)()
    root, pristine = rig.settings.store_path_root_dir, rig.settings.store_path_root_dir.with_name("pristine")
    shutil.copytree(root, pristine)
    paths = [
        path
        for path in root.rglob("*")
        if path.is_file() and path.stat().st_size and path.parent.name != "commitlog"
    ]
    assert {"snapshots", "timers", "index", "0", "liftmq"} <= {path.parent.name for path in paths}
    for path in paths:
        HARMS[harm](path)
        rig.start()
        assert_busy_store(rig)
        rig.kill()
        shutil.rmtree(root)
        shutil.copytree(pristine, root)


def test_a_damaged_newest_snapshot_falls_back_and_says_so(rig, caplog):
    busy_store(rig)
    rig.stop()
    newest = max(own(rig, "snapshots").iterdir())
    HARMS["zeroed"](newest)
    rig.start()
    assert str(newest) in caplog.text and "last good snapshot" in caplog.text
    assert_busy_store(rig)


def test_the_log_alone_is_enough_even_after_retention(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR)
    rig.create_topic("quiet", queues=3)
    rig.client.send("quiet", queue=2)
    rig.client.commit("quiet", 1, queue=2)
    rig.fill_segments(2)
    rig.run_retention(4 * DAY)
    assert rig.store.log.start > 0
    busy_store(rig)
    rig.stop()
    for path in rig.settings.store_path_root_dir.iterdir():
        if path.name != "commitlog":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    rig.start(mapped_file_size_commit_log=2 * SEGMENT)
    assert_busy_store(rig)
    assert rig.client.committed("quiet", queue=2) == 1
    assert rig.client.send("quiet", queue=2).fields["queueOffset"] == "1"


def test_rebuilt_queues_do_not_revive_a_deleted_topic(rig):
    rig.client.send("orders", b"old", queue=1)
    rig.broker.topics.delete("orders")
    rig.client.send("orders", b"new")
    rig.stop()
    shutil.rmtree(rig.settings.consume_queue_dir)
    rig.start()
    assert (rig.client.bodies("orders"), rig.client.bodies("orders", 1)) == ([b"new"], [])


@pytest.mark.parametrize("when", ["stopped", "running"])
def test_a_bad_queue_entry_that_start_up_did_not_see_is_never_skipped(rig, monkeypatch, when):
    send_keyed(rig, range(3))
    rig.stop()
    path = rig.settings.consume_queue_dir / "orders" / "0" / ("0" * 20)
    if when == "stopped":
        flip(path, 39)  # Its tag hash, which no record could contradict.
        monkeypatch.setattr(recovery, "_CHECKED_BYTES", 0)
    rig.start()
    if when == "running":
        assert bodies(rig.client.pull("orders", maxMsgNums=1)) == [b"0"]
        flip(path, 27)
    refused(rig.client.pull("orders", 1, expression="t"), Status.SYSTEM_ERROR, "restart the broker")
    rig.restart("stop")
    assert_holds(rig, range(3))


def assert_refused(rig, words, **settings):
    before = fingerprint(rig.settings.store_path_root_dir.parent)
    with pytest.raises(StartError, match=words):
        rig.start(**settings)
    assert fingerprint(rig.settings.store_path_root_dir.parent) == before


def test_an_empty_or_mistyped_log_folder_stops_the_start(rig, tmp_path):
    busy_store(rig)
    rig.stop()
    assert_refused(rig, "commitlgo holds no log", store_path_commit_log=tmp_path / "commitlgo")
    rig.start(store_path_commit_log=None)
    rig.stop()
    for path in rig.settings.commit_log_dir.iterdir():
        path.unlink()
    assert_refused(rig, "commitlog holds no log")


@pytest.mark.parametrize("missing", [1, 2])
def test_a_missing_segment_stops_the_start(rig, missing):
    rig.fill_segments(2)
    rig.stop()
    segment(rig, missing * SEGMENT).unlink()
    assert_refused(rig, f"{missing * SEGMENT:020d} is missing")


def test_a_store_in_use_is_refused_even_through_another_root(make_rig):
    holder, other = make_rig(), make_rig()
    other.stop()
    assert_refused(other, "Another broker holds", store_path_commit_log=holder.settings.commit_log_dir)
    assert_refused(other, "Another broker holds", store_path_root_dir=holder.settings.store_path_root_dir)


def test_a_store_of_a_later_format_is_refused(rig):
    rig.stop()
    covered = (FORMAT_VERSION + 1).to_bytes(2) + b"unknown"
    own(rig, "identity").write_bytes(b"LMQ\0" + checksum(covered).to_bytes(4) + covered)
    assert_refused(rig, "upgrade liftmq")


def test_file_sizes_come_from_the_store(rig, caplog):
    busy_store(rig)
    rig.restart(
        "stop", mapped_file_size_commit_log=2**20, mapped_file_size_consume_queue=1000, max_hash_slot_num=5
    )
    assert_busy_store(rig)
    assert f"mappedFileSizeCommitLog stays {SEGMENT}" in caplog.text


@pytest.mark.parametrize("key", ["store_path_consume_queue", "store_path_index"])
def test_a_derived_folder_that_holds_other_parts_of_the_store_is_refused(rig, key):
    send_keyed(rig, range(3))
    rig.stop()
    assert_refused(rig, "a folder of its own", **{key: rig.settings.store_path_root_dir})


def test_only_queue_files_are_ever_removed(rig):
    send_keyed(rig, range(3))
    rig.stop()
    foreign = [rig.settings.consume_queue_dir / topic / "2024" / "x.jpg" for topic in ("photos", "orders")]
    for path in foreign:
        path.parent.mkdir(parents=True)
        path.touch()
    shutil.rmtree(own(rig, "snapshots"))
    rig.start()
    rig.broker.topics.delete("orders")
    rig.stop()
    assert all(path.exists() for path in foreign)
    assert not (rig.settings.consume_queue_dir / "orders" / "0").exists()


def test_with_no_state_left_a_zeroed_sector_is_not_taken_for_the_end(rig):
    sent = send_keyed(rig, range(100), size=2000)
    rig.stop()
    shutil.rmtree(own(rig, ""))
    overwrite(segment(rig), log_offset_of(sent[1]), bytes(1024))
    rig.start()
    assert_holds(rig, [0, *range(2, 100)])
