"""Masters are killed, paused and cut off under load, and every replica is then held to the clients' history.

LIFTMQ_FAILOVERS sets the number of failovers, and LIFTMQ_FAILOVER_SEED repeats a run's choices, though not
its timing. `pytest -s` prints the counts.
"""

import os
import random
import statistics
import time

import pytest

from harness.servers.processes import wait_until
from harness.servers.replica_set import ReplicaSet
from harness.wire.link import Link
from liftmq.client.admin.blocking import Admin
from liftmq.errors import LiftmqError
from tests.faults.failover.failover_load import QUEUES, TOPIC, Load, contents, faults_in

pytestmark = pytest.mark.system

FAILOVERS = int(os.environ.get("LIFTMQ_FAILOVERS", "6"))
SEED = int(os.environ.get("LIFTMQ_FAILOVER_SEED", random.randrange(1 << 32)))
MODES = ["ASYNC_FLUSH", "SYNC_FLUSH"]
BRISK = {"flushIntervalConsumeQueue": 200, "flushConsumeQueueThoroughInterval": 1000}


def kill(replicas, master):
    master.kill()


def pause(replicas, master):
    master.pause()


def cut_off(replicas, master):
    master.link.shut()
    master.etcd.shut()


def deafen(replicas, master):
    """It is heard by its slaves, and hears nobody."""
    master.link.shut(replies=False)
    master.etcd.shut(requests=False)


def silence(replicas, master):
    """What it says to etcd and to its slaves arrives only after it has been replaced."""
    master.link.shut(requests=False)
    master.etcd.shut(replies=False)


def cut_from_etcd(replicas, master):
    master.etcd.shut()


def kill_while_etcd_restarts(replicas, master):
    replicas.etcd.kill()
    master.kill()
    replicas.etcd.start()


def kill_after_a_slave(replicas, master):
    """The master goes on without the slave, which comes back behind and must not be chosen."""
    slave = replicas.others(master)[0]
    slave.kill()
    wait_until(lambda: len(replicas.etcd.term()["in_sync"]) < len(replicas.nodes))
    end = master.status()["commitLogMaxOffset"]
    wait_until(lambda: master.status().get("commitLogMaxOffset", end) != end)
    master.kill()
    slave.start()


def kill_all(replicas, master):
    """The master first: else it could take the others out of the set, and then none may replace it."""
    for node in (master, *replicas.others(master)):
        node.kill()
    for node in replicas.others(master):
        node.start()


def stop(replicas, master):
    assert master.stop() == 0


def switch(replicas, master):
    def has_switched():
        with Admin(replicas.address) as admin:
            try:
                return admin.switch_master("broker-a")
            except LiftmqError:  # The name server may not have heard of this master yet.
                return master.status().get("replicaRole") != "master"

    wait_until(has_switched)


FAULTS = [
    *(kill, pause, silence, kill_while_etcd_restarts, deafen, kill_after_a_slave),
    *(cut_off, cut_from_etcd, kill_all, stop, switch),
]


class Trial:
    def __init__(self, replicas):
        self.replicas = replicas
        self.outages = {}  # By fault: seconds until the SDK's next acknowledgement from the new master.
        with Link(replicas.settled().address) as link:
            link.create_topic(TOPIC, QUEUES)

    def run(self, faults):
        with Load(self.replicas) as load:
            self.history = load.history
            for fault in faults:
                self._fail_over(load, fault)
        return self.check()

    def _fail_over(self, load, fault):
        replicas = self.replicas
        load.await_sends(20)
        master = replicas.settled()
        epoch, started = replicas.etcd.term()["epoch"], time.monotonic()
        fault(replicas, master)
        replicas.master(replicas.others(master), after_epoch=epoch)
        self.outages.setdefault(fault.__name__, []).append(load.await_sends(10) - started)
        for node in replicas.nodes:
            node.heal()
        replicas.settled()

    def check(self):
        replicas = self.replicas
        master = replicas.settled()
        wait_until(lambda: master.status().get("timerCongestNum") == "0", what="the timers to fire")
        stored = contents(master.address)
        faults = faults_in(self.history, stored)
        for node in replicas.nodes:
            wait_until(lambda node=node: contents(node.address) == stored, what="the replicas to agree")
            with Link(node.address) as link:
                faults += [
                    f"the offset of {group} fell behind {offset}"
                    for group, offset in self.history.committed.items()
                    if (link.committed(TOPIC, group) or 0) < offset
                ]
            assert "Traceback" not in node.output, node.output
        return faults


@pytest.mark.timeout(600 + 30 * FAILOVERS)
@pytest.mark.parametrize("mode", MODES)
def test_failovers_lose_nothing(tmp_path, mode):
    share = FAILOVERS // len(MODES)
    first = MODES.index(mode) * share
    faults = [FAULTS[number % len(FAULTS)] for number in range(first, first + share)]
    random.Random(SEED).shuffle(faults)
    with ReplicaSet(tmp_path, 3, BRISK | {"flushDiskType": mode}) as replicas:
        trial = Trial(replicas)
        assert trial.run(faults)[:10] == [], f"LIFTMQ_FAILOVER_SEED={SEED}"
        cuts = sum(node.output.count("truncating the log") for node in replicas.nodes)
    history = trial.history
    assert history.acknowledged and history.seen and history.committed and history.forbidden
    print(
        f"\n{mode}: {share} failovers, {cuts} logs cut back, "
        f"{len(history.acknowledged)} messages acknowledged, {len(history.in_doubt)} in doubt, "
        f"{len(history.forbidden)} refused or rolled back"
    )
    for name, times in sorted(trial.outages.items()):
        print(f"  {name} x{len(times)}: {statistics.median(times):.1f} s to write, at most {max(times):.1f}")


_WAITS_FOR_NOBODY = """
from liftmq.cli.main import main
from liftmq.replication.master import MasterSide
MasterSide._update_under_failover = lambda self: self._store.watermarks.report_replicated(2**63 - 1)
main()
"""


def test_the_check_catches_a_master_that_does_not_wait_for_its_slaves(tmp_path):
    def sabotage(node):
        node.command[1:3] = ["-c", _WAITS_FOR_NOBODY]

    with ReplicaSet(tmp_path, 2, {"etcdLeaseSeconds": 2}, sabotage) as replicas:
        Trial(replicas)
        master = replicas.settled()
        with Load(replicas) as load:
            cut_off(replicas, master)
            successor = replicas.master(replicas.others(master))
            master.kill()
        assert any(each.startswith("lost") for each in faults_in(load.history, contents(successor.address)))
