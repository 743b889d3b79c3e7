"""A consumer that pops, for the rig."""

import shutil
from typing import NamedTuple

from harness.inprocess.rig import batch_request
from liftmq.protocol.codes import Status
from liftmq.protocol.extensions import pop
from liftmq.protocol.extensions.pop import AckRequest, PopRequest, PopResult, ReceiptHandle
from liftmq.protocol.message.record import Record

INVISIBLE_MS = 30_000


class Popped(NamedTuple):
    """An in-flight message, as its consumer has it."""

    body: bytes
    attempt: int
    receipt: ReceiptHandle
    record: Record


def popped_in(reply):
    assert reply.code == Status.SUCCESS, reply
    received = pop.decode(reply.body, PopResult)
    found = []
    for queue_id, offset, attempt, data in received.deliveries:
        record = Record(data)
        found.append(Popped(record.body, attempt, ReceiptHandle(queue_id, offset, received.pop_id), record))
    return found


def bodies(messages):
    return [each.body for each in messages]


def attempts(messages):
    return [(each.body, each.attempt) for each in messages]


class Popper:
    """One group on one topic. `defaults` are fields of each `PopRequest`."""

    def __init__(self, rig, topic="orders", group="readers", **defaults):
        self.rig, self.topic, self.group = rig, topic, group
        self._defaults = {"invisible_ms": INVISIBLE_MS, "start": pop.EARLIEST} | defaults

    def request(self, max_count=32, **options):
        return pop.pop_command(PopRequest(self.group, self.topic, max_count, **(self._defaults | options)))

    def receive(self, max_count=32, **options):
        return popped_in(self.rig.client.ask(self.request(max_count, **options)))

    def hold(self, max_count=32, wait_ms=20_000, **options):
        """Starts a receive that has to wait. The result gives its reply, or None while there is none."""
        client = self.rig.connect()
        opaque = client.post(self.request(max_count, wait_ms=wait_ms, **options))
        self.rig.settle()
        assert client.reply_to(opaque) is None
        return lambda: client.reply_to(opaque)

    def ack_request(self, action, messages, delay_ms=0, **options):
        receipts = [each.receipt if isinstance(each, Popped) else each for each in messages]
        return pop.ack_command(AckRequest(self.group, self.topic, action, receipts, delay_ms, **options))

    def act(self, action, *messages, **options):
        reply = self.rig.client.ask(self.ack_request(action, messages, **options))
        assert reply.code == Status.SUCCESS, reply
        return pop.decode(reply.body, list[bool])

    def ack(self, *messages):
        assert all(self.act("ack", *messages))

    def drain(self, **options):
        """Receives and acknowledges until nothing comes."""
        found = []
        while messages := self.receive(**options):
            self.ack(*messages)
            found += messages
        return found


def fill(rig, count, queues=(0,), topic="orders", **properties):
    """Sends `count` messages to each queue, in batches."""
    entry = (b"x", {name: str(value) for name, value in properties.items()})
    for queue in queues:
        for sent in range(0, count, 100):
            reply = rig.client.ask(batch_request(topic, [entry] * min(count - sent, 100), queue))
            assert reply.code == Status.SUCCESS, reply


def step_calendar(rig, step_ms):
    """As an operator or NTP would: no time passes."""
    rig.clock._start += step_ms


def lose_snapshots(rig):
    rig.kill()
    shutil.rmtree(rig.settings.store_path_root_dir / "liftmq" / "snapshots")
    rig.start()


def restart_after_rewriting(rig):
    rig.broker.state.rewrite_state()
    rig.settle()
    lose_snapshots(rig)


RESTARTS = {
    "kill": lambda rig: rig.restart("kill"),
    "stop": lambda rig: rig.restart("stop"),
    "no snapshot": lose_snapshots,
    "rewritten": restart_after_rewriting,
}
