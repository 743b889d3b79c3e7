import json
import re
from pathlib import Path

import pytest


def test_config_prints_each_value_with_its_source_and_writes_nothing(run, tmp_path):
    folder = "/srv/[bold]" + "long" * 40
    Path("b.conf").write_text(f"# ours\nstorePathRootDir={folder}\nflushDiskTyp=SYNC_FLUSH\n")
    result = run("liftmq", "config", "-c", "b.conf", "--set", "deleteWhen=4;3", "--set", "listenPort=0")
    rows = [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert ["storePathRootDir", folder, "b.conf:2"] in rows
    assert ["deleteWhen", "03;04", "command line"] in rows
    assert ["flushDiskType", "ASYNC_FLUSH", "default"] in rows
    assert "Did you mean flushDiskType?" in result.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "b.conf"]


def test_config_as_json_for_another_role(run):
    Path("n.conf").write_text("clusterAccessKey=a\nclusterSecretKey=s3cret\n")
    shown = json.loads(run("liftmq", "config", "--role", "namesrv", "-c", "n.conf", "--json").stdout)
    assert shown["listenPort"] == {"value": "9876", "source": "default"}
    assert shown["clusterSecretKey"] == {"value": "******", "source": "n.conf:2"}


@pytest.mark.parametrize("name", ["mqbroker", "mqnamesrv"])
def test_printed_settings_can_be_read_again(run, name):
    printed = run(name, "-p", "listenPort=1234", "aclFile=/数据/a\\b.yml").stdout
    assert "\nlistenPort=1234\n" in printed
    Path("again.conf").write_text(printed, "utf-8")
    again = run(name, "--configFile", "again.conf", "-m")
    assert again.stdout == printed
    assert "unknown" not in again.stderr


def test_a_files_text_cannot_drive_the_terminal(run):
    Path("\x1b[2J.conf").write_text("traceOn=true\n\x1b[2Jkey=1\n")
    result = run("liftmq", "config", "-c", "\x1b[2J.conf")
    assert "\\x1b[2J.conf:1" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["liftmq", "config", "--set", "listenPort=x"], 1, "liftmq: command line: listenPort cannot be 'x'"),
        (["liftmq", "config", "--set", "listenPort"], 1, "KEY=VALUE"),
        (["liftmq", "serve", "-c", "absent.conf"], 1, "absent.conf: No such file"),
        (["liftmq", "config", "--bogus"], 2, "--bogus"),
        (["liftmq", "serv"], 2, "serve"),
        (["mqproxy", "-pm", "both"], 1, "mqproxy: command line: proxyMode cannot be 'both'"),
        (["mqshutdown", "everything"], 2, "namesrv"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(run, words, status, message):
    result = run(*words)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert message in result.stderr
