"""Answers from other servers, kept for a while and fetched again in the background."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Final, Generic, TypeVar

from liftmq.protocol.errors import Refusal

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]

MAX_ENTRIES: Final = 100_000
# In seconds. An older answer is still used while the next is fetched.
FRESH: Final = 5.0
# An older one is not. Growing a topic relies on producers having its new route within 30 s.
USABLE: Final = 20.0
_SHORTEST_GAP: Final = 0.05


class _Entry(Generic[V]):
    def __init__(self) -> None:
        self.value: V | None = None
        self.error: Refusal | None = None
        self.asked_at = -math.inf  # When the fetch that gave the answer began.
        self.fetch: asyncio.Task[None] | None = None


class Cache(Generic[K, V]):
    """`fetch` is given the previous answer, and decides whether that stands when servers are silent."""

    def __init__(self, fetch: Callable[[K, V | None], Awaitable[V]], spawn: Spawn) -> None:
        self._fetch = fetch
        self._spawn = spawn
        self._entries: dict[K, _Entry[V]] = {}

    def peek(self, key: K) -> V | None:
        """The answer, if one is usable without waiting."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        age = time.monotonic() - entry.asked_at
        if age > FRESH:
            self._refresh(key, entry)
        return entry.value if age <= USABLE else None

    def latest(self, key: K) -> V | None:
        """The last answer, however old. If there is none, there may be one next time."""
        entry = self._entry(key)
        self.peek(key)
        return entry.value

    def is_awaited(self, key: K) -> bool:
        """Whether its first answer has yet to come."""
        entry = self._entries.get(key)
        return entry is not None and entry.value is None and entry.error is None

    def _entry(self, key: K) -> _Entry[V]:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[key] = _Entry()
        return entry

    async def get(self, key: K, max_age: float = USABLE) -> V:
        entry = self._entry(key)
        since = time.monotonic() - (0 if entry.value is None else max_age)  # A refusal is never reused.
        while entry.asked_at < since:
            await asyncio.shield(self._refresh(key, entry))
        if entry.value is None:
            assert entry.error is not None
            raise entry.error.with_traceback(None)
        self.peek(key)
        return entry.value

    def put(self, key: K, value: V) -> None:
        self._entries.pop(key, None)  # A fetch that is under way may bring an older answer.
        entry = self._entry(key)
        entry.value, entry.asked_at = value, time.monotonic()

    def doubt(self, key: K) -> None:
        """Have it fetched again, while the answer stays in use."""
        if (entry := self._entries.get(key)) is not None:
            self._refresh(key, entry)

    def forget_unused(self, seconds: float) -> None:
        limit = time.monotonic() - seconds
        for key in [key for key, each in self._entries.items() if each.asked_at < limit and not each.fetch]:
            del self._entries[key]

    def _refresh(self, key: K, entry: _Entry[V]) -> "asyncio.Task[None]":
        if entry.fetch is None:
            entry.fetch = self._spawn(self._run_fetch(key, entry))
        return entry.fetch

    async def _run_fetch(self, key: K, entry: _Entry[V]) -> None:
        try:
            if (pause := entry.asked_at + _SHORTEST_GAP - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            asked_at = time.monotonic()
            try:
                entry.value = await self._fetch(key, entry.value)
            except Refusal as refusal:
                entry.value, entry.error = None, refusal
            entry.asked_at = asked_at
        finally:
            entry.fetch = None
