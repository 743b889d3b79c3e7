"""Clients that record all that they are told while masters change, and the check of that history.

They dial every replica directly, whatever its role, so that a deposed master gets every chance to lie.
"""

import collections
import itertools
import threading
import time

from harness.inprocess.rig import end_request, pull_request, send_request
from harness.servers.processes import wait_until
from harness.wire.link import Link
from liftmq import Producer
from liftmq.client.errors import SendRefusedError, SendUnconfirmedError
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.message.record import decode_records

TOPIC = "orders"
QUEUES = 3
_PLAIN, _PARKED, _KEYED = range(QUEUES)
_PACE_S = 0.01
_PADDING = b" " * 300


class History:
    """A body is `key number`, and a key's numbers rise in the order of sending."""

    def __init__(self):
        self.acknowledged = {}  # Body to its queue and offset, or to None where a receipt does not tell.
        self.forbidden = set()  # Refused, or rolled back.
        self.in_doubt = set()
        self.seen = collections.defaultdict(set)  # Queue and offset to what was read there.
        self.committed = {}  # By group.
        self.sdk_acknowledged_at = []


class Load:
    def __init__(self, replicas):
        self.history = History()
        self._stopped = threading.Event()
        self._failures = []
        work = [(self._send_through_routes, replicas.address)]
        for node in replicas.nodes:
            work += [
                (self._keep_dialling, node.address, step) for step in (self._send, self._park, self._read)
            ]
        self._threads = [threading.Thread(target=self._guarded, args=each, daemon=True) for each in work]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        self._raise_failure()

    def _raise_failure(self):
        if self._failures:
            raise self._failures[0]

    def await_sends(self, count):
        """Returns when the first of that many more of the SDK's sends was acknowledged."""
        times = self.history.sdk_acknowledged_at
        before = len(times)
        wait_until(lambda: self._raise_failure() or len(times) >= before + count, 60, 0.01, "the SDK's sends")
        return times[before]

    def _guarded(self, work, *arguments):
        try:
            work(*arguments)
        except BaseException as error:
            self._failures.append(error)

    def _keep_dialling(self, address, step):
        key = f"{step.__name__[1:]}-{address}"
        numbers, offsets = itertools.count(), [0] * QUEUES
        while not self._stopped.wait(_PACE_S):
            try:
                with Link(address, timeout_s=8) as link:
                    while not self._stopped.wait(_PACE_S):
                        if not step(link, lambda: f"{key} {next(numbers)}".encode(), offsets):
                            self._stopped.wait(5 * _PACE_S)
            except OSError:
                self._stopped.wait(5 * _PACE_S)

    def _file(self, body, reply, place=None):
        """True for a success. Until its reply is filed, a send is in doubt."""
        history = self.history
        if reply.code == Status.SUCCESS:
            history.acknowledged[body] = place
        elif reply.code == Status.SERVICE_NOT_AVAILABLE:
            history.forbidden.add(body)
        else:
            assert reply.code in (Status.SYSTEM_ERROR, Status.FLUSH_DISK_TIMEOUT), reply
            return False
        history.in_doubt.discard(body)
        return reply.code == Status.SUCCESS

    def _send(self, link, new_body, offsets):
        bodies = [new_body() for _ in range(4)]
        self.history.in_doubt.update(bodies)
        replies = link.ask_all([send_request(TOPIC, body + _PADDING, _PLAIN) for body in bodies])
        places = [(_PLAIN, int(reply.fields.get("queueOffset", -1))) for reply in replies]
        filed = [self._file(*each) for each in zip(bodies, replies, places, strict=True)]
        return all(filed)

    def _park(self, link, new_body, offsets):
        body = new_body()
        kind = int(body.split()[1]) % 3
        if kind == 0:
            self.history.in_doubt.add(body)
            return self._file(body, link.ask(send_request(TOPIC, body, _PARKED, {"TIMER_DELAY_MS": "2500"})))
        self.history.forbidden.add(body)  # Until a commit is on its way.
        half = link.ask(send_request(TOPIC, body, _PARKED, {"TRAN_MSG": "true", "PGROUP": "producers"}))
        if half.code != Status.SUCCESS:
            return False
        if kind == 1:
            return link.ask(end_request(half, SysFlag.ROLLBACK)).code == Status.SUCCESS
        self.history.forbidden.discard(body)
        self.history.in_doubt.add(body)
        return self._file(body, link.ask(end_request(half, SysFlag.COMMIT))) and self._commit_offset(
            link, body
        )

    def _commit_offset(self, link, body):
        """In a group for each replica, so that only the one thread commits in it."""
        key, number = body.decode().split()
        group = "group-" + key.rpartition(":")[2]
        if link.commit(TOPIC, number, group).code == Status.SUCCESS:
            self.history.committed[group] = int(number)
        return True

    def _read(self, link, new_body, offsets):
        replies = link.ask_all(
            [pull_request(TOPIC, offsets[each], each, "TOOLS_CONSUMER") for each in range(QUEUES)]
        )
        for queue, reply in enumerate(replies):
            assert reply.code != Status.PULL_OFFSET_MOVED, f"queue {queue} went back from {offsets[queue]}"
            for record in decode_records(reply.body):
                self.history.seen[queue, record.queue_offset].add(record.body.rstrip())
                offsets[queue] = record.queue_offset + 1
        return any(reply.body for reply in replies)

    def _send_through_routes(self, address):
        history = self.history
        with Producer(address) as producer:
            for number in itertools.count():
                if self._stopped.wait(_PACE_S):
                    return
                body = f"sdk {number}".encode()
                history.in_doubt.add(body)
                try:
                    receipt = producer.send(TOPIC, body, selector=lambda queues: queues[_KEYED])
                except SendUnconfirmedError:
                    continue
                except SendRefusedError:
                    history.forbidden.add(body)
                else:
                    history.acknowledged[body] = _KEYED, receipt.offset
                    history.sdk_acknowledged_at.append(time.monotonic())
                history.in_doubt.discard(body)


def contents(address):
    """Queue and offset to body, for all that one replica holds."""
    with Link(address) as link:
        return {
            (queue, record.queue_offset): record.body.rstrip()
            for queue in range(QUEUES)
            for record in link.drain(TOPIC, queue)
        }


def faults_in(history, stored):
    """Each way in which a replica's contents contradict what clients were told."""
    counts = collections.Counter(stored.values())
    faults = [f"lost: {body}" for body in history.acknowledged if body not in counts]
    faults += [f"stored twice: {body}" for body, count in counts.items() if count > 1]
    faults += [f"refused or rolled back, yet stored: {body}" for body in history.forbidden if body in counts]
    faults += [
        f"never sent: {body}"
        for body in counts.keys() - history.acknowledged.keys() - history.in_doubt - history.forbidden
    ]
    told = [(place, body) for body, place in history.acknowledged.items() if place is not None]
    told += [(place, body) for place, bodies in history.seen.items() for body in bodies]
    faults += [
        f"{place} held {body} and {stored.get(place)}" for place, body in told if stored.get(place) != body
    ]
    last = {}
    for (queue, _), body in sorted(stored.items()):
        key, number = body.split()
        if queue != _PARKED and body in history.acknowledged:
            if int(number) <= last.get(key, -1):
                faults.append(f"out of order: {body}")
            last[key] = int(number)
    return faults
