"""The JSON bodies of Java's pop mode. Read and write them with `fastjson`."""

from typing import Literal

import msgspec

from liftmq.protocol.bodies.common import Body, MessageQueue

RequestMode = Literal["PULL", "POP"]


class AssignmentQuery(Body):
    """A consumer asks which queues are its own."""

    topic: str
    consumer_group: str
    client_id: str
    strategy_name: str = "AVG"
    message_model: str = "CLUSTERING"


class Assignment(Body):
    """One queue to pull, or all of a broker's queues to pop."""

    message_queue: MessageQueue
    mode: RequestMode


class Assignments(Body, omit_defaults=True):
    """With no list, a client keeps what it has."""

    message_queue_assignments: list[Assignment] | None = None


class ModeSetting(Body):
    """An operator says whether a group pulls a topic or pops it."""

    topic: str
    consumer_group: str
    mode: RequestMode = "PULL"


class AckRun(msgspec.Struct):
    """Acks some of what one pop took from one queue."""

    group: str = msgspec.field(name="c")
    topic: str = msgspec.field(name="t")
    queue_id: int = msgspec.field(name="q")
    start: int = msgspec.field(name="so")
    pop_time_ms: int = msgspec.field(name="pt")
    revive_queue: int = msgspec.field(name="rq")
    bits: bytes = msgspec.field(name="b")  # A bit for each offset from `start` on, little-endian.


class AckBatch(Body):
    """The body of BATCH_ACK_MESSAGE."""

    acks: list[AckRun]
