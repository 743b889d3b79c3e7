"""`mqnamesrv`, `mqbroker`, `mqproxy` and `mqshutdown`, with the flags of RocketMQ's own scripts."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import Parameter

from liftmq.cli.common.app import new_app, run
from liftmq.cli.common.options import Assignments
from liftmq.cli.common.output import escape
from liftmq.cli.servers import pidfiles
from liftmq.cli.servers.config import print_warnings
from liftmq.config.load import Loaded, Sources, load_broker, load_namesrv, load_proxy
from liftmq.config.proxy_file import default_broker_file, default_proxy_file, is_local_mode
from liftmq.errors import LiftmqError

Words = Annotated[str, Parameter(name="KEY=VALUE", help="The same as --set.")]
File = Annotated[Path | None, Parameter(name=["--configFile", "-c"], help="A file of settings.")]
Addresses = Annotated[
    str | None, Parameter(name=["--namesrvAddr", "-n"], help="Name servers, as host:port;host:port.")
]
ProxyFile = Annotated[Path | None, Parameter(name="--proxyConfigPath", help="An rmq-proxy.json. Also -pc.")]
PrintOnly = Annotated[
    bool,
    Parameter(
        name=["--printConfigItem", "-p", "--printImportantConfig", "-m"],
        help="Print the effective settings and exit.",
        show_default=False,
    ),
]
# RocketMQ spells these with one dash, which the parser would take for several letters.
_LONG_FLAGS = {"-pc": "--proxyConfigPath", "-pm": "--proxyMode", "-bc": "--brokerConfigPath"}


def mqnamesrv() -> NoReturn:
    _run("mqnamesrv", _namesrv)


def mqbroker() -> NoReturn:
    _run("mqbroker", _broker)


def mqproxy() -> NoReturn:
    _run("mqproxy", _proxy)


def mqshutdown() -> NoReturn:
    _run("mqshutdown", _shutdown)


def _run(name: str, command: Callable[..., None]) -> NoReturn:
    sys.argv[1:] = [_LONG_FLAGS.get(word, word) for word in sys.argv[1:]]
    app = new_app(name)
    app.default(command)
    run(app)


def _namesrv(
    *words: Words,
    file: File = None,
    namesrv: Annotated[Addresses, Parameter(show=False)] = None,
    assignments: Assignments = (),
    print_only: PrintOnly = False,
) -> None:
    """Run a liftmq name server. It listens on every interface unless bindAddress is set."""
    sources = Sources(file=file, namesrv=namesrv, assignments=(*words, *assignments))
    if print_only:
        _print_properties(load_namesrv(sources))
        return
    from liftmq.cli.servers.serve import run_namesrv

    run_namesrv(sources)


def _broker(
    *words: Words,
    file: File = None,
    namesrv: Addresses = None,
    assignments: Assignments = (),
    print_only: PrintOnly = False,
    enable_proxy: Annotated[bool, Parameter(help="Also serve gRPC.", show_default=False)] = False,
    proxy_file: ProxyFile = None,
) -> None:
    """Run a liftmq broker. It listens on every interface unless bindAddress is set.

    Example: mqbroker -n 127.0.0.1:9876 -c broker.conf
    """
    if enable_proxy:
        words, proxy_file = ("enableProxy=true", *words), proxy_file or default_proxy_file()
        file = file or default_broker_file(proxy_file)
    sources = Sources(file=file, proxy_file=proxy_file, namesrv=namesrv, assignments=(*words, *assignments))
    _run_broker(sources, print_only, "broker")


def _run_broker(sources: Sources, print_only: bool, role: str) -> None:
    if print_only:
        _print_properties(load_broker(sources))
        return
    from liftmq.cli.servers.serve import run_broker

    run_broker(sources, role)


def _proxy(
    *words: Words,
    proxy_file: ProxyFile = None,
    namesrv: Addresses = None,
    mode: Annotated[str | None, Parameter(name="--proxyMode", help="cluster or local. Also -pm.")] = None,
    broker_file: Annotated[
        Path | None, Parameter(name="--brokerConfigPath", help="A broker.conf, for local mode. Also -bc.")
    ] = None,
    assignments: Assignments = (),
    print_only: PrintOnly = False,
) -> None:
    """Run a liftmq gRPC proxy. It listens on every interface unless bindAddress is set.

    Example: mqproxy -n 127.0.0.1:9876 -pc rmq-proxy.json
    """
    proxy_file, words = proxy_file or default_proxy_file(), (*words, *assignments)
    if is_local_mode(mode, proxy_file):
        words, broker_file = ("enableProxy=true", *words), broker_file or default_broker_file(proxy_file)
        sources = Sources(file=broker_file, proxy_file=proxy_file, namesrv=namesrv, assignments=words)
        _run_broker(sources, print_only, "proxy")
        return
    sources = Sources(proxy_file=proxy_file, namesrv=namesrv, assignments=words)
    if print_only:
        _print_properties(load_proxy(sources))
        return
    from liftmq.cli.servers.serve import run_proxy

    run_proxy(sources)


def _print_properties(loaded: Loaded[object]) -> None:
    for row in loaded.rows:
        print(escape(f"{row.key}={row.value}".replace("\\", "\\\\")))
    print_warnings(loaded)


def _shutdown(role: Literal["broker", "namesrv", "proxy"], /, *, timeout: float = 60) -> None:
    """Stop your liftmq servers of one role, and wait until they have stopped.

    LIFTMQ_RUN_DIR limits it to the servers that were started with the same value.

    Args:
        role: Which servers to stop.
        timeout: How many seconds to wait.
    """
    servers = pidfiles.running(role)
    if not servers:
        raise LiftmqError(f"No {role} is running, according to the pid files in {pidfiles.run_dir()}.")
    for pid in servers:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline_s = time.monotonic() + timeout
    for pid, path in servers.items():
        while pidfiles.holder(path) == pid:
            if time.monotonic() >= deadline_s:
                raise LiftmqError(f"The {role} with pid {pid} is still stopping after {timeout:g} s.")
            time.sleep(0.02)
        print(f"Stopped the {role} with pid {pid}.")
