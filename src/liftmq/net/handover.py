"""Passes accepted connections from one process to another, so that several can serve one port."""

import asyncio
import logging
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)


def handover_pair() -> tuple[socket.socket, socket.socket]:
    """The sending end and the receiving end. Each datagram carries one connection."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    for end in ends:
        end.setblocking(False)
    return ends


def hand_over(connection: socket.socket, sending: socket.socket) -> bool:
    """False if the receiver has gone, or is far behind. Either way the caller closes its own copy."""
    try:
        socket.send_fds(sending, [b"c"], [connection.fileno()])
    except OSError:
        return False
    return True


class Receiver:
    """Serves each connection that is handed over, until it is closed, as a listening server would."""

    def __init__(self, receiving: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._receiving = receiving
        self._protocol = protocol
        self._adopting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        receiving.setblocking(False)
        self._loop.add_reader(receiving.fileno(), self._receive)

    def close(self) -> None:
        self._loop.remove_reader(self._receiving.fileno())
        for task in self._adopting:
            task.cancel()

    def _receive(self) -> None:
        try:
            # With no descriptor to spare there is none here, and the kernel has closed the connection.
            descriptors = socket.recv_fds(self._receiving, 1, 1)[1]
        except OSError:
            return
        for descriptor in descriptors:
            self._adopting.add(task := asyncio.create_task(self._adopt(socket.socket(fileno=descriptor))))
            task.add_done_callback(self._adopting.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError as error:
            log.debug("a connection ended as it was handed over: %s", error)
            connection.close()
