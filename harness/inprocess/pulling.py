"""A push consumer of one queue on a rig, which does what Java's client does with each reply."""

from harness.inprocess.rig import pull_request
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.message.record import decode_records
from liftmq.protocol.remoting.command import ONE_WAY, Command


def fill(rig, count, label="old", topic="orders"):
    """Sends numbered messages, and returns their bodies."""
    bodies = [f"{label}-{number}".encode() for number in range(count)]
    for body in bodies:
        rig.client.send(topic, body)
    return bodies


def make_again(rig, topic="orders"):
    rig.broker.topics.delete(topic)
    rig.create_topic(topic)


def reset(rig, offset, group="readers", topic="orders"):
    reply = rig.client.call(
        Request.INVOKE_BROKER_TO_RESET_OFFSET, group=group, topic=topic, timestamp=0, queueId=0, offset=offset
    )
    assert reply.code == Status.SUCCESS, reply


class Member:
    """With a `generation` it speaks as liftmq's SDK does."""

    def __init__(self, rig, name="one", generation=None, broadcast=False):
        self.name, self.generation, self.broadcast = name, generation, broadcast
        self.buffer = []
        self.connect(rig)
        reply = self.client.call(Request.QUERY_CONSUMER_OFFSET, **self._fields())
        self.offset = int(reply.fields["offset"])

    def connect(self, rig):
        """It keeps its position, and does not ask for it again."""
        self.client = rig.connect()
        model = "BROADCASTING" if self.broadcast else "CLUSTERING"
        self.client.heartbeat(self.name, "readers", {"orders": "*"}, message_model=model)
        for member in rig.broker.clients.consumers["readers"].values():
            if member.client_id == self.name and self.generation is None:
                member.language = "JAVA"  # The rig's requests say PYTHON, which is told of a reset at once.

    def _fields(self):
        return {"consumerGroup": "readers", "topic": "orders", "queueId": "0", **self._generation()}

    def _generation(self):
        return {} if self.generation is None else {"generation": self.generation}

    @property
    def unfinished(self):
        return self.buffer[0].queue_offset if self.buffer else self.offset

    def request(self, hold_ms=0):
        commit = {"commitOffset": self.unfinished} if self.unfinished and not self.broadcast else {}
        request = pull_request(
            "orders", self.offset, expression=None, hold_ms=hold_ms, **commit, **self._generation()
        )
        if self.generation is not None:
            request.fields["commitOffset"] = str(self.unfinished)
        return request

    def take(self, reply):
        if reply.code == Status.PULL_OFFSET_MOVED:
            self.buffer.clear()
        self.generation = reply.fields.get("generation", self.generation)
        self.buffer += decode_records(reply.body)
        self.offset = int(reply.fields["nextBeginOffset"])
        return reply.code

    def fetch(self):
        """To the queue's end, finishing nothing."""
        for _ in range(50):
            if self.take(self.client.ask(self.request())) == Status.PULL_NOT_FOUND:
                return
        raise AssertionError("the broker keeps moving the consumer")

    def finish(self, count=None):
        count = len(self.buffer) if count is None else count
        finished, self.buffer = self.buffer[:count], self.buffer[count:]
        return [record.body for record in finished]

    def consume(self):
        self.fetch()
        finished = self.finish()
        self.fetch()
        return finished

    def commit(self, one_way=True):
        fields = self._fields() | {"commitOffset": str(self.unfinished)}
        return self.client.ask(
            Command(Request.UPDATE_CONSUMER_OFFSET, fields, flag=ONE_WAY if one_way else 0)
        )
