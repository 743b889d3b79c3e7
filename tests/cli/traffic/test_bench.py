import signal
import subprocess

import pytest

from harness.servers.processes import wait_until
from tests.cli.client_support import liftmq


@pytest.fixture(autouse=True)
def nothing_is_left(admin):
    before = admin.topics(system=True), admin.groups(system=True)
    yield
    assert (admin.topics(system=True), admin.groups(system=True)) == before


def test_a_run():
    result = liftmq("bench", "--count", 150, "--size", 64, "--json")
    found = result.json
    assert (found["messages"], found["duplicates"], found["single_send"]["count"]) == (150, 0, 150)
    assert found["consume"]["rate"] * found["consume"]["seconds"] == pytest.approx(150)
    assert result.err == ""


def test_a_terminal_gets_progress_bars_on_standard_error(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    result = liftmq("bench", "--count", 20, terminal=True)
    assert "Sending" in result.err and "of 20" in result.err
    assert "Sending" not in result.out and "All 20 messages" in result.out


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--count", 1_000_000, "--timeout", "50ms"], 1, "the time was up"),
        (["--count", 20, "--size", 100_000], 1, "not stored"),
        (["--size", 1_000_000], 2, "1 GiB"),
    ],
)
def test_a_run_that_fails_reports_no_figures(options, status, cause):
    result = liftmq("bench", *options, status=status)
    assert cause in result.err and result.err.count("\n") == 1
    assert result.out == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_quiet(command, admin, number):
    with subprocess.Popen(command("liftmq", "bench", "--size", 4096), stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(admin.topic_status(each).messages for each in admin.topics()), 30)
        process.send_signal(number)
        assert (process.wait(30), process.stderr.read()) == (128 + number, b"")
