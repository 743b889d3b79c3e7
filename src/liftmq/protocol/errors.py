"""What can go wrong with a request or with bytes."""

from liftmq.errors import LiftmqError


class Refusal(LiftmqError):
    """A request was not carried out. `status` and the text go back to the client."""

    def __init__(self, status: int, remark: str) -> None:
        super().__init__(remark)
        self.status = status
        self.remark = remark


class Unfinished(Refusal):
    """A request needs more time than one turn has. It has changed nothing, and asking again goes on."""


class MalformedError(LiftmqError):
    """Bytes do not follow their format."""


def quoted(text: str) -> str:
    """Someone else's text, made short and harmless for a remark or a log line."""
    return repr(text) if len(text) <= 160 else repr(text[:160]) + "..."
