"""The loads in which one client process both produces and consumes: the Python SDK, or Apache's Java client.

Each program reads `address topic seconds` lines and answers each with a line of JSON. It stays up between
rounds, so that a JVM keeps its compiled code.
"""

import atexit
import json
import socket
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.servers import jars

from . import machine
from .model import BenchError, Load, Outcome, Server

_HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class RoundTrips(Load):
    """128 B messages, counted once each is both acknowledged by the broker and consumed."""

    client: str  # "python" or "java", then "-batches" or "-each"
    queues: int = 4

    def prepare(self, server: Server, topic: str) -> None:
        if server.namesrv_address is None:
            raise BenchError("the SDK rows need a name server, so they cannot run with --port")

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        program = _program(self.client)
        cpu_before, jit_before = machine.cpu_seconds([program.pid]), machine.jit_seconds([program.pid])
        print(server.namesrv_address, topic, seconds, file=program.stdin, flush=True)
        if not (line := program.stdout.readline()):
            raise BenchError(f"the {self.client} client stopped for the reason above")
        counts = json.loads(line)
        per_queue = tuple(counts.pop("per_queue"))
        jit = machine.jit_seconds([program.pid]) - jit_before
        jit_share = jit / (machine.cpu_seconds([program.pid]) - cpu_before) if jit else 0
        return Outcome(sum(per_queue), acknowledged=per_queue, jit_share=jit_share, **counts)


@cache
def _program(client: str) -> subprocess.Popen[str]:
    command = _java_command() if client.startswith("java") else [sys.executable, _HERE / "sdk_client.py"]
    program = subprocess.Popen([*command, client], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(program.kill)
    return program


def _java_command() -> list[str]:
    libraries = jars.classpath(f"org.apache.rocketmq:rocketmq-client:{jars.ROCKETMQ_5}")
    classpath = jars.compile_java([_HERE / "java/RoundTrips.java"], libraries)
    home = jars.CACHE.parent / "bench"
    home.mkdir(exist_ok=True)
    # The client has public hosts among its defaults. With a hosts file, Java resolves no other name.
    (home / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    options = ["-Xms1g", "-Xmx1g", f"-Duser.home={home}", f"-Djdk.net.hosts.file={home / 'hosts'}"]
    options.append("-XX:-UseDynamicNumberOfCompilerThreads")  # so that their CPU time stays in sight
    return ["java", *jars.JAVA_OPENS, *options, "-cp", classpath, "RoundTrips"]
