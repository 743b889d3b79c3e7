"""A release opens a store whose snapshots and restated rows this build wrote a few steps at a time."""

import inspect
import json
import shutil
from random import Random

import pytest

from tests.release.releases import COMMITS, Release
from tests.support.rig import EVERY_HOUR
from tests.support.upkeep import HurriedClock, Traffic, upkeep

SETTINGS = {"mapped_file_size_commit_log": 8192, "file_reserved_time": 1}


def facts(broker):
    """The release runs this too."""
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


PROGRAM = f"""
import json, logging, pathlib, sys
from tests.support.rig import Rig
{inspect.getsource(facts)}
logging.basicConfig(stream=sys.stdout)
for root in sys.argv[1:]:
    print(json.dumps(facts(Rig(pathlib.Path(root), **{SETTINGS}).broker)))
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
    rig.broker.save_progress()
    rig.store.commit()
    expected = facts(rig.broker)
    assert rig.store.log.start > 0 and all(expected)
    rig.broker.keeper.checkpoint()
    rig.kill()
    root = rig.settings.store_path_root_dir
    bare = shutil.copytree(root, tmp_path / "bare", ignore=shutil.ignore_patterns("snapshots"))

    lines = Release(version, tmp_path / "release").run("-c", PROGRAM, root, bare).splitlines()

    assert not any("unused" in line or "rebuilding" in line for line in lines)
    assert [json.loads(line) for line in lines if line.startswith("[")] == [expected, expected]
