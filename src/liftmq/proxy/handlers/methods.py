"""Two ways to serve a call that has one request: parse it, authenticate it, and run its handler."""

from collections.abc import Awaitable, Callable
from typing import Any

from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import Client, Clients
from liftmq.proxy.codec.failures import fail
from liftmq.proxy.grpc.call import Call

_AsyncHandler = Callable[[Call, Client, Any], Awaitable[Any]]


class Plain:
    """With no task, for the calls that come with every message. `handler` parses, then raises or answers."""

    def __init__(self, clients: Clients, handler: Callable[[Call, Client, bytes], None]) -> None:
        self._clients = clients
        self._handler = handler

    def __call__(self, call: Call, data: bytes) -> None:
        if call.begin_work(len(data)):
            try:
                self._handler(call, self._clients.caller(call), data)
            except Exception as error:
                fail(call, error)


class Awaited:
    """In a task. What `handler` returns is the reply, or its last part."""

    def __init__(self, clients: Clients, spawn: Spawn, args: Any, handler: _AsyncHandler) -> None:
        """`args` is the request's class in `wire`."""
        self._clients = clients
        self._spawn = spawn
        self._parse = args.FromString
        self._handler = handler

    def __call__(self, call: Call, data: bytes) -> None:
        if call.begin_work(len(data)):
            self._spawn(self._serve(call, data))

    async def _serve(self, call: Call, data: bytes) -> None:
        args = None
        try:
            await call.pacer.wait_for_time()
            args = self._parse(data)
            reply = await self._handler(call, self._clients.caller(call), args)
            call.answer(reply.SerializeToString())
        except Exception as error:
            fail(call, error, args)
