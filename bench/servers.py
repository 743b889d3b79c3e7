"""Starting each contender on an empty, temporary store."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.inprocess.rig import send_request
from harness.servers import apache
from harness.servers.processes import LOOPBACK, Liftmq, LiftmqBroker, wait_until
from harness.wire.link import Link

from . import machine
from .model import BenchError, Server, Settings

LIFTMQ = "liftmq"
APACHE = "Apache"

_SHARED = {
    "brokerName": "broker-a",
    "flushDiskType": "ASYNC_FLUSH",
    "mappedFileSizeCommitLog": 1 << 30,
    "maxTransferCountOnMessageInMemory": 1024,  # Only a cap: a pull that asks for 32 messages gets 32.
}
_SLAVE = {"brokerRole": "SLAVE", "brokerId": 1}

# Apache queues a request instead of refusing it as busy, and never deletes the backlog.
_PATIENT = {
    "brokerFastFailureEnable": False,
    "sendThreadPoolQueueCapacity": 1_000_000,
    "osPageCacheBusyTimeOutMills": 60_000,
    "cleanFileForciblyEnable": False,
}

# The collector settings of Apache's start script. Its AlwaysPreTouch is left out: it would charge Apache
# with the whole heap as idle memory, and with touching it as time to ready.
_JVM_OPTIONS = (
    "-Xms2g",
    "-Xmx2g",
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=16m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
    "-XX:SoftRefLRUPolicyMSPerMB=0",
    "-XX:MaxDirectMemorySize=15g",
    "-XX:-UseDynamicNumberOfCompilerThreads",  # A thread that ends takes its CPU time out of sight.
)


@contextmanager
def liftmq_server(settings: Settings) -> Iterator[Server]:
    settings = {**_SHARED, **settings}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="liftmq-bench-"))
        running = stack.enter_context(Liftmq(folder, settings))
        pids = [running.pid]
        if _needs_slave(settings):
            slave = LiftmqBroker(f"{folder}/slave", running.address, {**settings, **_SLAVE})
            pids.append(stack.enter_context(slave).pid)
            _await_slave(running.broker_address)
        yield _ready(LIFTMQ, running.broker_address, running.address, pids, running.grpc_address)


@contextmanager
def apache_server(settings: Settings, name: str = APACHE) -> Iterator[Server]:
    settings = {**_SHARED, **_PATIENT, **settings}
    with ExitStack() as stack:
        has_slave = _needs_slave(settings)
        running = stack.enter_context(apache.apache_rocketmq(settings, _JVM_OPTIONS, replicated=has_slave))
        processes = [running.namesrv, running.broker]
        if has_slave:
            processes.append(
                stack.enter_context(apache.apache_slave(running.address, settings, _JVM_OPTIONS))
            )
            _await_slave(running.broker_address)
        for process in processes:  # A clean stop takes many seconds, to save a store that is about to go.
            stack.callback(process.kill)
        yield _ready(
            name,
            running.broker_address,
            running.address,
            [each.pid for each in processes],
            running.grpc_address,
        )


@contextmanager
def listening(name: str, protocol: str, command: Sequence[object], port: int, home: Path) -> Iterator[Server]:
    """Another kind of broker, from when it listens on `port`."""
    log_path = home / "output"
    with log_path.open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def accepts() -> bool:
        if process.poll() is not None:
            raise BenchError(f"{name} exited with {process.returncode}:\n{log_path.read_text()}")
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    try:
        wait_until(accepts, 120, what=f"{name} to listen")
        yield Server(name, port, pids=(process.pid,), protocol=protocol)
    finally:
        process.kill()
        process.wait()


def _needs_slave(settings: Settings) -> bool:
    return settings.get("brokerRole") == "SYNC_MASTER"


def _await_slave(broker_address: str) -> None:
    with Link(broker_address) as link:
        wait_until(lambda: link.ask(send_request("probe")).code == 0, 120, what="the slave to follow")


def apache_version() -> str:
    java = subprocess.run(["java", "--version"], capture_output=True, text=True, check=True).stdout
    return f"Apache RocketMQ {apache.VERSION} on {java.splitlines()[0]}"


def _ready(
    name: str, broker_address: str, namesrv_address: str, pids: list[int], grpc_address: str | None
) -> Server:
    port = int(broker_address.rpartition(":")[2])
    ready_seconds = max(map(machine.age_seconds, pids))
    machine.wait_for_quiet(pids)
    grpc_port = int(grpc_address.rpartition(":")[2]) if grpc_address else None
    idle_bytes = machine.anonymous_bytes(pids)
    return Server(name, port, namesrv_address, tuple(pids), ready_seconds, idle_bytes, grpc_port)
