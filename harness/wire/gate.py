"""A loopback TCP proxy that can hold up either direction, as a partition does."""

import asyncio
import contextlib

from liftmq.client.runner import Runner
from liftmq.protocol.message.hosts import split_address


class Gate:
    """What is held up arrives late, once the gate opens: TCP would have sent it again."""

    def __init__(self, target, host="127.0.0.1", port=0):
        self._target = split_address(target)
        self._inward, self._outward = asyncio.Event(), asyncio.Event()
        self._runner = Runner("gate")
        self.open()
        self._server = self._runner.call(asyncio.start_server(self._serve, host, port))
        self.address = f"{host}:{self._server.sockets[0].getsockname()[1]}"

    def open(self):
        self.shut(requests=False, replies=False)

    def shut(self, requests=True, replies=True):
        async def turn():
            for event, is_shut in ((self._inward, requests), (self._outward, replies)):
                event.clear() if is_shut else event.set()

        self._runner.call(turn())

    def close(self):
        async def stop():
            self._server.close()

        self._runner.call(stop())
        self._runner.stop()

    async def _serve(self, from_client, client):
        with contextlib.closing(client), contextlib.suppress(OSError, asyncio.CancelledError):
            await self._inward.wait()
            from_server, server = await asyncio.open_connection(*self._target)
            with contextlib.closing(server):
                await asyncio.gather(
                    self._pump(from_client, server, self._inward),
                    self._pump(from_server, client, self._outward),
                )

    async def _pump(self, source, sink, is_open):
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while True:
                data = await source.read(1 << 16)
                await is_open.wait()
                if not data:
                    return
                sink.write(data)
                await sink.drain()
