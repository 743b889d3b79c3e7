"""Small ways to wait, which the SDK's background tasks share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Final, TypeVar

T = TypeVar("T")

_REFRESH_EVERY_S: Final = 10.0


class Backoff:
    """Pauses that double from `first_s` to `longest_s`."""

    def __init__(self, first_s: float = 0.1, longest_s: float = 2.0) -> None:
        self._first_s = self._next_s = first_s
        self._longest_s = longest_s

    def next_s(self) -> float:
        pause_s, self._next_s = self._next_s, min(self._next_s * 2, self._longest_s)
        return pause_s

    def reset(self) -> None:
        self._next_s = self._first_s


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()


async def keep_refreshing(
    refresh: Callable[[], Awaitable[bool]], wanted: asyncio.Event, gap_s: float, is_complete: bool
) -> None:
    """Call `refresh` periodically and whenever `wanted` is set, with at least `gap_s` between calls.

    While it returns False, something is missing, and it is called again sooner.
    """
    backoff = Backoff(0.05, 1.0)
    while True:
        if is_complete:
            backoff.reset()
        await asyncio.sleep(gap_s)
        await wait_for_event(wanted, _REFRESH_EVERY_S if is_complete else backoff.next_s())
        is_complete = await refresh()


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Lets every call finish before it raises the first failure, so that none runs on unseen."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
