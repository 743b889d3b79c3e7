"""Joins a socket to its connection, which is compiled and so cannot be an asyncio protocol itself."""

import asyncio
from typing import cast

from liftmq.net.listener import connection_limit, open_links
from liftmq.proxy.grpc.http2 import GrpcFront, Http2Connection


class Listener:
    def __init__(self, front: GrpcFront) -> None:
        self.front = front
        self.limit = connection_limit()

    def accept(self) -> asyncio.Protocol:
        return _Socket(self)


class _Socket(asyncio.Protocol):
    _connection: Http2Connection

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection = Http2Connection(self._listener.front, cast(asyncio.Transport, transport))
        open_links.add(self)
        if len(open_links) > self._listener.limit:
            self._connection.drop(f"there are already {self._listener.limit} connections")

    def data_received(self, data: bytes) -> None:
        self._connection.receive(data)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        open_links.discard(self)
        self._connection.note_lost()
