"""A message as a consumer or a transaction checker gets it."""

from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from typing import Any, Final, NamedTuple

import msgspec
from mypy_extensions import mypyc_attr

from liftmq.client.errors import UsageError
from liftmq.client.messages import tracing
from liftmq.client.messages.compression import decompress
from liftmq.client.messages.reserved import RESERVED
from liftmq.client.namespace import Namespace
from liftmq.client.times import moment_of, seconds
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.codes import SysFlag
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record, decode_records
from liftmq.protocol.names import RETRY_PREFIX


@mypyc_attr(allow_interpreted_subclasses=True)
class AckTarget:
    """Whoever waits to hear what becomes of a message. This one stands for nobody."""

    def ack(self, message: "Message") -> None:
        raise UsageError("only a message from a consumer can be acknowledged")

    def fail(self, message: "Message", delay: float | None, for_good: bool) -> None:
        raise UsageError("only a message from a consumer can be retried or dead-lettered")

    def touch(self, message: "Message") -> None:
        pass


_NOBODY: Final = AckTarget()


# Untracked, so a backlog costs the collector nothing. The inbox breaks the cycles that it makes.
@mypyc_attr(acyclic=True)
class Message:
    """Its fields are decoded when they are first read. Any thread may settle it, once."""

    def __init__(self, record: Record, broker_name: str, namespace: Namespace) -> None:
        self.offset = record.queue_offset
        # How many times it has been delivered before and failed.
        self.retries = record.reconsume_times
        self._record = record
        self._broker_name = broker_name
        self._namespace = namespace
        self._body = None if record.sys_flag & SysFlag.COMPRESSED else record.body
        self._all: dict[str, str] | None = None
        # The rest is the consumer's bookkeeping.
        self._owner: AckTarget = _NOBODY
        self._settled = False
        self._overdue = False
        self._epoch = 0
        self._taken_at = 0.0
        self._taker: object = None

    @property
    def id(self) -> str:
        """The sender's id for it, which stays the same through retries and duplicates."""
        known = self._properties()
        return known.get(Property.UNIQ_KEY) or known.get(Property.ORIGIN_MESSAGE_ID) or self.offset_id

    @property
    def topic(self) -> str:
        """The topic that it was sent to, even when it comes again by way of the retry topic."""
        topic = self._record.topic
        if topic.startswith(RETRY_PREFIX):
            topic = self._properties().get(Property.RETRY_TOPIC, topic)
        return self._namespace.unwrap(topic)

    @property
    def body(self) -> bytes:
        # Unpacking here makes a damaged body fail in the handler, and so end in the dead-letter queue.
        body = self._body
        if body is None:
            body = self._body = decompress(self._record.body, self._record.sys_flag)
        return body

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self, shape: Any = Any) -> Any:
        """The body as JSON, checked against `shape`: a dataclass, TypedDict, msgspec Struct or the like."""
        return msgspec.json.decode(self.body, type=shape)

    @property
    def tag(self) -> str | None:
        return self._properties().get(Property.TAGS)

    @property
    def keys(self) -> list[str]:
        return [key for key in self._properties().get(Property.KEYS, "").split(" ") if key]

    @property
    def order_key(self) -> str | None:
        return self._properties().get(Property.SHARDING_KEY)

    @property
    def properties(self) -> dict[str, str]:
        """The application's properties, fit to pass to `send` again."""
        return {name: value for name, value in self._properties().items() if name not in RESERVED}

    @property
    def system_properties(self) -> dict[str, str]:
        return {name: value for name, value in self._properties().items() if name in RESERVED}

    @property
    def expects_reply(self) -> bool:
        return Property.REPLY_TO_CLIENT in self._properties()

    @property
    def queue(self) -> MessageQueue:
        return MessageQueue(self._broker_name, self._record.queue_id, self._record.topic)

    @property
    def offset_id(self) -> str:
        """The broker's id for this copy, which holds its address in the log."""
        return self._record.offset_id()

    @property
    def born_at(self) -> datetime:
        return moment_of(self._record.born_time_ms)

    @property
    def stored_at(self) -> datetime:
        return moment_of(self._record.store_time_ms)

    def ack(self) -> None:
        """It is done with, so the group's offset may pass it."""
        self._owner.ack(self)

    def retry(self, delay: float | timedelta | None = None) -> None:
        """Have it delivered again later, or dead-lettered if its retries are used up."""
        self._owner.fail(self, None if delay is None else seconds("delay", delay), False)

    def dead_letter(self) -> None:
        """Give up on it now, and move it to the group's dead-letter queue."""
        self._owner.fail(self, None, True)

    def touch(self) -> None:
        """Work on it goes on: begin its `ack_timeout` again."""
        self._owner.touch(self)

    def trace(self) -> AbstractContextManager[None]:
        """An OpenTelemetry span under the sender's. `run` opens one by itself."""
        return tracing.processing(self.topic, self.id, self.properties)

    def _properties(self) -> dict[str, str]:
        known = self._all
        if known is None:
            known = self._all = self._record.properties()
        return known

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, topic={self.topic!r}, tag={self.tag!r}, retries={self.retries})"


def messages_of(records: bytes, broker_name: str, namespace: Namespace) -> list[Message]:
    return [Message(record, broker_name, namespace) for record in decode_records(records)]


class Reply(NamedTuple):
    """The answer to a `request`."""

    body: bytes
    properties: dict[str, str]


def reply_of(body: bytes, properties: dict[str, str]) -> Reply:
    return Reply(body, {name: value for name, value in properties.items() if name not in RESERVED})
