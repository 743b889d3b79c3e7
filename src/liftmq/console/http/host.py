"""An HTTP server on a thread and a loop of its own, which loads nothing until somebody connects."""

import asyncio
import logging
import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

import uvloop

from liftmq.store.io.descriptors import descriptor_shares

if TYPE_CHECKING:
    from aiohttp import web

MAX_CONNECTIONS: Final = 512

log = logging.getLogger(__name__)


def _is_own_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP, which anybody can send, with a traceback that quotes its headers."""
    from aiohttp import http, web

    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, http.HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger(f"{__name__}.http")
_http_log.addFilter(_is_own_fault)


class Host:
    """Owns a listening socket and the thread that serves it.

    `make_app` is called on that thread at the first connection, so it is the place for slow imports.
    """

    def __init__(
        self,
        listening: socket.socket,
        make_app: "Callable[[], web.Application]",
        tls: ssl.SSLContext | None = None,
    ) -> None:
        ip, self.port = listening.getsockname()[:2]
        self.url = f"http{'s' if tls else ''}://{f'[{ip}]' if ':' in ip else ip}:{self.port}"
        self._listening = listening
        self._make_app = make_app
        self._tls = tls
        self._stopping, self._stop = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="liftmq-http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        self._stop.shutdown(socket.SHUT_WR)  # Closing would not do, while a forked child has it open.
        while self._thread.is_alive():  # It may need the caller's loop, to unregister from a broker.
            await asyncio.sleep(0.002)
        for each in (self._stop, self._stopping, self._listening):
            each.close()

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for each in (self._listening, self._stopping):
                selector.register(each, selectors.EVENT_READ)
            if any(key.fileobj is self._stopping for key, _ in selector.select()):
                return
        try:
            uvloop.run(self._serve())
        except Exception:
            log.exception("the server at %s has failed", self.url)
            self._listening.close()

    async def _serve(self) -> None:
        from aiohttp import web

        runner = web.AppRunner(
            self._make_app(), access_log=None, logger=_http_log, shutdown_timeout=1, keepalive_timeout=75
        )
        await runner.setup()
        server, loop = runner.server, asyncio.get_running_loop()
        assert server is not None
        share = descriptor_shares().http_connections

        def accept() -> asyncio.Protocol:
            connections = [each for each in server.connections if each.transport is not None]
            # Close the oldest, so that idle connections lock nobody out.
            if len(connections) >= min(MAX_CONNECTIONS, share):
                connections[0].force_close()
            return server()

        try:
            listener = await loop.create_server(accept, sock=self._listening.dup(), ssl=self._tls)
            self._stopping.setblocking(False)
            await loop.sock_recv(self._stopping, 1)
            listener.close()
        finally:
            await runner.cleanup()
