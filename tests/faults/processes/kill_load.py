"""Load for a broker that is about to be killed, and a ledger of all that it was asked and answered."""

import collections
import itertools
import selectors
import time
from dataclasses import dataclass

from harness.inprocess.rig import batch_request, send_request
from harness.wire.link import Link, succeeded
from liftmq.protocol.codes import Request, SysFlag
from liftmq.protocol.message.hosts import parse_offset_message_id
from liftmq.protocol.remoting.command import Command

QUEUES = 3
# A plain or batched message goes to the first, a timer to the second and a transaction to the third.
TOPICS = ORDERS, TIMED, TRANSACTED = "orders", "timed", "transacted"
LONGEST_DELAY_MS = 1500
_IN_FLIGHT = 64


def now():
    return time.time_ns() // 1_000_000


def body_of(number, size):
    return (b"%d;" % number * (size // 2 + 1))[: max(size, 12)]


def number_in(body):
    return int(body.partition(b";")[0])


@dataclass(slots=True)
class Sent:
    number: int
    topic: str
    queue: int
    size: int
    sender: tuple  # The round and the connection.
    due_ms: int = 0
    receipt: tuple | None = None  # The offset id and the queue offset.
    outcome: int = 0  # What the producer decided: a commit or a rollback. A recall counts as a rollback.
    is_outcome_acknowledged: bool = False
    found_at: tuple | None = None


class Ledger:
    """Outlives each kill, so that the restarted broker can be held to it."""

    def __init__(self):
        self.sent = {}
        self.counts = collections.Counter()
        # What each queue's committed offset may be: the last one acknowledged, or any sent since.
        self.offsets = {queue: [None] for queue in range(QUEUES)}
        self.ends = collections.Counter()  # By queue, as far as sends have been acknowledged.
        self._numbers = itertools.count()

    def enter(self, topic, queue, size, sender):
        sent = Sent(next(self._numbers), topic, queue, size, sender)
        self.sent[sent.number] = sent
        return sent


def _properties(sent, **more):
    return {"UNIQ_KEY": f"ID{sent.number:030}", "KEYS": f"key-{sent.number}", "TAGS": "t"} | more


class Sender:
    """One pipelined connection."""

    def __init__(self, address, ledger, random, identity):
        self.link = Link(address)
        self._ledger = ledger
        self._random = random
        self._identity = identity
        self._out = []
        self._awaited = {}

    def _post(self, request, on_reply):
        self._out.append(self.link.frame(request))
        self._awaited[request.opaque] = on_reply

    def top_up(self):
        kinds = [self._plain, self._batch, self._timer, self._half]
        if self._identity[1] == 0:  # One committer, so that commits have an order.
            kinds.append(self._commit_offset)
        missing = max(_IN_FLIGHT - len(self._awaited), 0)
        for kind in self._random.choices(kinds, [12, 1, 3, 3, 1][: len(kinds)], k=missing):
            kind()
        self.link.socket.sendall(b"".join(self._out))
        self._out.clear()

    def take_replies(self):
        self.link.receive()
        replies, self.link.replies = self.link.replies, {}
        for opaque, reply in replies.items():
            self._awaited.pop(opaque)(reply)

    def _enter(self, topic, queue=None):
        random = self._random
        size = random.randrange(20_000) if random.random() < 0.01 else random.randrange(300)
        return self._ledger.enter(
            topic, random.randrange(QUEUES) if queue is None else queue, size, self._identity
        )

    def _send(self, sent, kind, then=lambda reply: None, **properties):
        def acknowledged(reply):
            sent.receipt = (succeeded(reply).fields["msgId"], int(reply.fields["queueOffset"]))
            self._ledger.counts[kind] += 1
            then(reply)

        body = body_of(sent.number, sent.size)
        self._post(send_request(sent.topic, body, sent.queue, _properties(sent, **properties)), acknowledged)

    def _plain(self):
        sent = self._enter(ORDERS)

        def note_end(reply):
            self._ledger.ends[sent.queue] = max(self._ledger.ends[sent.queue], sent.receipt[1] + 1)

        self._send(sent, "single sends", note_end)

    def _batch(self):
        queue = self._random.randrange(QUEUES)
        batch = [self._enter(ORDERS, queue) for _ in range(self._random.randrange(2, 9))]

        def acknowledged(reply):
            ids, first = succeeded(reply).fields["msgId"].split(","), int(reply.fields["queueOffset"])
            for position, (sent, offset_id) in enumerate(zip(batch, ids, strict=True)):
                sent.receipt = (offset_id, first + position)
            self._ledger.counts["batched messages"] += len(batch)

        entries = [(body_of(sent.number, sent.size), _properties(sent)) for sent in batch]
        self._post(batch_request(ORDERS, entries, queue), acknowledged)

    def _timer(self):
        sent = self._enter(TIMED)
        delay_ms = self._random.randrange(1, LONGEST_DELAY_MS)
        sent.due_ms = now() + delay_ms

        def maybe_recall(reply):
            if self._random.random() < 0.3 and delay_ms > LONGEST_DELAY_MS // 2:
                sent.outcome = SysFlag.ROLLBACK
                fields = {"topic": TIMED, "recallHandle": reply.fields["recallHandle"]}
                self._post(Command(Request.RECALL_MESSAGE, fields), self._outcome_taken(sent, "recalls"))

        self._send(sent, "timers", maybe_recall, TIMER_DELAY_MS=str(delay_ms))

    def _half(self):
        sent = self._enter(TRANSACTED)

        def maybe_end(reply):
            if self._random.random() < 0.9:
                sent.outcome = self._random.choice([SysFlag.COMMIT, SysFlag.COMMIT, SysFlag.ROLLBACK])
                kind = "commits" if sent.outcome == SysFlag.COMMIT else "rollbacks"
                self._post(end_request(sent, sent.outcome), self._outcome_taken(sent, kind))

        self._send(sent, "half messages", maybe_end, TRAN_MSG="true", PGROUP="producers")

    def _outcome_taken(self, sent, kind):
        def acknowledged(reply):
            if kind == "recalls" and "too late" in reply.remark:
                sent.outcome = 0
                return
            succeeded(reply)
            sent.is_outcome_acknowledged = True
            self._ledger.counts[kind] += 1

        return acknowledged

    def _commit_offset(self):
        queue = self._random.randrange(QUEUES)
        allowed = self._ledger.offsets[queue]
        offset = (allowed[-1] or 0) + 1
        if offset > self._ledger.ends[queue]:
            self._plain()
            return
        allowed.append(offset)

        def acknowledged(reply):
            succeeded(reply)
            del allowed[: allowed.index(offset)]
            self._ledger.counts["offset commits"] += 1

        fields = {"consumerGroup": "readers", "topic": ORDERS, "queueId": str(queue)}
        self._post(
            Command(Request.UPDATE_CONSUMER_OFFSET, fields | {"commitOffset": str(offset)}), acknowledged
        )


def end_request(sent, outcome):
    offset_id, queue_offset = sent.receipt
    fields = {
        "producerGroup": "producers",
        "commitLogOffset": str(parse_offset_message_id(offset_id)[1]),
        "tranStateTableOffset": str(queue_offset),
        "commitOrRollback": str(outcome),
    }
    return Command(Request.END_TRANSACTION, fields)


def load_until_killed(address, ledger, random, identities, under_way):
    """Calls `under_way` as replies come. Those that are read after the kill count too."""
    with selectors.DefaultSelector() as selector:
        senders = []
        try:
            for identity in identities:
                senders.append(Sender(address, ledger, random, identity))
                selector.register(senders[-1].link.socket, selectors.EVENT_READ, senders[-1])
                senders[-1].top_up()
            while True:
                ready = selector.select(30)
                assert ready, "the broker has stopped answering"
                for key, _ in ready:
                    key.data.take_replies()
                    key.data.top_up()
                under_way()
        except ConnectionError:
            for sender in senders:
                try:
                    while True:
                        sender.take_replies()
                except ConnectionError:
                    pass
        finally:
            for sender in senders:
                sender.link.close()
