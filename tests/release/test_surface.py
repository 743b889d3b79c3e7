"""All that a release offered is still there. `surface.py` says how to read a failure."""

import pytest

from tests.release import surface
from tests.release.releases import COMMITS, HERE, REPOSITORY


@pytest.fixture(scope="module")
def current():
    return surface.surface(REPOSITORY)


@pytest.mark.parametrize("version", COMMITS)
def test_nothing_that_was_released_is_removed_renamed_reordered_or_newly_required(version, current):
    released = surface.parse((HERE / version / "surface.txt").read_text())
    kinds = "python command pytest-plugin key environment stored route exporter metric grpc request"
    assert {name.split()[0] for name in released} == set(kinds.split())
    broken = surface.breaks(released, current)
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda topic, body=b"", key=None, *, tag=None, delay=0: None, []),
        (lambda topic="", body=b"", tag=None: None, []),
        (lambda topic, body=b"": None, ["has lost tag="]),
        (lambda topic, data=b"", *, tag=None: None, ["has lost 1:body", "has lost body="]),
        (lambda topic, key=None, body=b"", *, tag=None: None, ["has lost 1:body"]),
        (lambda topic, *, body=b"", tag=None: None, ["has lost 1:body"]),
        (lambda topic, body, *, tag=None: None, ["now requires body"]),
        (lambda topic, body=b"", *, tag=None, key: None, ["now requires key"]),
    ],
)
def test_only_additions_pass(later, expected):
    released = {"send": surface._signature(lambda topic, body=b"", *, tag=None: None)}
    found = surface.breaks(released, {"send": surface._signature(later), "other": {"!topic"}})
    assert found == [f"send {each}" for each in expected]
    assert surface.breaks(released, {}) == ["send is gone"]
