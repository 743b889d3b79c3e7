"""NATS JetStream with file storage, built from its Go module, on loopback only. A queue is a stream."""

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.servers.processes import LOOPBACK, free_port

from .loads import BUILD
from .model import BenchError, Server
from .servers import listening

NAME = "NATS"
VERSION = "2.14.5"


@contextmanager
def server() -> Iterator[Server]:
    program = _program()
    with tempfile.TemporaryDirectory(prefix="nats-bench-") as folder:
        port = free_port()
        command = [program, "--addr", LOOPBACK, "--port", port, "--jetstream", "--store_dir", folder]
        with listening(NAME, "nats", command, port, Path(folder)) as running:
            yield running


def create_topic(server: Server, topic: str, queues: int) -> None:
    for stream in _streams(topic, queues):
        _call(server, f"CREATE.{stream}", {"name": stream, "storage": "file", "allow_batched": True})


def max_offsets(server: Server, topic: str, queues: int) -> list[int]:
    return [_call(server, f"INFO.{stream}", {})["state"]["messages"] for stream in _streams(topic, queues)]


def _streams(topic: str, queues: int) -> list[str]:
    return [f"{topic}-{queue}" for queue in range(queues)]


def _call(server: Server, subject: str, request: dict[str, object]) -> dict[str, Any]:
    body = json.dumps(request)
    lines = [
        'CONNECT {"verbose":false}',
        "SUB reply 1",
        f"PUB $JS.API.STREAM.{subject} reply {len(body)}",
        body,
    ]
    with socket.create_connection((LOOPBACK, server.broker_port), 30) as link, link.makefile("rb") as stream:
        link.sendall("".join(f"{line}\r\n" for line in lines).encode())
        for line in stream:
            if line.startswith(b"MSG"):
                reply = json.loads(stream.read(int(line.split()[-1])))
                if "error" in reply:
                    raise BenchError(f"NATS refused {subject}: {reply['error']}")
                return reply
    raise BenchError(f"NATS did not answer {subject}")


def _program() -> Path:
    program = BUILD / f"nats-v{VERSION}" / "nats-server"
    if not program.exists():
        command = ["go", "install", f"github.com/nats-io/nats-server/v2@v{VERSION}"]
        if subprocess.run(command, env={**os.environ, "GOBIN": str(program.parent)}).returncode:
            raise BenchError("go could not build nats-server; --no-rivals leaves it out")
    return program
