"""Starting each contender on an empty, temporary store."""

import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from harness.inprocess.rig import send_request
from harness.servers import apache
from harness.servers.processes import LOOPBACK, Liftmq, LiftmqBroker, LiftmqProxy, wait_until
from harness.wire.link import Link
from liftmq.protocol.codes import Request, Status

from . import machine
from .model import BenchError, Server, Settings

LIFTMQ = "liftmq"
APACHE = "Apache"
OTHER_BUILD = "other build"
ONE_WORKER = "one worker"

_SHARED = {
    "brokerName": "broker-a",
    "flushDiskType": "ASYNC_FLUSH",
    "mappedFileSizeCommitLog": 1 << 30,
    "maxTransferCountOnMessageInMemory": 1024,  # Only a cap: a pull that asks for 32 messages gets 32.
    "enablePropertyFilter": True,
}
_ACCOUNTS = Path(__file__).resolve().with_name("accounts.yml")
_SLAVE = {"brokerRole": "SLAVE", "brokerId": 1}

# Apache queues a request instead of refusing it as busy, and never deletes the backlog.
_PATIENT = {
    "brokerFastFailureEnable": False,
    "sendThreadPoolQueueCapacity": 1_000_000,
    "endTransactionPoolQueueCapacity": 1_000_000,
    "osPageCacheBusyTimeOutMills": 60_000,
    "cleanFileForciblyEnable": False,
    # Its search for transactions to check back reads every half message, and would fall into others' rounds.
    "transactionCheckInterval": 24 * 3600 * 1000,
    # The thread that records commits spins after this long without one. It still writes full batches.
    "transactionOpBatchInterval": 24 * 3600 * 1000,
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
def liftmq_server(settings: Settings, name: str = LIFTMQ, python: str | None = None) -> Iterator[Server]:
    """This build, or the one that is installed for `python`."""
    settings = {**_SHARED, **settings} | ({"aclFile": _ACCOUNTS} if settings.get("aclEnable") else {})
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="liftmq-bench-"))
        running = stack.enter_context(Liftmq(folder, settings, _command(python)))
        pids = machine.with_descendants(running.pid)
        if _needs_slave(settings):
            slave = LiftmqBroker(f"{folder}/slave", running.address, {**settings, **_SLAVE}, _command(python))
            pids.append(stack.enter_context(slave).pid)
            _await_slave(running.broker_address)
        server = _ready(name, running.broker_address, running.address, pids, running.grpc_address)
        if settings.get("aclEnable"):
            _check_access_control(running.broker_address)
        workers = _workers(running.address, running.banner)
        yield replace(server, workers=workers, python=python or sys.executable)


def _command(python: str | None) -> list[str]:
    """Another build must not find this one through PYTHONPATH."""
    return [sys.executable] if python in (None, sys.executable) else [python, "-I"]


def _check_access_control(broker_address: str) -> None:
    with Link(broker_address) as link:
        if link.ask(send_request("probe")).code != Status.NO_PERMISSION:
            raise BenchError("liftmq did not refuse an unsigned send, so access control is not on")


def _workers(namesrv_address: str, boot_line: str) -> tuple[tuple[str, int], ...]:
    listed = re.search(r"workers=(\S+)", boot_line)
    count = len(listed[1].split(",")) if listed else 0

    def registered() -> tuple[tuple[str, int], ...]:
        with Link(namesrv_address) as link:
            brokers = link.json(Request.GET_BROKER_CLUSTER_INFO)["brokerAddrTable"]
        found = sorted((name, _port(*each["brokerAddrs"].values())) for name, each in brokers.items())
        return tuple(found) if len(found) == count else ()

    return wait_until(registered, what=f"{count} workers to register") if count else ()


@contextmanager
def with_proxy(server: Server) -> Iterator[Server]:
    """The server behind a proxy of its own kind in Cluster mode, whose CPU time counts too."""
    with ExitStack() as stack:
        if server.python:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="liftmq-bench-"))
            proxy = stack.enter_context(
                LiftmqProxy(folder, server.namesrv_address, None, _command(server.python))
            )
            address = proxy.address
        else:
            proxy, address = stack.enter_context(apache.apache_proxy(server.namesrv_address, _JVM_OPTIONS))
            stack.callback(proxy.kill)
        yield replace(server, pids=(*server.pids, proxy.pid), grpc_port=_port(address))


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
    ready_seconds = max(map(machine.age_seconds, pids))
    machine.wait_for_quiet(pids)
    grpc_port = _port(grpc_address) if grpc_address else None
    idle_bytes = machine.anonymous_bytes(pids)
    return Server(
        name, _port(broker_address), namesrv_address, tuple(pids), ready_seconds, idle_bytes, grpc_port
    )


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])
