"""Waiting on all of a topic's brokers at once.

A broker is asked to say when it has something, and only then asked for it. So a receive never takes from two
brokers, and one that is cancelled while it waits has taken nothing.
"""

import asyncio
from typing import Final

from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.pop import PopRequest
from liftmq.proxy.backend.brokers import PAUSE, Brokers
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Wish
from liftmq.proxy.backend.directory import Directory, TopicRouting, is_passing

# How long one question is held, in milliseconds. It bounds how late a frozen broker is noticed.
_HOLD: Final = 5000
_LONGEST_PAUSE: Final = 1.0

# A group, a topic, a filter, and whether the group is ordered.
Subject = tuple[str, str, Wish, bool]


def ask_about(subject: Subject, count: int) -> PopRequest:
    group, topic, (kind, expression), is_ordered = subject
    return PopRequest(group, topic, count, expression=expression, expression_type=kind, ordered=is_ordered)


class Watch:
    """What the receives of one subject share."""

    def __init__(self, watches: "Watches", subject: Subject, names: list[str]) -> None:
        self.names = names
        self.ready = dict.fromkeys(names)  # The brokers that may have something, in the order to ask them.
        self.troubles: dict[str, Refusal] = {}
        self.proven: set[str] = set()  # Those that have answered a probe.
        self.users = 0
        self._watches = watches
        self._subject = subject
        self._probed: set[str] = set()
        self._waiters: dict[asyncio.Future[None], None] = {}

    def next_ready(self) -> str | None:
        name = next(iter(self.ready), None)
        if name is not None:
            self.ready[name] = self.ready.pop(name)
        return name

    def probe(self) -> None:
        for name in self.names:
            if name not in self.ready and name not in self._probed:
                self._probed.add(name)
                self._watches.spawn(self._probe(name))

    async def _probe(self, name: str) -> None:
        ask, pause = ask_about(self._subject, 1).as_probe(), PAUSE
        try:
            while self.users > 0 and name in self.names and name not in self.ready:
                self._watches.directory.topics.peek(ask.topic)  # Keeps it fresh.
                trouble = self.troubles.get(name)
                if trouble is not None:
                    await asyncio.sleep(pause)
                pause = PAUSE if trouble is None else min(2 * pause, _LONGEST_PAUSE)
                ask.wait_ms = _HOLD if trouble is None else 0
                try:
                    received = await self._watches.brokers.link(name).receive(ask)
                except Refusal as refusal:
                    self.troubles[name] = refusal
                    if not is_passing(refusal):
                        self.wake()
                    continue
                self.troubles.pop(name, None)
                self.proven.add(name)
                if received.has_more:
                    self.ready[name] = None
                    self.wake()
        finally:
            self._probed.discard(name)
            self._end_if_unused()

    def wake(self) -> None:
        """Only the first in line. It wakes the next when it leaves, if there is more."""
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
                return

    async def wait(self, waiter: "asyncio.Future[None]", seconds: float) -> None:
        self._waiters[waiter] = None
        timer = asyncio.get_running_loop().call_later(seconds, end_wait, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    def leave(self) -> None:
        self.users -= 1
        if self._waiters:
            self.probe()
            if self.ready or self.troubles:
                self.wake()
        self._end_if_unused()

    def _end_if_unused(self) -> None:
        if self.users == 0 and not self._probed:
            del self._watches.table[self._subject]


def end_wait(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


class Watches:
    def __init__(self, brokers: Brokers, directory: Directory, spawn: Spawn) -> None:
        self.brokers = brokers
        self.directory = directory
        self.spawn = spawn
        self.table: dict[Subject, Watch] = {}
        self._turn = 0

    def doubt_all(self) -> None:
        for topic in {subject[1] for subject in self.table}:
            self.directory.topics.doubt(topic)

    def follow(self, topic: TopicRouting) -> None:
        for subject, watch in self.table.items():
            if subject[1] == topic.name:
                watch.names = topic.readable
                watch.probe()

    def join(self, subject: Subject, names: list[str]) -> Watch:
        watch = self.table.get(subject)
        if watch is None:
            self._turn += (
                1  # A busy consumer's watch ends between its receives, and must not favour one broker.
            )
            first = self._turn % len(names)
            watch = self.table[subject] = Watch(self, subject, names[first:] + names[:first])
        watch.users += 1
        return watch
