"""This build could be pinned as the next release."""

import json
import subprocess
import sys

from tests.release.releases import COMMITS, HERE, REPOSITORY


def test_it_writes_stores_with_all_that_the_released_ones_have(tmp_path):
    subprocess.run([sys.executable, "-m", "harness.write_stores", tmp_path], cwd=REPOSITORY, check=True)
    facts = json.loads((tmp_path / "stores.json").read_text())
    for version in COMMITS:
        released = json.loads((HERE / version / "stores.json").read_text())
        assert facts.keys() >= released.keys()
        assert set(facts["journal_kinds"]) >= set(released["journal_kinds"])
    assert (tmp_path / "stopped.tar.xz").exists() and (tmp_path / "killed.tar.xz").exists()
