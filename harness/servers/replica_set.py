"""The replicas of one broker name under failover: real processes, a real etcd, and gates between them."""

import contextlib
import os
import signal
from pathlib import Path

from harness.servers.etcd import Etcd
from harness.servers.processes import LiftmqBroker, LiftmqNamesrv, free_port, wait_until
from harness.wire.gate import Gate
from harness.wire.link import Link
from liftmq.protocol.codes import Request

SMALL = {
    "mappedFileSizeCommitLog": 256 * 1024,
    "mappedFileSizeConsumeQueue": 20_000,
    "maxHashSlotNum": 1024,
    "maxIndexNum": 50_000,
    "diskMinFreeBytes": 0,
}
_BEHIND_GATE = "127.0.0.2"


def status_of(address):
    """A broker's figures, or none if it does not answer."""
    try:
        with Link(address, timeout_s=1) as link:
            return link.json(Request.GET_BROKER_RUNTIME_INFO)["table"]
    except OSError:
        return {}


class Node(LiftmqBroker):
    """Clients reach it directly, other replicas through the gate `link`, and it etcd through `etcd`."""

    def __init__(self, folder, namesrv, etcd, settings):
        port = free_port()
        self.etcd = Gate(etcd.address)
        self.link = Gate(f"127.0.0.1:{port}", _BEHIND_GATE, port)
        own = {"listenPort": port, "brokerIP2": _BEHIND_GATE, "etcdEndpoints": self.etcd.address}
        super().__init__(folder, namesrv, SMALL | own | settings)

    def status(self):
        return status_of(self.address)

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def heal(self):
        self.etcd.open()
        self.link.open()
        if self.running:
            os.kill(self.pid, signal.SIGCONT)
        else:
            self.start()

    def close(self):
        if self.running:
            self.kill()
        self.etcd.close()
        self.link.close()


class ReplicaSet:
    """`prepare` may change each node before its start. `address` is the name server's."""

    def __init__(self, folder, count=2, settings=None, prepare=lambda node: None):
        with contextlib.ExitStack() as undo:
            self.etcd = undo.enter_context(Etcd(Path(folder, "etcd")))
            self.namesrv = undo.enter_context(LiftmqNamesrv(Path(folder, "namesrv")))
            self.address = self.namesrv.address
            self.nodes = []
            for number in range(count):
                node = Node(Path(folder, f"node-{number}"), self.address, self.etcd, settings or {})
                self.nodes.append(undo.enter_context(contextlib.closing(node)))
                prepare(node)
                node.start()
            self.settled()
            self._undo = undo.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._undo.close()

    def others(self, node):
        return [each for each in self.nodes if each is not node]

    def master(self, among=None, after_epoch=0):
        """Wait for a master of an epoch later than `after`."""

        def elected():
            for node in among or self.nodes:
                status = node.status()
                if status.get("replicaRole") == "master" and int(status["epoch"]) > after_epoch:
                    return node

        return wait_until(elected, 60, what=f"a master after epoch {after_epoch}")

    def settled(self):
        """Wait for one master with all the others in sync, in etcd too, and return it."""

        def in_sync():
            statuses = [node.status() for node in self.nodes]
            masters = [each for each in statuses if each.get("replicaRole") == "master"]
            if len(masters) != 1 or any(not each or "replicationProblem" in each for each in statuses):
                return None
            slaves = list(filter(None, masters[0]["inSyncSlaves"].split(";")))
            is_whole = len(slaves) + 1 == len(self.nodes) == len(self.etcd.term()["in_sync"])
            return is_whole and self.nodes[statuses.index(masters[0])]

        return wait_until(in_sync, 60, what="every replica to be in sync")
