import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from liftmq import Admin, Producer
from liftmq.config.jvm import VARIABLES
from liftmq.testing import EmbeddedServer


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Commands see only this test's home, working directory and servers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LIFTMQ_RUN_DIR", str(tmp_path / "run"))
    for name in ("NAMESRV_ADDR", "ROCKETMQ_HOME", "LIFTMQ_DEBUG", "PYTHONUNBUFFERED", *VARIABLES):
        monkeypatch.delenv(name, raising=False)
    for name in (
        "ACCESS_KEY",
        "SECRET_KEY",
        "SECRET_KEY_FILE",
        "SECURITY_TOKEN",
        "NAMESPACE",
        "TLS",
        "TLS_CA",
    ):
        monkeypatch.delenv(f"LIFTMQ_{name}", raising=False)


@pytest.fixture
def command():
    """The command line of an installed script."""
    return lambda name, *arguments: [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


@pytest.fixture
def run(command):
    def run(*words):
        result = subprocess.run(command(*words), capture_output=True, text=True, timeout=60)
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def shared_server():
    with EmbeddedServer(max_message_size=65536) as server:
        yield server


@pytest.fixture
def server(shared_server, isolated, monkeypatch):
    monkeypatch.setenv("NAMESRV_ADDR", shared_server.address)
    return shared_server


@pytest.fixture
def admin(server):
    with Admin(server.address) as admin:
        yield admin


@pytest.fixture
def producer(server):
    with Producer(server.address) as producer:
        yield producer


@pytest.fixture
def topic(admin):
    """A new topic with one queue."""
    name = f"t{uuid.uuid4().hex[:8]}"
    admin.create_topic(name, 1)
    return name


@pytest.fixture
def group():
    return f"g{uuid.uuid4().hex[:8]}"
