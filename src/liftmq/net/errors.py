"""What a call to a server can raise. Each class says what became of the request. The SDK exports them."""

from liftmq.errors import LiftmqError
from liftmq.protocol.errors import quoted


class ClientError(LiftmqError):
    """The base of the SDK's errors."""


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
