"""`liftmq bench`: what one Python process gets from a cluster."""

import asyncio
import os
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Final

from cyclopts import Parameter, validators

from liftmq.cli.common.connection import DEFAULTS, Connection
from liftmq.cli.common.options import AT_LEAST_ONE, Json
from liftmq.cli.common.output import counted, note, print_json, print_table, say
from liftmq.cli.common.terminal import progress
from liftmq.cli.common.times import parse_duration
from liftmq.client.consuming.aio import Consumer
from liftmq.client.errors import ClientError, NotFoundError, UsageError
from liftmq.client.producing.aio import Producer
from liftmq.client.producing.options import Receipt
from liftmq.errors import LiftmqError

_MAX_COUNT: Final = 10_000_000
_MAX_BYTES: Final = 1 << 30
_NUMBER: Final = 8  # each body begins with its number
_TIMED_SENDS: Final = 200
_UNCONFIRMED: Final = 16_384


def bench(
    *,
    count: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=_MAX_COUNT))] = 100_000,
    size: Annotated[int, Parameter(validator=validators.Number(gte=_NUMBER))] = 128,
    queues: Annotated[int, AT_LEAST_ONE] = 8,
    timeout: Annotated[str, Parameter(metavar="DURATION")] = "60s",
    json: Json = False,
    connection: Connection = DEFAULTS,
) -> int:
    """Measure sending and consuming from this process, on a temporary topic.

    It sends in batches, consumes and checks every message, and then times single sends.
    This is real load: the bytes stay in the brokers' logs until they expire.

    For example:
      liftmq bench
      liftmq bench --count 20000 --size 4096 --json

    Args:
        count: How many messages to send.
        size: Bytes in each message.
        queues: The topic's queues on each broker.
        timeout: Fail if the whole run takes longer.
    """
    if count * size > _MAX_BYTES:
        raise UsageError(f"--count times --size is {count * size:,} bytes, over the limit of 1 GiB")
    limit_s = parse_duration("--timeout", timeout, may_be_zero=False)
    name = connection.names.topic(f"liftmq-bench-{os.urandom(6).hex()}")
    run = _Run(connection, name, count, os.urandom(size - _NUMBER))
    with connection.admin() as admin, _on_sigterm(run.terminate):
        admin.topics()  # so that a wrong address is not also reported as a failure to clean up
        with _removed("topic", name, admin.delete_topic):
            admin.create_topic(name, queues)
            with _removed("group", name, admin.delete_group):
                admin.create_group(name)
                try:
                    asyncio.run(run.measure(limit_s))
                except asyncio.CancelledError:
                    return 128 + signal.SIGTERM
                _report(run, size, queues, json)
    return 0


@contextmanager
def _on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, lambda *_: stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _removed(kind: str, name: str, delete: Callable[[str], None]) -> Iterator[None]:
    left_behind = False
    try:
        yield
    finally:
        try:
            delete(name)
        except NotFoundError:
            pass
        except ClientError as error:
            left_behind = True
            note(f"warning: {error}. Clean up with `liftmq {kind} delete {name}`")
    if left_behind:
        raise LiftmqError(f"the {kind} {name} was left behind")


@dataclass
class _Run:
    connection: Connection
    name: str
    count: int
    filler: bytes
    sent: int = 0
    consumed: int = 0
    duplicates: int = 0
    send_s: float = 0.0
    consume_s: float = 0.0
    latencies_ms: list[float] = field(default_factory=list)
    _terminated: bool = False
    _task: asyncio.Task[object] | None = None

    def terminate(self) -> None:
        """Cancel the run, as Ctrl-C does, so that its topic is still removed."""
        self._terminated = True
        if self._task is not None and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def measure(self, limit_s: float) -> None:
        self._task = asyncio.current_task()
        if self._terminated:
            raise asyncio.CancelledError
        settings = self.connection.settings
        try:
            async with (
                asyncio.timeout(limit_s) as time_limit,
                Producer(**settings, namespace="", compression=None) as producer,
            ):
                await self._send(producer)
                await self._consume()
                await self._time_single_sends(producer)
        except TimeoutError:
            if not time_limit.expired():
                raise
            raise LiftmqError(
                f"the time was up with {self.sent:,} of {counted(self.count, 'message')} sent and "
                f"{self.consumed:,} consumed: raise --timeout or lower --count"
            ) from None

    async def _send(self, producer: Producer) -> None:
        pending: deque[asyncio.Future[Receipt]] = deque()
        with progress("Sending", self.count) as show:
            began_s = time.perf_counter()
            try:
                for number in range(self.count):
                    pending.append(await producer.submit(self.name, number.to_bytes(_NUMBER) + self.filler))
                    everything = number == self.count - 1
                    while pending and (everything or pending[0].done() or len(pending) > _UNCONFIRMED):
                        await pending.popleft()
                        self.sent += 1
                        show(self.sent)
            finally:
                # After one failure, asyncio would log each of the others as never looked at.
                for future in pending:
                    if not future.cancel() and not future.cancelled():
                        future.exception()
            self.send_s = time.perf_counter() - began_s

    async def _consume(self) -> None:
        seen = bytearray(self.count)
        consumer = Consumer(
            **self.connection.settings, namespace="", group=self.name, topics=self.name, start="earliest"
        )
        with progress("Consuming", self.count) as show:
            began_s = time.perf_counter()
            async with consumer:
                while self.consumed < self.count:
                    for message in await consumer.receive_batch(1024):
                        number = int.from_bytes(message.body[:_NUMBER])
                        if number >= self.count or message.body[_NUMBER:] != self.filler:
                            raise LiftmqError(f"message {message.id} is not as it was sent")
                        self.duplicates += seen[number]
                        self.consumed += 1 - seen[number]
                        seen[number] = 1
                        message.ack()
                    show(self.consumed)
                self.consume_s = time.perf_counter() - began_s

    async def _time_single_sends(self, producer: Producer) -> None:
        for _ in range(min(self.count, _TIMED_SENDS)):
            began_s = time.perf_counter()
            await producer.send(self.name, bytes(_NUMBER) + self.filler)
            self.latencies_ms.append((time.perf_counter() - began_s) * 1000)


def _report(run: _Run, size: int, queues: int, json: bool) -> None:
    phases = {"send": run.send_s, "consume": run.consume_s}
    timed = sorted(run.latencies_ms)
    median, p99 = statistics.median(timed), timed[(len(timed) * 99 - 1) // 100]
    if json:
        print_json(
            {
                "messages": run.count,
                "size": size,
                "queues": queues,
                "duplicates": run.duplicates,
                **{name: {"seconds": took, "rate": run.count / took} for name, took in phases.items()},
                "single_send": {"count": len(timed), "p50_ms": median, "p99_ms": p99},
            }
        )
        return
    print_table(
        ("Phase", "Seconds", "Messages/s", "MB/s"),
        (
            (name.title(), took, round(run.count / took), run.count * size / took / 1e6)
            for name, took in phases.items()
        ),
    )
    print()
    say(f"All {counted(run.count, 'message')} of {size:,} bytes came back, with {run.duplicates} duplicates.")
    say(f"{counted(len(timed), 'single send')}: median {median:.2f} ms, 99th percentile {p99:.2f} ms.")
