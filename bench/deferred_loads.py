"""The loads whose messages reach their queues later than they are acknowledged: timers and transactions."""

import math
import time
from dataclasses import dataclass, field, replace

from . import admin
from .loads import Sends
from .model import BenchError, Load, Outcome, Server

_DELAY_MS = 24 * 3600 * 1000
_FIRST_GUESS_S = 30e-6  # to send one timer
_ATTEMPTS = 5
_PATIENCE_S = 30  # without progress
# Often enough to time a round, and seldom enough to cost the server next to nothing.
_LOOK_EVERY_S = 0.02


class DelayedSends(Sends):
    """Each is due a day after it is sent. It must then be pending, and not in its queue."""

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        return replace(super().run(server, topic, seconds), acknowledged=())

    def _options(self) -> dict[str, object]:
        return super()._options() | {"delay_ms": _DELAY_MS}

    def check(self, server: Server, topic: str, outcomes: list[Outcome]) -> None:
        if early := sum(admin.max_offsets(server, topic, self.queues)):
            raise BenchError(f"{server.name} delivered {early} delayed messages early")
        acknowledged = sum(outcome.messages for outcome in outcomes)
        if (pending := admin.pending_timers(server)) < acknowledged:
            raise BenchError(f"{server.name} acknowledged {acknowledged} delayed sends but holds {pending}")


class Transactions(Sends):
    """Half messages, each committed once it is acknowledged. A round lasts until the queues hold them all."""

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        before = _delivered(server, topic, self.queues)
        outcome = super().run(server, topic, seconds)
        last_reply = time.monotonic()
        _await_deliveries(server, topic, self.queues, before + outcome.messages)
        return replace(outcome, seconds=outcome.seconds + time.monotonic() - last_reply)

    def _options(self) -> dict[str, object]:
        return super()._options() | {"transactional": 1}


@dataclass(frozen=True)
class _Staged:
    due_s: int
    sent: Outcome
    delivered_before: int
    seconds_each: float  # that it took to send the timers and for the server to file them


@dataclass(frozen=True)
class Firing(Load):
    """Timers that are all due at one instant, timed from then until their queues hold them all.

    The instant has to be chosen before the first is sent, so it is judged from the round before.
    """

    sends: Sends
    count: int
    _staged: dict[str, _Staged] = field(default_factory=dict, init=False, compare=False)  # by topic

    @property
    def queues(self) -> int:
        return self.sends.queues

    def stage(self, server: Server, topic: str, is_warm_up: bool) -> None:
        count = max(self.count // 10, 1) if is_warm_up else self.count
        last = self._staged.get(topic)
        for _ in range(_ATTEMPTS):
            last = self._send(server, topic, count, last.seconds_each if last else _FIRST_GUESS_S)
            if time.time() < last.due_s:
                break
            _await_deliveries(server, topic, self.queues, last.delivered_before + last.sent.messages)
            last = replace(last, seconds_each=1.5 * last.seconds_each)
        else:
            raise BenchError(f"the timers fell due before {server.name} had taken them all")
        time.sleep(max(last.due_s - 0.1 - time.time(), 0))
        if time.time() < last.due_s - 0.05 and _delivered(server, topic, self.queues) > last.delivered_before:
            raise BenchError(f"{server.name} delivered timers early")
        self._staged[topic] = last

    def _send(self, server: Server, topic: str, count: int, seconds_each: float) -> _Staged:
        before, pending = _delivered(server, topic, self.queues), admin.pending_timers(server)
        started = time.time()
        # On a whole second, since that is how finely Apache keeps them.
        due_s = math.ceil(started + 0.3 + 1.25 * count * seconds_each)
        sent = self.sends.generate(server.broker_port, topic, 600, count, due_ms=due_s * 1000)
        if sent.messages < count:
            raise BenchError(f"{server.name} took only {sent.messages} of {count} timers")
        # Apache files them in its timer wheel after it has acknowledged them.
        while admin.pending_timers(server) < pending + count and time.time() < due_s:
            time.sleep(0.2)  # Counting them is slow.
        return _Staged(due_s, sent, before, (time.time() - started) / count)

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        staged, cpu_before = self._staged[topic], time.thread_time()
        _await_deliveries(server, topic, self.queues, staged.delivered_before + staged.sent.messages)
        cpu_seconds = time.thread_time() - cpu_before
        return replace(staged.sent, seconds=time.time() - staged.due_s, cpu_seconds=cpu_seconds)


def _delivered(server: Server, topic: str, queues: int) -> int:
    return sum(admin.max_offsets(server, topic, queues))


def _await_deliveries(server: Server, topic: str, queues: int, count: int) -> None:
    seen, progressed = 0, time.monotonic()
    while (delivered := _delivered(server, topic, queues)) != count:
        if delivered > seen:
            seen, progressed = delivered, time.monotonic()
        if delivered > count or time.monotonic() > progressed + _PATIENCE_S:
            raise BenchError(f"{server.name} delivered {delivered} of the {count} that it acknowledged")
        time.sleep(_LOOK_EVERY_S)
