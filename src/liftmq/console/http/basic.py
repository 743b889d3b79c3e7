"""HTTP's Basic login, and the limit on wrong ones."""

import base64
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from aiohttp import web

from liftmq.console.http.gate import HttpError

MAX_FAILURES: Final = 20  # From one address, within a window.
WINDOW_S: Final = 60
_MAX_ADDRESSES: Final = 10_000

log = logging.getLogger(__name__)


def basic_login(request: web.Request) -> tuple[str, str] | None:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        name, _, secret = base64.b64decode(encoded, validate=True).decode().partition(":")
    except ValueError:
        raise HttpError(401, "the Authorization header is not a name and a password in Base64") from None
    return name, secret


class Attempts:
    """Counts wrong logins by address, and refuses an address that has had too many."""

    def __init__(self) -> None:
        self._window = 0
        self._failures: Counter[str] = Counter()

    @contextmanager
    def attempt(self, request: web.Request, is_known: bool) -> Iterator[None]:
        """An unknown login counts as wrong until it proves right, so that many at once gain nothing."""
        window, address = int(time.monotonic() // WINDOW_S), request.remote or ""
        if window != self._window or len(self._failures) > _MAX_ADDRESSES:
            self._window, self._failures = window, Counter()
        failures = self._failures
        if failures[address] >= MAX_FAILURES:
            raise HttpError(429, "too many wrong logins from this address: wait a minute")
        cost = 0 if is_known else 1
        failures[address] += cost
        try:
            yield
        except HttpError:
            cost = 0
            if not is_known:  # Only what counts towards the limit, or anybody could fill the log.
                log.warning("refused a login from %s", address)
            raise
        finally:
            failures[address] -= cost
