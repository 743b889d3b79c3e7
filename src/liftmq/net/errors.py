"""What a call to a server can raise. Each class says what became of the request. The SDK exports them."""

import ssl

from liftmq.errors import LiftmqError
from liftmq.protocol.errors import Reason, quoted
from liftmq.protocol.remoting.command import Command


class ClientError(LiftmqError):
    """The base of the SDK's errors."""

    # Two causes that the class does not tell apart, so that no caller has to read the text.
    refusal_reason: Reason | None = None  # Why a server refused, if it said.
    tls_error: ssl.SSLError | None = None  # Set if a TLS handshake failed.


class UsageError(ClientError, ValueError):
    """An argument is wrong, or the call makes no sense now. Nothing was sent."""


class UnreachableError(ClientError, ConnectionError):
    """The request never left this process, so it is safe to make again."""


class NoReplyError(ClientError, TimeoutError):
    """The request left, and then time ran out or the connection broke. It may have been carried out."""


class ServerError(ClientError):
    """A server answered with an error. `status` is RocketMQ's response code."""

    def __init__(self, address: str, status: int, remark: str) -> None:
        super().__init__(address, status, remark)
        self.address = address
        self.status = status
        self.remark = remark

    def __str__(self) -> str:
        remark = self.remark if self.remark.isprintable() else quoted(self.remark)
        return f"{self.address} answered: {remark or 'no reason given'} (code {self.status})"


def server_error(address: str, reply: Command) -> ServerError:
    """The error for a reply that refuses its request."""
    error = ServerError(address, reply.code, reply.remark)
    error.refusal_reason = reply.reason
    return error


def bad_reply(cause: object) -> ClientError:
    return ClientError(f"a server's reply makes no sense: {cause}")
