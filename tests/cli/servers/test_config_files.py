"""`liftmq config` says of a start's files what the start says."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from harness.servers.processes import Liftmq
from liftmq.cli.servers.config import config
from liftmq.config.load import Sources, load_node
from liftmq.errors import StartError
from liftmq.server import start_all

TWICE = "accounts:\n" + "- {accessKey: shop, secretKey: hush}\n" * 2
FREE_PORTS = [f"{key}=0" for key in ("namesrvPort", "listenPort", "grpcServerPort", "consolePort")]


@pytest.mark.parametrize(
    ("settings", "files", "words"),
    [
        (["aclEnable=true"], {"plain_acl.yml": TWICE}, "line 3: an earlier account"),
        (["aclEnable=true"], {}, "Cannot read the access rules"),
        (["tlsCertFile=c.pem"], {"c.pem": "text"}, "not a PEM certificate"),
        (["consoleCertFile=absent.pem"], {}, "consoleCertFile"),
        (["etcdEndpoints=127.0.0.1:9", "etcdCaFile=absent.pem"], {}, "Cannot load etcdCaFile"),
        ([], {"data/namesrv/kvConfig.json": "{"}, "Cannot read the KV config"),
        ([], {"data/dledger-n0/data": ""}, "is a DLedger store"),
        ([], {"data/consumequeue/orders/0/00000000000000000000": ""}, "holds no log"),
        (["storePathIndex=."], {}, "a folder of its own"),
    ],
)
def test_it_fails_with_the_servers_own_words(tmp_path, settings, files, words):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    before = sorted(tmp_path.rglob("*"))
    given = {"data": Path("data"), "assignments": [*FREE_PORTS, "mappedFileSizeCommitLog=65536", *settings]}
    with pytest.raises(StartError, match=words) as checked:
        config(role="serve", **given)
    assert sorted(tmp_path.rglob("*")) == before

    async def start():
        loaded = load_node(Sources(**given))
        await (await start_all(*loaded.settings, console=loaded.console)).stop()

    with pytest.raises(StartError) as started:
        asyncio.run(start())
    assert str(checked.value) == str(started.value)


def test_the_command_prints_the_settings_and_every_problem_and_fails():
    Path("plain_acl.yml").write_text(TWICE)
    command = [sys.executable, "-m", "liftmq", "config", "--set", "aclEnable=true", "--set", "tlsCertFile=no"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("liftmq: ")) == (1, 2)
    assert "aclEnable" in result.stdout and "hush" not in result.stderr


def test_it_passes_beside_a_running_broker(tmp_path, capsys):
    with Liftmq(tmp_path) as server:
        config(role="serve", data=server.data)
    assert capsys.readouterr().err == ""
