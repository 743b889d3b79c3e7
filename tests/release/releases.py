"""The released builds, and how to run one beside the build under test."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent

# Each version has a folder of that name here, with its surface and its stores.
COMMITS = {"0.1.0": "2d3665a19f14aee79ad1a4224f5c67e668ab0ac3"}
# This one has tests/support where later ones have harness/.
BEFORE_HARNESS = "0.1.0"


class Release:
    """A release's source, taken from git into `folder`. It runs uncompiled, on this interpreter."""

    def __init__(self, version, folder):
        self.root = Path(folder).resolve()
        commit = COMMITS[version]
        support = ("tests/__init__.py", "tests/support") if version == BEFORE_HARNESS else ("harness",)
        wanted = ("src", "pyproject.toml", *support)
        archive = subprocess.run(["git", "archive", commit, *wanted], cwd=REPOSITORY, capture_output=True)
        assert archive.returncode == 0, (
            f"liftmq {version} is commit {commit}, which git cannot find here. "
            f"In a shallow clone, run `git fetch --unshallow`.\n{archive.stderr.decode()}"
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            unpack(files, self.root)
        # A script, so that it can stand wherever the tests name an interpreter.
        self.python = self.root / "python"
        path = os.pathsep.join([str(self.root / "src"), str(self.root)])
        self.python.write_text(f"#!/bin/sh\nPYTHONPATH='{path}' exec '{sys.executable}' -P \"$@\"\n")
        self.python.chmod(0o755)
        self._require_own_code()

    def _require_own_code(self):
        """An installed liftmq, editable or compiled, must not show through."""
        listing = "import sys, liftmq.testing, liftmq.aio, liftmq.cli.main\n"
        listing += "for name, each in sys.modules.items(): name.startswith('liftmq') and print(each.__file__)"
        files = self.run("-c", listing).splitlines()
        assert files and all(Path(each).is_relative_to(self.root / "src") for each in files), files

    def run(self, *arguments):
        done = subprocess.run([self.python, *arguments], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def unpack(archive, folder):
    """Without tarfile's own extraction, whose filters differ between the supported Pythons."""
    for member in archive:
        path = Path(folder, member.name)
        assert path.resolve().is_relative_to(Path(folder).resolve()), member.name
        if member.isdir():
            path.mkdir(parents=True, exist_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
            os.utime(path, (member.mtime, member.mtime))
