"""The JSON bodies of Java's pop mode. Read and write them with `fastjson`."""

from typing import Literal

import msgspec

from liftmq.protocol.bodies.common import Body, MessageQueue

RequestMode = Literal["PULL", "POP"]


class AssignmentQuery(Body):
    topic: str
    consumer_group: str
    client_id: str
    strategy_name: str = "AVG"
    message_model: str = "CLUSTERING"


class Assignment(Body):
    message_queue: MessageQueue
    mode: RequestMode


class Assignments(Body, omit_defaults=True):
    """With no list, a client keeps what it has."""

    message_queue_assignments: list[Assignment] | None = None


class ModeSetting(Body):
    topic: str
    consumer_group: str
    mode: RequestMode = "PULL"


class AckRun(msgspec.Struct):
    group: str = msgspec.field(name="c")
    topic: str = msgspec.field(name="t")
    queue_id: int = msgspec.field(name="q")
    start: int = msgspec.field(name="so")
    pop_time: int = msgspec.field(name="pt")
    revive_queue: int = msgspec.field(name="rq")
    bits: bytes = msgspec.field(name="b")  # Little-endian, counted from `start`.


class AckBatch(Body):
    acks: list[AckRun]
