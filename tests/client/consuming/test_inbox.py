"""The inbox against a model: whatever the order of events, its position is the first unfinished offset."""

import asyncio
import time
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from liftmq.client.consuming.inbox import Inbox
from liftmq.client.messages.message import messages_of
from liftmq.client.namespace import Namespace
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.message.hosts import NO_HOST
from liftmq.protocol.message.record import Message, RecordWriter, encode_record

ACTIONS = ["put", "put", "take", "take", "ack", "send back", "rest", "wait", "seek", "shut", "drop"]


def pulled(offsets):
    writer = RecordWriter(NO_HOST, b"")
    records = [encode_record(writer, Message(b"x", b""), b"t", 0, offset, 0, 0) for offset in offsets]
    return messages_of(b"".join(records), "broker", Namespace())


async def play(steps, orderly):
    inbox = Inbox(8, orderly, lambda *_: None, 7200.0)
    buffer = inbox.hold(MessageQueue("broker", 0, "t"), False)
    inbox.move(buffer, 0)
    model = SimpleNamespace(unfinished=set(), end=0, out=[], stale=[], dropped=False)
    for action, number in steps:
        if action == "put" and buffer.is_open:
            # Every other offset is filtered out.
            offsets = range(model.end + 1, model.end + 2 * number, 2)
            model.unfinished.update(offsets)
            model.end += 2 * number
            inbox.put(buffer, pulled(offsets), model.end)
        elif action == "take":
            taken = inbox.take(number, None, time.monotonic())
            if taken and orderly:
                assert model.out == []
                assert [it.offset for it in taken] == sorted(model.unfinished)[: len(taken)]
            assert buffer.is_open or taken == []
            model.out += taken
            assert len(model.out) <= 8
        elif action in ("ack", "send back", "rest") and model.out:
            message = model.out.pop(number % len(model.out))
            if action == "rest":
                inbox.rest(buffer, message, 0)
            else:
                message.ack() if action == "ack" else inbox.finish(buffer, message)
                if message not in model.stale and not model.dropped:
                    model.unfinished.remove(message.offset)
        elif action == "wait":
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        elif action == "seek" and buffer.is_open:
            model.unfinished, model.end, model.stale = set(), number, list(model.out)
            inbox.move(buffer, number)
        elif action == "shut":
            inbox.shut(buffer)
        elif action == "drop":
            model.dropped = True
            inbox.drop(buffer)
        assert inbox.position(buffer) == min(model.unfinished, default=model.end)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 5)), min_size=10, max_size=40), st.booleans()
)
def test_the_position_is_the_first_unfinished_offset(steps, orderly):
    asyncio.run(play(steps, orderly))
