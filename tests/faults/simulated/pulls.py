"""Consumers that pull and keep a position. Each knows only what the broker has told it."""

import re
from dataclasses import dataclass, field

from harness.inprocess.rig import pull_request
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import ConsumerData, LockRequest, LockResult, MessageQueue, Subscription
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.message.record import decode_records
from liftmq.protocol.remoting.command import ONE_WAY, Command
from tests.faults.simulated.observer import QUEUES
from tests.faults.simulated.server import heartbeat_request

_HEARTBEAT_MS = 30_000
_LOCK_RENEWAL_MS = 20_000
_BUFFER = 3


@dataclass(eq=False)
class Position:
    """A member's hold on one queue. Replies that arrive after it has been let go are ignored."""

    queue_id: int
    next: int | None = None  # None until the broker has said where to start.
    finished: int = -1  # What it commits.
    buffer: dict = field(default_factory=dict)  # By offset: the record, and when it arrived.
    is_asking: bool = False
    moving_to: int | None = None
    generation: str = "0"
    # For the checker: the topic generation that it really last read, and whether a crash left no trace of it.
    true_generation: str | None = None
    is_forgotten: bool = False


class PushConsumer:
    """As Java's: commits ride on pulls or go one-way, and the position outlasts the connection."""

    language = "JAVA"
    is_orderly = False
    has_generation = False

    def __init__(self, group):
        self.group, self.random, self.clock = group, group.random, group.simulation.clock
        self.session = group.simulation.new_session()
        self.heeds_notices = self.random.random() < 0.7
        self.client_id = group.new_client_id()
        self.positions = {}
        self.heartbeat_at_ms = 0

    def post(self, request, then=None):
        request.language = self.language
        return self.session.post(request, then)

    def restart(self):
        self.session.close()
        self.positions.clear()

    def connect(self):
        is_new = self.session.open()
        if is_new:
            for position in self.positions.values():
                position.is_asking = False
            self.heartbeat_at_ms = -_HEARTBEAT_MS
            if self.random.random() < 0.3:  # Heartbeats have a timer of their own.
                return
        if self.clock.elapsed_ms() - self.heartbeat_at_ms >= _HEARTBEAT_MS:
            self.heartbeat_at_ms = self.clock.elapsed_ms()
            subscription = Subscription(self.group.topic, self.group.expression, sub_version=1)
            data = ConsumerData(self.group.name, subscription_data_set=[subscription])
            self.post(heartbeat_request(self.client_id, consumer=data))
        for notice in self.session.client.requests(Request.RESET_CONSUMER_CLIENT_OFFSET):
            for queue_id, offset in re.findall(rb'"queueId":(\d+)[^}]*}:(\d+)', notice.body):
                if self.heeds_notices and (position := self.positions.get(int(queue_id))):
                    self.group.count("notices of a reset")
                    self.noticed(position, int(offset))

    def take_queues(self):
        for queue_id in range(QUEUES):
            self.positions.setdefault(queue_id, Position(queue_id))

    def may_read(self, position):
        return True

    def fetch(self):
        self.connect()
        self.take_queues()
        for position in list(self.positions.values()):
            if position.moving_to is not None:
                position.finished = position.moving_to
                self.send_commit(position)
                position = self.positions[position.queue_id] = Position(position.queue_id)
            if position.is_asking or not self.may_read(position) or len(position.buffer) >= _BUFFER:
                continue
            position.is_asking = True
            if position.next is None:
                self.ask(position, self.about(Request.QUERY_CONSUMER_OFFSET, position), self.told_where)
            else:
                self.ask(position, self.pull_request(position), self.pulled)

    def about(self, code, position, **fields):
        fields |= {"consumerGroup": self.group.name, "topic": self.group.topic, "queueId": position.queue_id}
        return Command(code, {name: str(value) for name, value in fields.items()})

    def ask(self, position, request, then):
        def answered(attempt):
            position.is_asking = False
            if self.positions.get(position.queue_id) is position and position.moving_to is None:
                then(position, attempt)

        self.post(request, answered)

    def told_where(self, position, attempt):
        if attempt.reply.code == Status.SUCCESS:
            position.next = position.finished = int(attempt.reply.fields["offset"])
        elif attempt.reply.code == Status.QUERY_NOT_FOUND:
            position.next = 0

    def pull_request(self, position, expression=None, **fields):
        if position.finished > 0:
            fields.setdefault("commitOffset", position.finished)
        fields |= {"maxMsgNums": self.random.choice([1, 3, 32]), "subVersion": 1}
        group = self.group
        return pull_request(
            group.topic, position.next, position.queue_id, group.name, expression, 15_000, **fields
        )

    def pulled(self, position, attempt):
        reply = attempt.reply
        if reply.code == Status.PULL_OFFSET_MOVED:
            self.group.count("positions moved")
            self.move(position, int(reply.fields["nextBeginOffset"]))
        elif reply.code in (Status.SUCCESS, Status.PULL_NOT_FOUND, Status.PULL_RETRY_IMMEDIATELY):
            position.next = int(reply.fields["nextBeginOffset"])
            position.true_generation, position.is_forgotten = self.group.generation(), False
            position.generation = reply.fields.get("generation", position.generation)
            for record in decode_records(reply.body):
                self.group.check_fetched(record, attempt, position)
                position.buffer[record.queue_offset] = record, attempt.answered_at
            if not position.buffer:
                position.finished = max(position.finished, position.next)

    def move(self, position, offset):
        """It drops what it has fetched, and some seconds later commits the offset and asks afresh."""
        position.buffer.clear()
        position.moving_to = offset

    def noticed(self, position, offset):
        self.move(position, offset)

    def handle(self, count):
        for position in filter(self.may_read, self.positions.values()):
            for _ in range(min(count, len(position.buffer))):
                offset = (
                    min(position.buffer) if self.is_orderly else self.random.choice(list(position.buffer))
                )
                self.group.finished(*position.buffer.pop(offset))
                position.finished = max(position.finished, min(position.buffer, default=position.next))

    def commit(self):
        self.connect()
        for position in list(self.positions.values()):
            if position.finished >= 0:
                self.send_commit(position)

    def send_commit(self, position):
        request = self.about(Request.UPDATE_CONSUMER_OFFSET, position, commitOffset=position.finished)
        request.flag |= ONE_WAY
        self.post(request)


