import base64
import json

import pytest

from harness.inprocess.files import fingerprint, flip
from harness.inprocess.rig import log_offset_of


@pytest.fixture
def store(rig, run):
    def store(*words):
        return run("liftmq", "store", *words, "--data", rig.settings.store_path_root_dir)

    store.offsets = [
        log_offset_of(rig.client.send("orders", body)) for body in (b"one", b"two", b"\x1b[2J\xff")
    ]
    return store


def test_a_running_broker_keeps_the_tools_out(store):
    result = store("repair")
    assert result.returncode == 1
    assert "A running broker holds" in result.stderr


def test_dump_and_inspect(rig, store):
    rig.stop()
    before = fingerprint(rig.settings.store_path_root_dir)
    lines = store("dump", "--topic", "orders", "--from", store.offsets[1], "--json").stdout.splitlines()
    assert [base64.b64decode(json.loads(line)["body_base64"]) for line in lines] == [b"two", b"\x1b[2J\xff"]
    text = store("dump").stdout
    assert "orders/0@2" in text and "\x1b" not in text
    assert "Stopped cleanly  yes\n" in store("inspect").stdout
    facts = json.loads(store("inspect", "--json").stdout)
    assert facts.items() >= {"last_used_by": "liftmq", "stopped_cleanly": True, "records": 5}.items()
    assert fingerprint(rig.settings.store_path_root_dir) == before


def test_verify_names_the_damage_and_repair_mends_it(rig, store):
    rig.stop()
    queue_file = rig.settings.consume_queue_dir / "orders" / "0" / ("0" * 20)
    flip(queue_file, 15)
    flip(rig.settings.commit_log_dir / ("0" * 20), store.offsets[1] + 89)
    before = fingerprint(rig.settings.store_path_root_dir)
    result = store("verify")
    assert result.returncode == 1
    assert f"log offset {store.offsets[1]} is damaged" in result.stdout and str(queue_file) in result.stdout
    assert fingerprint(rig.settings.store_path_root_dir) == before
    repaired = store("repair", "--json")
    assert json.loads(repaired.stdout) == {"set_aside": [store.offsets[1]]}
    assert "mappedFileSizeCommitLog" not in repaired.stderr
    assert store("verify").returncode == 0
    rig.start()
    assert [record.queue_offset for record in rig.client.drain("orders")] == [0, 2]


def test_a_folder_with_no_store_is_left_alone(run, tmp_path):
    result = run("liftmq", "store", "repair", "--data", tmp_path / "typo")
    assert (result.returncode, "no log" in result.stderr, (tmp_path / "typo").exists()) == (1, True, False)
