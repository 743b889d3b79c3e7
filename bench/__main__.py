"""The command line of `make bench`."""

import argparse
import json
import platform
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from liftmq.version import VERSION, is_compiled

from . import kafka, machine, nats
from .deferred_loads import Firing
from .lineup import Choices, Lineup
from .measure import Plan, measure
from .model import BenchError, Result, Workload
from .report import markdown
from .servers import APACHE, LIFTMQ, apache_version
from .workloads import WORKLOADS

_BY_NAME = {workload.name: workload for workload in WORKLOADS}
_FAILURES = (BenchError, OSError, RuntimeError)


def main() -> None:
    options = _parse_options()
    # Unwinding stops the servers and deletes their stores.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = _run(options)
    except _FAILURES as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
    if failed:
        sys.exit(f"bench: no figures for {', '.join(failed)}, for the reasons above")


def _run(options: argparse.Namespace) -> list[str]:
    """Prints what it measured even if it is interrupted. Returns the workloads that failed."""
    workloads = [_sized(_BY_NAME[name], options.timers) for name in options.workloads or _BY_NAME]
    setup = _describe_setup(options, workloads)
    plan = Plan(options.rounds, options.seconds, options.warm_up)
    results: list[Result] = []
    failed = []
    try:
        with Lineup(workloads, _choices(options)) as lineup:
            for workload in lineup.workloads():
                try:
                    results.append(measure(workload, lineup.servers(workload), plan))
                except _FAILURES as error:
                    print(f"bench: {workload.name}: {error}", file=sys.stderr)
                    failed.append(workload.name)
    finally:
        if results:
            _publish(setup, results, options.json)
    return failed


def _sized(workload: Workload, timers: int | None) -> Workload:
    if timers and isinstance(workload.load, Firing):
        title = workload.title.replace("A million", f"{timers:,}")
        return replace(workload, title=title, load=replace(workload.load, count=timers), most_rounds=None)
    return workload


def _choices(options: argparse.Namespace) -> Choices:
    return Choices(
        liftmq_settings=dict(options.set),
        apache_settings=dict(options.apache_set),
        only=options.only,
        against=options.against,
        tune_apache=options.tune_apache,
        port=options.port,
        pid=options.pid,
        rivals=not options.no_rivals,
    )


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description="Measure liftmq beside other brokers.")
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(_BY_NAME)}; default: all")
    add("--rounds", type=int, default=5, help="measured rounds for each server (default: %(default)s)")
    add("--seconds", type=float, default=1, help="length of a round (default: %(default)s)")
    add(
        "--warm-up",
        type=float,
        default=60,
        help="most seconds to warm a server for a row (default: %(default)s)",
    )
    add("--timers", type=int, metavar="COUNT", help="fire this many timers a round, not a million once")
    add("--set", **_ASSIGNMENTS, help="a broker.conf setting for liftmq")
    add("--apache-set", **_ASSIGNMENTS, help="a broker.conf setting for Apache")
    add("--json", type=Path, metavar="FILE", help="also save every round here")
    add("--no-rivals", action="store_true", help="leave out NATS JetStream and Kafka")
    add("--pid", type=int, help="with --port: the process whose CPU time and memory to read")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--only", type=str.lower, choices=["liftmq", "apache"], help="measure one server")
    choose("--against", metavar="PYTHON", help="put the liftmq of this Python in Apache's place")
    choose("--port", type=int, help="measure a broker that already listens on this port of 127.0.0.1")
    choose("--tune-apache", action="store_true", help="compare Apache's send thread counts and lock kinds")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.workloads if name not in _BY_NAME]:
        parser.error(f"no workload is named {unknown[0]!r}; choose from {', '.join(_BY_NAME)}")
    if "workers" in options.workloads and (options.only == "apache" or options.port or options.tune_apache):
        parser.error("the workload `workers` starts two liftmq servers of its own")
    if options.rounds < 1 or not options.seconds > 0 or not options.warm_up >= 0:
        parser.error("--rounds and --seconds must be positive, and --warm-up cannot be negative")
    if options.timers is not None and options.timers < 1:
        parser.error("--timers must be positive")
    if options.port is not None and not 0 < options.port < 65536:
        parser.error("--port must be from 1 to 65535")
    if options.pid and not options.port:
        parser.error("--pid needs --port")
    options.no_rivals |= bool(options.only or options.against or options.port or options.tune_apache)
    return options


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


_ASSIGNMENTS = {"type": _assignment, "action": "append", "default": [], "metavar": "KEY=VALUE"}


def _describe_setup(options: argparse.Namespace, workloads: list[Workload]) -> str:
    parts = [machine.describe()]
    if options.port:
        parts.append("A broker started by hand, with its own settings")
    elif options.only != "apache" and not options.tune_apache:
        if not is_compiled():
            raise BenchError("this Python's liftmq is not compiled; run `make bench`")
        parts.append(f"liftmq {VERSION}, compiled, on Python {platform.python_version()}")
    if options.against:
        parts.append(f"The other build is {_version_of(options.against)}")
    elif options.only != "liftmq" and not options.port:
        parts.append(apache_version())
    if not options.no_rivals and any(workload.rivals for workload in workloads):
        parts.append(f"NATS {nats.VERSION} and Kafka {kafka.VERSION}")
    for name, settings in ((LIFTMQ, options.set), (APACHE, options.apache_set)):
        parts += [f"{name} with `{key}={value}`" for key, value in settings]
    parts.append(
        f"Medians of {options.rounds} rounds of {options.seconds:g} s, with the range in parentheses."
    )
    return ". ".join(parts)


def _version_of(python: str) -> str:
    asked = subprocess.run([python, "-I", "-m", "liftmq", "--version"], capture_output=True, text=True)
    if asked.returncode:
        raise BenchError(f"{python} cannot run liftmq: {asked.stderr.strip()}")
    return asked.stdout.strip()


def _publish(setup: str, results: list[Result], json_path: Path | None) -> None:
    results = sorted(results, key=lambda result: list(_BY_NAME).index(result.name))
    print(markdown(setup, results))
    if json_path:
        json_path.write_text(json.dumps({"setup": setup, "results": list(map(asdict, results))}, indent=1))


if __name__ == "__main__":
    main()
