"""What a supervisor and its worker say to each other, over a socket pair that only those two hold."""

import asyncio
import pickle
import socket
from dataclasses import dataclass
from typing import Literal

from liftmq.config.settings import BrokerSettings

Subject = Literal["role", "readiness", "figures"]


@dataclass(frozen=True)
class Orders:
    """A worker's first message. The descriptors are those of sockets that it has inherited."""

    settings: BrokerSettings
    listening: list[int]  # Its own port and its VIP port.
    grpc: int | None  # Where the supervisor hands it gRPC connections.


@dataclass(frozen=True)
class Started:
    """The worker's answer to its orders, once its store is recovered or has been refused."""

    failure: str | None = None


@dataclass(frozen=True)
class Question:
    number: int
    subject: Subject
    login: tuple[str, str, str] = ("", "", "")  # For figures: the caller's address, key and secret.


@dataclass(frozen=True)
class Answer:
    number: int
    value: object = None
    refusal: tuple[int, str] | None = None  # Its status and remark.


class Control:
    """One end of the pair. Pickle is safe here, since both ends are this program, run by one user."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Control":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Orders | Started | Question | Answer) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> object:
        """None once the other end has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
