"""A redrive sends a dead letter back to its group's retry topic. Only that copy shows that it happened."""

from liftmq.protocol.message.record import Record


def is_redrive_of(dead: Record, retry: Record) -> bool:
    """`retry` has the same id. A sender may give two messages one id, so that alone is not enough."""
    is_same = retry.born_time_ms == dead.born_time_ms and retry.body == dead.body
    return is_same and retry.reconsume_times == 0 and retry.log_offset > dead.log_offset
