"""Sends to the broker in this process. SDKs make a call for each message, so a turn's are stored together."""

import asyncio
import functools
from collections.abc import Callable
from typing import Final

from liftmq.broker.core.ack_policy import AckPolicy
from liftmq.broker.growth.router import Diverted
from liftmq.broker.metadata.topics import Topics
from liftmq.broker.produce.sending import Sending
from liftmq.kernel.drafts import Drafts
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.message.record import Message, add_draft
from liftmq.proxy.backend.links import OnSent, Stored, unknown_outcome

# A run is stored in one step, which these keep short.
_MAX_RUN: Final = 256
_MAX_RUN_BYTES: Final = 256 * 1024

OnDiverted = Callable[[str, int, list[Message], OnSent, Diverted], None]


class _Waiting:
    """A send of one ordinary message, in a run."""

    def __init__(self, queue_id: int, message: Message, on_sent: OnSent) -> None:
        self.asked_queue_id = queue_id
        self.queue_id = queue_id  # Once the broker has chosen, if it was left to.
        self.message = message
        self.on_sent = on_sent
        self.queue_offset = 0


class LocalSends:
    """Owns the run that is being gathered: ordinary sends to one topic, with no other send between them.

    Any other send ends the run first, so messages reach the log in the order in which they were given.
    Each send of a run is still stored or refused by itself.
    """

    def __init__(
        self, name: str, topics: Topics, sending: Sending, ack_policy: AckPolicy, on_diverted: OnDiverted
    ) -> None:
        self._name = name
        self._topics = topics
        self._sending = sending
        self._ack_policy = ack_policy
        self._on_diverted = on_diverted
        self._drafts = Drafts()
        self._run: list[_Waiting] = []
        self._run_topic = ""
        self._run_bytes = 0

    def send(self, topic: str, queue_id: int, messages: list[Message], on_sent: OnSent) -> None:
        message = messages[0]
        if len(messages) > 1 or message.property_index.has_directive:
            self._end_run()
            self._store(topic, queue_id, queue_id, messages, on_sent)
            return
        if topic != self._run_topic:
            self._end_run()
            self._run_topic = topic
        if len(self._run) == 0:
            asyncio.get_running_loop().call_soon(self._end_run)
        self._run.append(_Waiting(queue_id, message, on_sent))
        self._run_bytes += len(message.body) + len(message.property_index.data)
        if len(self._run) >= _MAX_RUN or self._run_bytes >= _MAX_RUN_BYTES:
            self._end_run()

    def resend(self, topic: str, queue_id: int, messages: list[Message], on_sent: OnSent) -> None:
        """For a send that a growth has kept waiting. It came before the run, so it goes ahead of it."""
        self._store(topic, queue_id, queue_id, messages, on_sent)

    def _end_run(self) -> None:
        run, topic = self._run, self._run_topic
        if len(run) == 0:
            return
        self._run, self._run_bytes = [], 0
        try:
            if len(run) > 1 and self._store_together(topic, run):
                return
        except Exception as error:  # Some may be stored, so none is tried again.
            for each in run:
                each.on_sent(error)
            return
        for each in run:
            try:
                self._store(topic, each.asked_queue_id, each.queue_id, [each.message], each.on_sent)
            except Exception as error:
                each.on_sent(error)

    def _store_together(self, name: str, run: list[_Waiting]) -> bool:
        """False, with nothing stored, if they must be judged one by one."""
        drafts = self._drafts
        drafts.clear()
        ends: dict[int, int] = {}  # By queue id.
        try:
            topic = self._topics.get(name)
            for each in run:
                queue = topic.next_queue() if each.queue_id < 0 else topic.queue(each.queue_id)
                each.queue_id = queue.queue_id
                each.queue_offset = ends.get(queue.queue_id, queue.end)
                ends[queue.queue_id] = each.queue_offset + 1
                add_draft(drafts, each.message, queue.queue_id)
        except Refusal:
            return False
        if not self._sending.send_run(topic, drafts):
            return False
        log_offsets: list[int] = drafts.log_offsets()
        outcomes: list[tuple[OnSent, Stored]] = [
            (each.on_sent, (self._name, each.queue_offset, log_offsets[index], None))
            for index, each in enumerate(run)
        ]
        self._ack_policy.when_decided(functools.partial(_end_sends, outcomes), True, len(run))
        return True

    def _store(
        self, topic: str, asked_queue_id: int, queue_id: int, messages: list[Message], on_sent: OnSent
    ) -> None:
        try:
            if len(messages) == 1:
                put = self._sending.send(self._topics.get(topic), queue_id, messages[0])
            else:
                put = self._sending.send_batch(self._topics.get(topic), queue_id, messages)
        except Diverted as diverted:
            self._on_diverted(topic, asked_queue_id, messages, on_sent, diverted)
            return
        stored: Stored = (self._name, put.queue_offset, put.log_offset, put.recall_handle)
        self._ack_policy.when_decided(functools.partial(_end_sends, [(on_sent, stored)]), True)


def _end_sends(outcomes: list[tuple[OnSent, Stored]], status: int, remark: str) -> None:
    for on_sent, stored in outcomes:
        if status == Status.SUCCESS:
            on_sent(stored)
        else:
            on_sent(unknown_outcome(status, remark))
