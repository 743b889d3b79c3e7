"""One Kafka process that is both broker and KRaft controller, from its released jars, on loopback only."""

import base64
import socket
import struct
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.servers import jars
from harness.servers.processes import LOOPBACK, free_port, wait_until, write_conf

from .model import BenchError, Server
from .servers import listening

NAME = "Kafka"
VERSION = "4.1.1"

# Those of Kafka's start script.
_JVM_OPTIONS = (
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-XX:-UseDynamicNumberOfCompilerThreads",  # A thread that ends takes its CPU time out of sight.
)

_LIST_OFFSETS, _CREATE_TOPICS = (2, 1), (19, 2)  # key and version
_LATEST = _NO_REPLICA = -1


@contextmanager
def server() -> Iterator[Server]:
    classpath = jars.classpath(f"org.apache.kafka:kafka_2.13:{VERSION}")
    with tempfile.TemporaryDirectory(prefix="kafka-bench-") as folder:
        home, port = Path(folder), free_port()
        broker, controller = f"{LOOPBACK}:{port}", f"{LOOPBACK}:{port + 1}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{broker},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{broker}",
            "log.dirs": home / "store",
        }
        conf = write_conf(home / "server.properties", settings)
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        # With a hosts file, Java asks no name server.
        (home / "hosts").write_text(f"{LOOPBACK} localhost {socket.gethostname()}\n")
        java = ["java", f"-Djdk.net.hosts.file={home / 'hosts'}", "-cp", classpath]
        tool = [*java, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool"]
        jars.run_tool([*tool, "format", f"--cluster-id={cluster}", "--config", conf])
        command = [*java, *_JVM_OPTIONS, "kafka.Kafka", conf]
        with listening(NAME, "kafka", command, port, home) as running:
            yield running


def create_topic(server: Server, topic: str, queues: int) -> None:
    # One replica, with no assignments or settings; then the time limit, and "not only a check".
    request = _one(topic) + struct.pack(">ihiii?", queues, 1, 0, 0, 30_000, False)
    (error,) = struct.unpack_from(">h", _call(server, _CREATE_TOPICS, request), 4 + len(_one(topic)))
    if error:
        raise BenchError(f"Kafka refused to create a topic, with error {error}")
    wait_until(lambda: _offsets(server, topic, queues), what="Kafka to lead the new partitions")


def max_offsets(server: Server, topic: str, queues: int) -> list[int]:
    if (offsets := _offsets(server, topic, queues)) is None:
        raise BenchError("Kafka no longer serves every partition")
    return offsets


def _offsets(server: Server, topic: str, queues: int) -> list[int] | None:
    partitions = b"".join(struct.pack(">iq", queue, _LATEST) for queue in range(queues))
    request = struct.pack(">i", _NO_REPLICA) + _one(topic) + struct.pack(">i", queues) + partitions
    found = sorted(struct.iter_unpack(">ihqq", _call(server, _LIST_OFFSETS, request)[len(_one(topic)) + 4 :]))
    return None if any(error for _, error, _, _ in found) else [offset for *_, offset in found]


def _one(topic: str) -> bytes:
    """The start of an array of one topic."""
    return struct.pack(">ih", 1, len(topic)) + topic.encode()


def _call(server: Server, api: tuple[int, int], body: bytes) -> bytes:
    request = struct.pack(">hhih", *api, 0, 0) + body  # with a correlation id and an empty client id
    with socket.create_connection((LOOPBACK, server.broker_port), 60) as link, link.makefile("rb") as stream:
        link.sendall(struct.pack(">i", len(request)) + request)
        if not (reply := stream.read(int.from_bytes(stream.read(4)))):
            raise BenchError(f"Kafka did not answer request {api[0]}")
        return reply[4:]
