"""Holds a restarted broker to the ledger."""

from harness.inprocess.rig import bodies
from harness.servers.processes import wait_until
from harness.wire.link import succeeded
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.message.record import decode_records
from liftmq.protocol.remoting.command import Command
from tests.faults.processes.kill_load import (
    LONGEST_DELAY_MS,
    ORDERS,
    QUEUES,
    TIMED,
    TOPICS,
    TRANSACTED,
    body_of,
    end_request,
    number_in,
)


class Checker:
    def __init__(self, ledger):
        self._ledger = ledger
        self._checked = 0  # Messages before this number were sent before the last check.
        self._start_reading()

    def _start_reading(self):
        self._next = {(topic, queue): 0 for topic in TOPICS for queue in range(QUEUES)}
        self._seen = set()
        self._last_from = {}

    def after_restart(self, link):
        """Checks what is new since the last time, so that a round's cost does not grow with the store."""
        recent = list(self._ledger.sent.values())[self._checked :]
        self._checked += len(recent)
        self._resolve([sent for sent in recent if sent.topic == TRANSACTED and sent.receipt], link)
        self._find_by_key(self._read_on(link), link)
        self._require([sent for sent in recent if sent.topic != TIMED])
        for queue, allowed in self._ledger.offsets.items():
            committed = link.committed(ORDERS, "readers", queue)
            assert committed in allowed, f"queue {queue} is committed at {committed}, not one of {allowed}"
            allowed[:] = [committed]

    def at_the_end(self, link):
        """Once every timer is due, reads the whole store again."""
        # Timers fire in order, so one that is due later shows that no other is still to come.
        link.send("last", TIMER_DELAY_MS=LONGEST_DELAY_MS)
        wait_until(lambda: link.drain("last"))
        self._start_reading()
        self._find_by_key(self._read_on(link), link)
        self._require(self._ledger.sent.values())

    def _resolve(self, half_messages, link):
        """Repeat the outcomes that got no answer, decide what is open, and commit the rest in vain."""
        requests, allowed = [], []
        for sent in half_messages:
            if sent.is_outcome_acknowledged:
                requests.append(end_request(sent, SysFlag.COMMIT))
                allowed.append([Status.ILLEGAL_OPERATION])
            else:
                allowed.append(
                    [Status.SUCCESS, Status.ILLEGAL_OPERATION] if sent.outcome else [Status.SUCCESS]
                )
                sent.outcome = sent.outcome or SysFlag.COMMIT
                sent.is_outcome_acknowledged = True
                requests.append(end_request(sent, sent.outcome))
        for sent, reply, codes in zip(half_messages, link.ask_all(requests), allowed, strict=True):
            assert reply.code in codes, f"{reply} to the outcome of {sent}"

    def _read_on(self, link):
        found = []
        for topic, queue in self._next:
            while True:
                reply = link.pull(topic, self._next[topic, queue], queue, "checker", maxMsgNums=1024)
                if reply.code == Status.PULL_NOT_FOUND:
                    break
                for record in decode_records(succeeded(reply).body):
                    assert record.queue_offset == self._next[topic, queue], f"a gap in {topic} {queue}"
                    self._next[topic, queue] += 1
                    found.append(self._admit(record, topic, queue))
        return found

    def _admit(self, record, topic, queue):
        sent = self._ledger.sent[number_in(record.body)]
        place = (record.offset_id(), record.queue_offset)
        assert sent.number not in self._seen, f"twice: {sent}"
        assert (sent.topic, sent.queue, body_of(sent.number, sent.size)) == (topic, queue, record.body)
        assert sent.found_at in (None, place), f"moved to {place}: {sent}"
        self._seen.add(sent.number)
        sent.found_at = place
        if topic == ORDERS:
            assert sent.receipt in (None, place), f"not where its receipt says, but at {place}: {sent}"
            assert sent.number > self._last_from.get((sent.sender, queue), -1), f"out of order: {sent}"
            self._last_from[sent.sender, queue] = sent.number
        elif topic == TIMED:
            assert record.store_time_ms >= sent.due_ms, f"early: {sent}"
            assert not sent.is_outcome_acknowledged, f"recalled, yet delivered: {sent}"
        else:
            assert sent.outcome == SysFlag.COMMIT, f"not committed, yet delivered: {sent}"
        return sent

    def _require(self, sents):
        lost = [
            sent
            for sent in sents
            if (sent.found_at or (sent.receipt and sent.outcome != SysFlag.ROLLBACK))
            and sent.number not in self._seen
        ]
        assert not lost, f"{len(lost)} lost, such as {lost[0]}"

    def _find_by_key(self, sents, link):
        window = {"maxNum": "32", "beginTimestamp": "0", "endTimestamp": str(2**63 - 1)}
        requests = [
            Command(Request.QUERY_MESSAGE, {"topic": sent.topic, "key": f"key-{sent.number}"} | window)
            for sent in sents
        ]
        for sent, reply in zip(sents, link.ask_all(requests), strict=True):
            assert bodies(reply) == [body_of(sent.number, sent.size)], f"not found once by key: {sent}"
