"""The property names that belong to RocketMQ. Every other name is the application's, on every front."""

from typing import Final

from liftmq.protocol.message.properties import Property

_APACHE_ONLY: Final = (
    *("MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", "RECONSUME_TIME", "MAX_RECONSUME_TIMES"),
    *("TIMER_ENQUEUE_MS", "TIMER_DEQUEUE_MS", "TIMER_ROLL_TIMES", "TIMER_DEL_UNIQKEY", "1ST_POP_TIME"),
    *("TRAN_PREPARED_QUEUE_OFFSET", "PUSH_REPLY_TIME", "ARRIVE_TIME", "BORN_TIMESTAMP", "ORIGIN_GROUP"),
)

# A sender may not use these as names of its own, and a receiver does not find them among the sender's.
RESERVED: Final = frozenset(value for name, value in vars(Property).items() if name.isupper()).union(
    _APACHE_ONLY
)

# gRPC has a field for each of these. A Remoting sender sets the property itself, which takes the same effect.
SET_BY_NAME: Final = frozenset((Property.ONS_DELIVER_AT, Property.ONS_IMMUNITY, Property.TRACE_CONTEXT))
