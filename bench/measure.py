"""One workload on some running servers: warm-up, interleaved rounds and the check of what was stored."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from . import admin, kafka, machine, nats
from .loads import ROUND_BYTES
from .model import BenchError, Result, Round, Series, Server, Workload
from .servers import APACHE, ONE_WORKER

_WARM_JIT_SHARE = 0.05
_WARM_CLIENT_JIT_SHARE = 0.1  # What a client still compiles slows both servers' rounds alike.
_FREE_BYTES_NEEDED = 4 * ROUND_BYTES  # a round, and the segments and indexes that are allocated ahead of it
_BRIEF_SYNC_S = 0.25
_CEILING_S = 0.3
_ADMINS = {"remoting": admin, "kafka": kafka, "nats": nats}


@dataclass(frozen=True)
class Plan:
    """How many rounds to run, and for how long."""

    rounds: int
    seconds: float
    longest_warm_up_seconds: float


def measure(workload: Workload, servers: Sequence[Server], plan: Plan) -> Result:
    # A server started by hand may hold the topics of earlier runs.
    stamp = time.time_ns() // 1_000_000
    topics = {server.name: f"bench-{stamp + index:x}" for index, server in enumerate(servers)}
    started = time.monotonic()
    _settle(servers)
    series = {server.name: Series(server) for server in servers}
    ceiling = workload.load.ceiling(min(plan.seconds, _CEILING_S))

    def run(server: Server, label: str) -> Round:
        workload.load.stage(server, topics[server.name], label == "warm-up")
        done = _run_round(workload, server, topics[server.name], plan.seconds)
        _show_progress(workload, server, label, done)
        _sync(servers)
        return done

    for server in servers:
        _ADMINS[server.protocol].create_topic(server, topics[server.name], workload.load.queues)
        workload.load.prepare(server, topics[server.name])
        _settle(servers)
        deadline = time.monotonic() + plan.longest_warm_up_seconds
        while time.monotonic() < deadline and _needs_warming(series[server.name].warm_up):
            series[server.name].warm_up.append(run(server, "warm-up"))
    warm = time.monotonic()
    for number in range(1, min(plan.rounds, workload.most_rounds or plan.rounds) + 1):
        for server in servers if number % 2 else reversed(servers):
            series[server.name].rounds.append(run(server, f"round {number}"))
    for server in servers:
        topic, own = topics[server.name], series[server.name]
        check_stored(topic, own)
        workload.load.check(server, topic, [done.outcome for done in own.warm_up + own.rounds])
    took = f"{warm - started:.0f} s to warm up and {time.monotonic() - warm:.0f} s to measure"
    print(f"{workload.name:15} took {took}", file=sys.stderr)
    goals = dict.fromkeys((APACHE, ONE_WORKER) if workload.goal else (), workload.goal) | workload.rival_goals
    settings = {**workload.settings, **({"proxyMode": "cluster"} if workload.cluster_mode else {})}
    return Result(workload.name, workload.title, workload.apache_settings, ceiling, series, settings, goals)


def check_stored(topic: str, series: Series) -> None:
    server = series.server
    counts = [done.outcome.acknowledged for done in series.warm_up + series.rounds]
    acknowledged = [sum(queue) for queue in zip(*counts, strict=True)]
    offsets = _ADMINS[server.protocol].max_offsets(server, topic, len(acknowledged))
    for queue, (count, offset) in enumerate(zip(acknowledged, offsets, strict=True)):
        if offset < count:
            raise BenchError(f"{server.name} acknowledged {count} sends to queue {queue} but holds {offset}")


def _needs_warming(rounds: list[Round]) -> bool:
    is_too_few = len(rounds) < (2 if any(done.jit_share or done.outcome.jit_share for done in rounds) else 1)
    return is_too_few or any(
        done.jit_share > _WARM_JIT_SHARE or done.outcome.jit_share > _WARM_CLIENT_JIT_SHARE
        for done in rounds[-2:]
    )


def _run_round(workload: Workload, server: Server, topic: str, seconds: float) -> Round:
    if shutil.disk_usage(tempfile.gettempdir()).free < _FREE_BYTES_NEEDED:
        raise BenchError(f"{tempfile.gettempdir()} is nearly full; free some space or set TMPDIR")
    cpu_before, jit_before = machine.cpu_seconds(server.pids), machine.jit_seconds(server.pids)
    memory = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(workload.load.run, server, topic, seconds)
        while not running.done():
            wait([running], timeout=0.2)
            memory = max(memory, machine.anonymous_bytes(server.pids))
    outcome = running.result()
    if not outcome.messages:
        raise BenchError(f"{server.name} served nothing; failures by code: {outcome.failures}")
    fell_quiet = machine.wait_for_quiet(server.pids)
    cpu, jit = machine.cpu_seconds(server.pids) - cpu_before, machine.jit_seconds(server.pids) - jit_before
    return Round(outcome, cpu, jit, memory, fell_quiet)


def _settle(servers: Sequence[Server]) -> None:
    os.sync()
    machine.wait_for_quiet(*(server.pids for server in servers))


def _sync(servers: Sequence[Server]) -> None:
    """A round has just ended with its server quiet, but one that waited for the disk may have more to do."""
    started = time.monotonic()
    os.sync()
    if time.monotonic() - started > _BRIEF_SYNC_S:
        machine.wait_for_quiet(*(server.pids for server in servers))


def _show_progress(workload: Workload, server: Server, label: str, done: Round) -> None:
    outcome = done.outcome
    parts = [f"{outcome.rate:>11,.0f}/s", f"client {outcome.cpu_seconds / outcome.seconds:.0%} of a core"]
    if server.pids:
        parts.append(f"server {done.server_cpu_seconds / outcome.messages * 1e6:.2f} µs a message")
    parts += [f"{percentile} {micros:,.0f} µs" for percentile, micros in outcome.latency.items()]
    for side, share in (("server", done.jit_share), ("client", outcome.jit_share)):
        if share:
            parts.append(f"{side} {share:.0%} compiling")
    if outcome.failures:
        parts.append(f"failures by code {outcome.failures}")
    print(f"{workload.name:15} {label:8} {server.name:14}", ", ".join(parts), file=sys.stderr)
