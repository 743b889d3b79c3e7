"""The gRPC loads, which the Go generator in go/ drives."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.servers.processes import wait_until

from . import admin
from .loads import BUILD, Drain
from .model import BenchError, Load, Outcome, Server


@dataclass(frozen=True)
class _Calls(Load):
    body_size: int
    connections: int
    in_flight: int
    queues: int = 8
    tls: bool = False

    mode = ""

    def prepare(self, server: Server, topic: str) -> None:
        if server.grpc_port is None:
            raise BenchError("the gRPC rows need a proxy, so they cannot run with --port")
        admin.create_topic(server, topic, self.queues, "+message.type=NORMAL")

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        return self._generate(server.grpc_port, topic, seconds)

    def ceiling(self, seconds: float) -> float | None:
        if self.tls:
            return None
        command = [_program(), "respond", str(self.body_size)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as responder:
            try:
                return self._generate(int(responder.stdout.readline()), "null", seconds).rate
            finally:
                responder.kill()

    def _generate(self, port: int, topic: str, seconds: float, group: str = admin.GROUP) -> Outcome:
        shape = (self.connections, self.in_flight, self.body_size)
        command = [
            _program(),
            self.mode,
            port,
            topic,
            *shape,
            seconds,
            group,
            "https" if self.tls else "http",
        ]
        one_core = os.environ | {"GOMAXPROCS": "1", "GOGC": "400"}
        finished = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, env=one_core)
        if finished.returncode:
            raise BenchError("the load generator stopped for the reason above")
        return Outcome(**json.loads(finished.stdout))


class GrpcSends(_Calls):
    """One message a call. The proxy chooses the queues, so their offsets are checked as a sum."""

    mode = "send"

    def prepare(self, server: Server, topic: str) -> None:
        super().prepare(server, topic)
        wait_until(
            lambda: self.run(server, topic, 0.1).messages, 120, 0.3, what="the proxy to learn the topic"
        )

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        before = sum(admin.max_offsets(server, topic, self.queues))
        outcome = super().run(server, topic, seconds)

        def is_all_stored() -> bool:
            return sum(admin.max_offsets(server, topic, self.queues)) - before >= outcome.messages

        wait_until(is_all_stored, what=f"{server.name} to hold the {outcome.messages} that it acknowledged")
        return outcome


@dataclass(frozen=True)
class GrpcReceives(_Calls):
    """Receives of 32 from a backlog, as a new group each round. A message counts once its ack succeeds."""

    backlog: int = 500_000

    mode = "consume"

    def prepare(self, server: Server, topic: str) -> None:
        super().prepare(server, topic)
        Drain(self.body_size, 1, 1, queues=self.queues, backlog=self.backlog).prepare(server, topic)
        wait_until(
            lambda: self.run(server, topic, 0.1).messages, 120, 0.3, what="the proxy to learn the topic"
        )

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        group = f"{admin.GROUP}-{time.time_ns():x}"
        admin.create_group(server, group)  # Apache's proxy does not create one.
        return self._generate(server.grpc_port, topic, seconds, group)


@cache
def _program() -> Path:
    BUILD.mkdir(parents=True, exist_ok=True)
    program = BUILD / "grpc-generator"
    if subprocess.run(["go", "build", "-o", program, "."], cwd=Path(__file__).with_name("go")).returncode:
        raise BenchError("go could not build the gRPC load generator")
    return program
