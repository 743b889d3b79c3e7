"""An event loop whose time is made up, and on it an etcd and links that delay, lose and cut off."""

import asyncio
import itertools

from liftmq.client.errors import NoReplyError, ServerError
from liftmq.protocol.codes import Status
from liftmq.protocol.remoting.command import ONE_WAY
from liftmq.replication.etcd import Entry, EtcdError


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Where another would wait, it moves the clock."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock
        self._selector.select = self._skip

    def time(self):
        return self._clock.monotonic_ms() / 1000

    def _skip(self, seconds):
        self._clock.advance(max(round(seconds * 1000), 1) if seconds else 0)
        return []


class EtcdState:
    def __init__(self, clock):
        self.keys = {}
        self._clock = clock
        self._leases = {}  # Their length and their end.
        self._numbers = itertools.count(1)

    def expire(self):
        for lease, (_, end) in list(self._leases.items()):
            if end <= self._clock.monotonic_ms():
                self.revoke(lease)

    def entries(self, prefix):
        return [entry for key, entry in sorted(self.keys.items()) if key.startswith(prefix)]

    def swap(self, key, revision, value, lease=0):
        if revision != (self.keys[key].mod_revision if key in self.keys else 0):
            return False
        if lease and lease not in self._leases:
            return EtcdError("no such lease")
        self.keys[key] = Entry(key, next(self._numbers), value, lease)
        return True

    def grant(self, seconds):
        lease = next(self._numbers)
        self._leases[lease] = seconds, 0
        self.renew(lease)
        return lease

    def renew(self, lease):
        if lease in self._leases:
            seconds = self._leases[lease][0]
            self._leases[lease] = seconds, self._clock.monotonic_ms() + 1000 * seconds
        return lease in self._leases

    def revoke(self, lease):
        self._leases.pop(lease, None)
        self.keys = {key: entry for key, entry in self.keys.items() if entry.lease != lease}


class SimulatedEtcd:
    """A node's client. A call that it has given up on may still take effect."""

    def __init__(self, state, node, random):
        self._state, self._node, self._random = state, node, random

    async def close(self):
        pass

    def __getattr__(self, name):
        return lambda *arguments: self._call(getattr(self._state, name), arguments)

    async def _call(self, operation, arguments):
        loop, node = asyncio.get_running_loop(), self._node
        answer = loop.create_future()

        def arrive():
            self._state.expire()
            result = operation(*arguments)
            if "from etcd" not in node.troubles and not answer.done():
                answer.set_result(result)

        await node.awake()
        if "to etcd" not in node.troubles:
            is_late = "slow etcd" in node.troubles and self._random.random() < 0.5
            loop.call_later(self._random.uniform(0, 6 if is_late else 0.01), arrive)
        try:
            async with asyncio.timeout(1):
                result = await answer
        except TimeoutError:
            result = EtcdError("no answer in time")
        await node.awake()
        if isinstance(result, EtcdError):
            raise result
        return result


class SimulatedChannel:
    """As TCP does, it keeps order, and holds data back while the way is cut."""

    def __init__(self, caller, server, random):
        self.address = server.address
        self._caller, self._server, self._random = caller, server, random
        self._client = server.rig.connect()
        self._awaited = {}
        self._last_reply = None
        self._outgoing = asyncio.Queue()
        self._is_closed = False
        self._carrying = asyncio.create_task(self._carry())
        server.channels.append(self)

    async def _travel(self, source, target):
        await asyncio.sleep(self._random.choice([0.001, 0.001, 0.004, 0.03]))
        while "link out" in source.troubles or "link in" in target.troubles or "pause" in target.troubles:
            await asyncio.sleep(0.25)

    async def _carry(self):
        while True:
            command, reply = await self._outgoing.get()
            await self._travel(self._caller, self._server)
            if command is None:
                break
            with self._server.turn():
                opaque = self._client.post(command)
                if reply is not None:
                    self._awaited[opaque] = reply
        self._server.channels.remove(self)
        with self._server.turn():
            self._client.close()

    def collect(self):
        for opaque in list(self._awaited):
            if (reply := self._client.reply_to(opaque)) is not None:
                future = self._awaited.pop(opaque)
                if not future.done():
                    future.set_result(reply)

    def reset(self):
        """The server has gone."""
        self._is_closed = True
        self._carrying.cancel()
        if self._last_reply is not None and not self._last_reply.done():
            self._last_reply.set_result(None)

    async def call(self, command, timeout):
        reply = None
        if not self._is_closed:
            future = self._last_reply = asyncio.get_running_loop().create_future()
            self._outgoing.put_nowait((command, future))
            try:
                async with asyncio.timeout(timeout):
                    reply = await future
                    await self._travel(self._server, self._caller)
            except TimeoutError:
                reply = None
        await self._caller.awake()
        if reply is None:
            raise NoReplyError(f"no reply from {self.address}")
        if reply.code != Status.SUCCESS:
            raise ServerError(self.address, reply.code, reply.remark)
        return reply

    def post(self, command):
        command.flag |= ONE_WAY
        self._outgoing.put_nowait((command, None))

    def abort(self):
        self._outgoing.put_nowait((None, None))
