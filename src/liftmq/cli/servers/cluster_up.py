"""`liftmq cluster up`: a name server, two masters and two slaves, as processes on loopback."""

import asyncio
import contextlib
import fcntl
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Final

import javaproperties
from cyclopts import Parameter, validators

from liftmq.cli.common.app import FAILED
from liftmq.cli.common.options import Assignments
from liftmq.cli.common.output import note, print_table, say
from liftmq.client.admin.aio import Admin
from liftmq.config.entries import parse_assignment
from liftmq.config.settings import LOOPBACK, MIB
from liftmq.errors import StartError

Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_500))]

_BROKER_NAMES: Final = ("broker-a", "broker-b")
_PORT_STEP: Final = 10
_STOP_TIMEOUT_S: Final = 60.0
_POLL_S: Final = 0.02
_JOIN_TIMEOUT_S: Final = 20.0
_JOIN_POLL_S: Final = 0.1


class _Server:
    """A process of its own, so that it can be killed or paused to see what happens."""

    def __init__(self, folder: Path, name: str, role: str, settings: dict[str, object]) -> None:
        self.name = name
        self.address = ""
        self.log = folder / f"{name}.log"
        self.arguments = [role, "-c", str(folder / f"{name}.conf")]
        self.process: asyncio.subprocess.Process | None = None
        self._conf = folder / f"{name}.conf"
        self._settings = {"bindAddress": LOOPBACK} | settings

    async def start(self) -> None:
        self._write_conf()
        with self.log.open("ab") as log:
            earlier = log.tell()
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "liftmq", *self.arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        with self.log.open(encoding="utf-8", errors="replace") as output:
            output.seek(earlier)
            printed = ""
            while True:
                has_ended = self.process.returncode is not None
                printed += output.read()
                if found := re.search(r"boot success\. \w+=(\S+) ", printed):
                    break
                if has_ended:
                    reason = printed.strip().rpartition("\n")[2].removeprefix("liftmq: ")
                    raise StartError(f"{self.name} did not start: {reason}\nIts log is {self.log}.")
                await asyncio.sleep(_POLL_S)
        self.address = found[1]
        self._settings["listenPort"] = self.address.rpartition(":")[2]
        self._write_conf()  # So that whoever starts it again gets the same port.

    def _write_conf(self) -> None:
        text = javaproperties.dumps(
            {key: str(value) for key, value in self._settings.items()}, timestamp=False
        )
        self._conf.touch(0o600)  # --set may bring secrets.
        self._conf.write_text(text.replace("\\:", ":"), encoding="ascii")

    async def stop(self) -> bool:
        """False if it had to be killed, or failed on its way out."""
        process = self.process
        if process is None or process.returncode is not None:
            return True
        process.send_signal(signal.SIGCONT)
        process.terminate()
        try:
            status = await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_S)
        except TimeoutError:
            process.kill()
            status = await process.wait()
        # One that is still loading, or is almost gone, dies of the signal with nothing to lose.
        is_clean = status in (0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGINT) or not self.address
        if not is_clean:
            note(f"liftmq: {self.name} ended with status {status}. See {self.log}.")
        return is_clean


def up(
    *,
    data: Path = Path("liftmq-cluster"),
    namesrv_port: Port = 9876,
    broker_port: Port = 10911,
    sync: Annotated[bool, Parameter(show_default=False)] = False,
    assignments: Assignments = (),
) -> int:
    """Run a name server, two masters and two slaves on loopback, for trying things out. Ctrl-C stops them.

    Example: liftmq cluster up --sync --set flushDiskType=SYNC_FLUSH

    Args:
        data: The folder for the servers' stores, settings and logs.
        namesrv_port: The name server's port. 0 picks a free one.
        broker_port: The first broker's port. The others are 10, 20 and 30 above it. 0 picks free ones.
        sync: Have each master wait for its slave.
        assignments: KEY=VALUE, for every broker. May be repeated.
    """
    extra: dict[str, object] = {each.key: each.value for each in map(parse_assignment, assignments)}
    folder = data.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with _sole_use_of(folder):
        return asyncio.run(_run(folder, namesrv_port, broker_port, sync, extra))


async def _run(
    folder: Path, namesrv_port: int, broker_port: int, sync: bool, extra: dict[str, object]
) -> int:
    servers: list[_Server] = []

    async def serve() -> None:
        own = {"listenPort": namesrv_port, "kvConfigPath": folder / "namesrv" / "kvConfig.json"}
        servers.append(_Server(folder, "namesrv", "namesrv", own))
        await servers[0].start()
        for broker_id, role in enumerate(("SYNC_MASTER" if sync else "ASYNC_MASTER", "SLAVE")):
            for name in _BROKER_NAMES:
                label = f"{name}-{'slave' if broker_id else 'master'}"
                settings = {
                    "namesrvAddr": servers[0].address,
                    "brokerName": name,
                    "brokerId": broker_id,
                    "brokerRole": role,
                    "listenPort": broker_port and broker_port + _PORT_STEP * (len(servers) - 1),
                    "storePathRootDir": folder / label,
                }
                defaults: dict[str, object] = {"mappedFileSizeCommitLog": 64 * MIB}
                servers.append(_Server(folder, label, "broker", defaults | extra | settings))
            async with asyncio.TaskGroup() as starts:
                for server in servers[-len(_BROKER_NAMES) :]:
                    starts.create_task(server.start())
        await _wait_for_slaves(servers)
        _announce(servers, folder)
        await asyncio.gather(*map(_report_end, servers))
        raise StartError("Every server has ended.")

    serving = asyncio.create_task(serve())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    await asyncio.wait([serving])
    # Masters before their slaves, so that those get everything, and the name server last.
    stages = (servers[1:3], servers[3:], servers[:1])
    outcomes = [all(await asyncio.gather(*(each.stop() for each in stage))) for stage in stages]
    if not serving.cancelled() and (error := serving.exception()) is not None:
        raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    note("Stopped.")
    return 0 if all(outcomes) else FAILED


async def _wait_for_slaves(servers: list[_Server]) -> None:
    """Until a slave has joined, its SYNC_MASTER acknowledges nothing."""
    async with Admin(servers[0].address) as admin:
        for _ in range(int(_JOIN_TIMEOUT_S / _JOIN_POLL_S)):
            brokers = await admin.cluster()
            is_behind = any(it.replication_problem or it.lag_bytes or it.in_sync is False for it in brokers)
            if len(brokers) == len(servers) - 1 and not is_behind:
                return
            await asyncio.sleep(_JOIN_POLL_S)
    note("warning: a slave has not caught up yet. `liftmq cluster` says why.")


def _announce(servers: list[_Server], folder: Path) -> None:
    rows = [(each.name, each.address, str(each.process and each.process.pid)) for each in servers]
    print_table(("Server", "Address", "Process"), rows, whole=("Address",))
    print()
    say(f"Stores, settings and logs are in {folder}. Ctrl-C stops the cluster.")
    print(f"liftmq boot success. namesrv={servers[0].address}", flush=True)


async def _report_end(server: _Server) -> None:
    if server.process is not None:
        await server.process.wait()
    await asyncio.sleep(0.5)  # A terminal's Ctrl-C reaches them too, and may end one before we hear of it.
    note(f"{server.name} has ended. To start it again: liftmq {shlex.join(server.arguments)}")


@contextlib.contextmanager
def _sole_use_of(folder: Path) -> Iterator[None]:
    """A second cluster would overwrite the settings of the first, and only then find its stores taken."""
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise StartError(f"A cluster is running in {folder}: stop it, or give this one --data.") from None
        yield
