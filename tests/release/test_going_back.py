"""A release opens a store whose snapshots and rewritten state this build wrote a few steps at a time."""

import json
import shutil
from random import Random

import pytest

from harness import insides
from harness.inprocess.rig import EVERY_HOUR
from harness.inprocess.upkeep import HurriedClock, Traffic, upkeep
from tests.release.releases import BEFORE_HARNESS, COMMITS, Release

SETTINGS = {"mapped_file_size_commit_log": 8192, "file_reserved_time": 1}


# `insides.state_of` and `Rig`, as the release that has no harness/ spells them.
OLD_IMPORTS = """
from tests.support.rig import Rig

def state_of(rig):
    broker = rig.broker
    cursors = [each for each in broker.offsets.all() if each.committed >= 0 and each.queue_id >= 0]
    return [
        sorted([name, topic.born] for name, topic in broker.topics.table.items()),
        sorted(broker.groups.table),
        sorted([each.group, each.topic, each.queue_id, each.committed] for each in cursors),
        sorted([each.group, each.topic, each.queue_id] for each in broker.locks.state()),
        sorted([each.group, each.topic, each.is_pop] for each in broker.request_modes.state()),
        sorted(
            [book.desk.group, book.desk.topic, book.queue_id, book.next, *book.leases]
            for book in broker.leases.all()
        ),
        list(broker.transactions.pending),
        sorted([each.name, each.end] for each in broker.store.queues.all() if each.end > 0),
    ]
"""
IMPORTS = """
from harness.inprocess.rig import Rig
from harness.insides import state_of
"""
PROGRAM = f"""
import json, logging, pathlib, sys
logging.basicConfig(stream=sys.stdout)
for root in sys.argv[1:]:
    print(json.dumps(state_of(Rig(pathlib.Path(root), **{SETTINGS}))))
"""


@pytest.mark.parametrize("version", COMMITS)
def test_a_release_finds_the_same_state_with_or_without_the_snapshots(make_rig, tmp_path, version):
    rig = make_rig(started=False, delete_when=EVERY_HOUR, **SETTINGS)
    rig.clock = HurriedClock()
    rig.start()
    traffic = Traffic(rig, Random(0))
    for _ in range(400):
        traffic.act()
        rig.clock.advance(60_000)
        upkeep(rig)
    insides.journal_progress(rig)
    expected = insides.state_of(rig)
    assert insides.log_start(rig) > 0 and all(expected)
    insides.write_checkpoint(rig)
    rig.kill()
    root = rig.settings.store_path_root_dir
    bare = shutil.copytree(root, tmp_path / "bare", ignore=shutil.ignore_patterns("snapshots"))

    program = (OLD_IMPORTS if version == BEFORE_HARNESS else IMPORTS) + PROGRAM
    lines = Release(version, tmp_path / "release").run("-c", program, root, bare).splitlines()

    assert not any("unused" in line or "rebuilding" in line for line in lines)
    assert [json.loads(line) for line in lines if line.startswith("[")] == [expected, expected]
