"""The wheels that CI builds with cibuildwheel could be published. Run by `make test-install`."""

import re
import subprocess
import sys
import zipfile

import pytest

from tests.install.support import ROOT


def run_tool(*arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_needs_only_what_manylinux_allows():
    (wheel,) = ROOT.glob("dist/liftmq-*.whl")
    report = " ".join(run_tool("auditwheel", "show", wheel).split())
    assert re.search(r'consistent with the following platform tag: "manylinux_\d', report), report
    with zipfile.ZipFile(wheel) as archive:
        assert any("__mypyc" in name for name in archive.namelist())
        assert any(re.fullmatch(r"liftmq/kernel/.*\.so", name) for name in archive.namelist())


@pytest.mark.parametrize(
    ("platform", "machine", "tag"),
    [
        ("linux", "x86_64", "manylinux_x86_64"),
        ("linux", "aarch64", "manylinux_aarch64"),
        ("macos", "arm64", "macosx_arm64"),
    ],
)
def test_cibuildwheel_builds_for_each_supported_python(platform, machine, tag):
    options = ("--print-build-identifiers", "--platform", platform, "--archs", machine)
    builds = run_tool("cibuildwheel", *options, ROOT).split()
    assert len(builds) >= 4
    assert builds == [f"cp3{minor}-{tag}" for minor in range(11, 11 + len(builds))]
