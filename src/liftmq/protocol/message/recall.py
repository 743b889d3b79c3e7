"""The handle that a delayed send returns, and that recalls the message."""

import base64
from typing import NamedTuple

from liftmq.protocol.errors import MalformedError, quoted


class RecallHandle(NamedTuple):
    """Names a timer by its id and due time, which stay the same when retention rewrites it."""

    topic: str
    broker_name: str
    due_ms: int
    message_id: str

    def text(self) -> bytes:
        """The id comes last, so that the kernel can add each of a run's ids to one opening."""
        return f"v1 {self.topic} {self.broker_name} {self.due_ms} {self.message_id}".encode()

    def encode(self) -> str:
        return base64.urlsafe_b64encode(self.text()).decode()

    @classmethod
    def decode(cls, handle: str) -> "RecallHandle":
        try:
            version, topic, broker_name, due_ms, message_id = (
                base64.urlsafe_b64decode(handle).decode().split(" ", 4)
            )
            if version == "v1":
                return cls(topic, broker_name, int(due_ms), message_id)
        except ValueError:
            pass
        raise MalformedError(f"{quoted(handle)} is not a recall handle")
