"""RocketMQ's commands, started as compose files and tutorials start them."""

import contextlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness.servers.processes import ServerProcess, free_port, wait_until, write_conf
from tests.install.support import NO_COMPILER, pip

SCRIPTS = ("mqnamesrv", "mqbroker", "mqproxy", "mqshutdown")


@pytest.mark.parametrize("how", [(), ("--editable",)], ids=["wheel", "editable"])
def test_sh_runs_them_from_an_environment_whose_path_has_a_space(how, source, tmp_path, monkeypatch):
    folder = tmp_path / "my env/bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder.parent], check=True)
    result = pip(
        "--python", folder / "python", "install", "--no-deps", "--no-compile", *how, source, **NO_COMPILER
    )
    assert result.returncode == 0, result.stdout
    (packages,) = folder.parent.glob("lib/*/site-packages")
    (packages / "the-libraries.pth").write_text(sysconfig.get_path("purelib"))  # Quicker than pip.

    on_path = os.environ | {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    Path("link").symlink_to(folder / "mqbroker")  # As pipx offers a command.
    for command in (
        *([folder / name] for name in SCRIPTS),
        ["sh", folder / "mqbroker"],
        ["sh", "my env/bin/mqbroker"],
        ["bash", "mqbroker"],
        ["./link"],
    ):
        assert subprocess.check_output([*command, "--version"], env=on_path).startswith(b"liftmq ")

    monkeypatch.chdir(folder)
    port, loopback = free_port(), "bindAddress=127.0.0.1"
    store = {"storePathRootDir": tmp_path / "store", "mappedFileSizeCommitLog": 1 << 20, "listenPort": 0}
    conf = write_conf(folder.parent / "broker.conf", store)
    namesrv = ("-n", f"127.0.0.1:{port}")
    commands = {
        "namesrv": [f"listenPort={port}", f"kvConfigPath={tmp_path}/kv.json"],
        "broker": [*namesrv, "-c", conf],
        "proxy": [*namesrv, "grpcServerPort=0"],
    }
    with contextlib.ExitStack() as running:
        servers = {
            role: running.enter_context(ServerProcess(["sh", f"mq{role}", *words, loopback], tmp_path / role))
            for role, words in commands.items()
        }
        for role, server in reversed(servers.items()):
            stopped = subprocess.check_output(["sh", "mqshutdown", role], text=True)
            assert (
                stopped == f"Stopped the {role} with pid {server.pid}.\n"
            )  # So a signal to `sh` reaches it.
            wait_until(lambda server=server: not server.running)
            assert server.stop() == 0