class OrderlyConsumer(PushConsumer):
    """As Java's with an orderly listener: it reads a queue only while it trusts its lock."""

    is_orderly = True

    def __init__(self, group):
        super().__init__(group)
        self.locked_at_ms = {}

    def restart(self):
        super().restart()
        self.locked_at_ms.clear()
        self.client_id = self.group.new_client_id()

    def may_read(self, position):
        locked_at_ms = self.locked_at_ms.get(position.queue_id)
        return locked_at_ms is not None and self.clock.elapsed_ms() - locked_at_ms < _LOCK_RENEWAL_MS

    def take_queues(self):
        def answered(attempt):
            if attempt.reply.code == Status.SUCCESS:
                for queue in fastjson.decode(attempt.reply.body, LockResult).granted:
                    self.group.check_locked(self, queue.queue_id, generation, attempt, asked_at_ms)
                    self.locked_at_ms[queue.queue_id] = asked_at_ms
                    self.positions.setdefault(queue.queue_id, Position(queue.queue_id))

        asked_at_ms, generation = self.clock.elapsed_ms(), self.group.generation()
        wanted = [each for each in range(QUEUES) if not self.may_read(Position(each))]
        if wanted:
            queues = [MessageQueue("broker-a", each, self.group.topic) for each in wanted]
            body = fastjson.encode(LockRequest(self.group.name, self.client_id, queues))
            self.post(Command(Request.LOCK_BATCH_MQ, {}, body), answered)

    def let_go(self, queue_id):
        self.positions.pop(queue_id, None)
        self.locked_at_ms.pop(queue_id, None)


class SdkConsumer(PushConsumer):
    """As liftmq's own: every position comes with its generation, and commits wait for their answers."""

    language = "PYTHON"
    has_generation = True

    def pull_request(self, position):
        fields = {"generation": position.generation, "commitOffset": max(position.finished, 0)}
        return super().pull_request(position, self.group.expression, **fields)

    def pulled(self, position, attempt):
        """A position that is moved keeps its generation, unless the reply names another or says "0"."""
        super().pulled(position, attempt)
        if attempt.reply.code == Status.PULL_OFFSET_MOVED:
            moved = self.positions[position.queue_id]
            moved.generation = attempt.reply.fields.get("generation", position.generation)

    def move(self, position, offset):
        self.positions[position.queue_id] = Position(position.queue_id, offset, offset)

    def noticed(self, position, offset):
        self.positions[position.queue_id] = Position(position.queue_id)

    def send_commit(self, position):
        def answered(attempt):
            is_held = self.positions.get(position.queue_id) is position
            if is_held and attempt.reply.code == Status.PULL_OFFSET_MOVED:
                self.move(position, int(attempt.reply.fields["nextBeginOffset"]))

        fields = {"commitOffset": position.finished, "generation": position.generation}
        self.post(self.about(Request.UPDATE_CONSUMER_OFFSET, position, **fields), answered)
