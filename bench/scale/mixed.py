"""A light, steady load of every kind of message, while retention removes the log behind it."""

import itertools
import statistics
import time
from collections import Counter

from harness.inprocess.popping import popped_in
from harness.inprocess.rig import batch_request, send_request
from harness.wire.link import Link, succeeded
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.extensions import pop
from liftmq.protocol.message.record import decode_records

from .. import machine
from ..model import BenchError
from . import tools

_STEPS_PER_SECOND = 10
_QUEUES = 4
_PARTS = 5
# Small files that expire at once, so that minutes see as many come and go as days would.
_SETTINGS = {
    "mappedFileSizeCommitLog": 32 << 20,
    "mappedFileSizeConsumeQueue": 200_000,
    "maxHashSlotNum": 50_000,
    "maxIndexNum": 200_000,
    "fileReservedTime": 0,
    "deleteWhen": ";".join(f"{hour:02}" for hour in range(24)),
    "cleanResourceInterval": 2000,
}


class _Load:
    def __init__(self, address, link):
        self.counts = Counter()
        self._address = address
        self._link = link
        self._ids = (f"{number:032X}" for number in itertools.count())
        self._offsets = Counter()
        for topic in ("pulled", "popped"):
            link.create_topic(topic, _QUEUES)

    def step(self, number):
        queue = number % _QUEUES
        self._send(queue, f"order-{number}")
        if not self._link.by_key("pulled", f"order-{number}"):
            self.counts["expired"] += 1
        with Link(self._address) as link:  # Consumers come and go.
            link.heartbeat(f"client-{number}", "readers", {"pulled": "*"})
            for each in range(_QUEUES):
                self._pull(link, each)
            self._pop(link)

    def _send(self, queue, key):
        def properties(**more):
            return {"UNIQ_KEY": next(self._ids), "TAGS": "a"} | more

        due = str(int(time.time() * 1000) + 30_000)  # Retention has to rewrite these.
        requests = [
            batch_request("pulled", [(b"x" * 128, properties()) for _ in range(400)], queue),
            *(send_request("popped", b"x" * 1024, queue, properties()) for _ in range(40)),
            *(send_request("pulled", b"timer", queue, properties(TIMER_DELIVER_MS=due)) for _ in range(20)),
            send_request("pulled", b"keyed", queue, properties(KEYS=key)),
        ]
        for reply in self._link.ask_all(requests):
            succeeded(reply)
        for outcome in (SysFlag.COMMIT, SysFlag.ROLLBACK):
            succeeded(self._link.end_transaction(self._link.prepare("pulled", **properties()), outcome))
        self.counts["sent"] += 400 + len(requests) - 1 + 2

    def _pull(self, link, queue):
        while True:
            offset = self._offsets[queue]
            reply = link.pull("pulled", offset, queue, commitOffset=offset)
            if reply.code == Status.PULL_NOT_FOUND:
                return
            self._offsets[queue] = int(reply.fields["nextBeginOffset"])
            if reply.code == Status.PULL_OFFSET_MOVED:
                self.counts["expired"] += self._offsets[queue] - offset
            else:
                self.counts["consumed"] += len(decode_records(succeeded(reply).body))

    def _pop(self, link):
        """One of each receive fails, and comes back."""
        ask = pop.PopRequest("workers", "popped", 32, invisible_ms=30_000, start=pop.EARLIEST)
        while messages := popped_in(link.ask(pop.pop_command(ask))):
            failed = [each for each in messages[:1] if each.attempt == 1]
            for action, some, delay in (("retry", failed, 1000), ("ack", messages[len(failed) :], 0)):
                if some:
                    receipts = [each.receipt for each in some]
                    request = pop.AckRequest("workers", "popped", action, receipts, delay)
                    succeeded(link.ask(pop.ack_command(request)))
            self.counts["consumed"] += len(messages) - len(failed)


def figures(seconds):
    samples = [[] for _ in range(_PARTS)]
    with tools.running(_SETTINGS) as process, Link(process.broker_address) as link:
        load = _Load(process.broker_address, link)
        start = time.monotonic()
        for number in itertools.count():
            time.sleep(max(start + number / _STEPS_PER_SECOND - time.monotonic(), 0))
            if (elapsed := time.monotonic() - start) >= seconds:
                break
            load.step(number)
            if number % _STEPS_PER_SECOND == 0:
                memory = machine.anonymous_bytes([process.pid])
                sample = (memory / 1e6, tools.descriptors(process), tools.disk_bytes(process) / 1e6)
                samples[int(elapsed / seconds * _PARTS)].append(sample)
        removals = process.output.count("removing the log before")
        if not all(samples) or not removals:
            raise BenchError(f"{seconds} s is too short to see retention at work")
        for index, label in enumerate(("Anonymous MB", "Descriptors", "MB on disk")):
            parts = [[sample[index] for sample in part] for part in samples]
            cells = (f"{statistics.median(part):.0f} ({max(part):.0f})" for part in parts)
            yield f"{label} in each fifth: median (highest)", ", ".join(cells)
        yield "Messages sent", f"{load.counts['sent']:,}"
        yield "Consumed; expired first", f"{load.counts['consumed']:,}; {load.counts['expired']:,}"
        yield "Times that retention removed segments", str(removals)
        yield "The broker's CPU", f"{machine.cpu_seconds([process.pid]) / seconds:.0%} of a core"
