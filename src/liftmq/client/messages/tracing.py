"""OpenTelemetry's context, carried in message properties. It is never imported unless the program did."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def is_in_use() -> bool:
    return "opentelemetry.context" in sys.modules


def current_context() -> dict[str, str]:
    """The properties, such as `traceparent`, that tie a message to the span that is sending it."""
    carrier: dict[str, str] = {}
    if sys.modules["opentelemetry.context"].get_current():
        from opentelemetry import propagate

        propagate.inject(carrier)
    return carrier


@contextmanager
def processing(topic: str, message_id: str, properties: Mapping[str, str]) -> Iterator[None]:
    """A consumer span under the sender's, with the sender's baggage."""
    if not is_in_use():
        yield
        return
    from opentelemetry import context, propagate, trace

    attributes = {
        "messaging.system": "rocketmq",
        "messaging.operation.type": "process",
        "messaging.destination.name": topic,
        "messaging.message.id": message_id,
    }
    token = context.attach(propagate.extract(properties))
    try:
        with trace.get_tracer("liftmq").start_as_current_span(
            f"process {topic}", kind=trace.SpanKind.CONSUMER, attributes=attributes
        ):
            yield
    finally:
        context.detach(token)
