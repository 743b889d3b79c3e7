"""LIFTMQ_REPLICA_SEEDS says how many seeds to run."""

import asyncio
import logging
import os

import pytest

from liftmq.replication.master import MasterSide
from tests.faults.failover.replica_simulation import ReplicaSimulation
from tests.faults.history import BrokenPromise

SEEDS = int(os.environ.get("LIFTMQ_REPLICA_SEEDS", "4"))


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_promise_holds(seed):
    counts = ReplicaSimulation(seed).run()
    assert counts["acknowledged"] > 0


def test_the_checker_catches_a_master_that_does_not_wait_for_its_slaves(monkeypatch):
    monkeypatch.setattr(
        MasterSide,
        "_update_under_failover",
        lambda master_side: master_side._store.watermarks.report_replicated(2**62),
    )

    async def script(simulation):
        master = await simulation.settled()
        master.troubles |= {"link out"}
        await asyncio.sleep(0.3)
        simulation.send(master)
        await asyncio.sleep(0.3)
        master.troubles |= {"to etcd"}
        await a_send_to_another_succeeds(simulation, master)
        for _ in range(2):
            simulation.send(next(node for node in simulation.nodes if node.is_master and node is not master))
        await simulation.until(lambda: False, "the checker", timeout_s=2)

    with pytest.raises(BrokenPromise, match="names two messages"):
        ReplicaSimulation(0, flush_disk_type="ASYNC_FLUSH").run(script)


async def a_send_to_another_succeeds(simulation, old):
    attempts = []

    def has_succeeded():
        attempts.extend(
            simulation.send(node) for node in simulation.nodes if node.is_master and node is not old
        )
        return any(each.is_promised for each in attempts)

    await simulation.until(has_succeeded, "another master to take a send", timeout_s=15)


def test_a_master_that_no_slave_can_reach_makes_way():
    async def script(simulation):
        master = await simulation.settled()
        master.troubles |= {"link in", "link out"}
        await a_send_to_another_succeeds(simulation, master)

    ReplicaSimulation(0, min_in_sync_replicas=2).run(script)


def test_a_master_whose_disk_hangs_makes_way():
    async def script(simulation):
        master = await simulation.settled()
        master.rig.workers.flush.collect = lambda: None
        simulation.send(master)
        await a_send_to_another_succeeds(simulation, master)

    ReplicaSimulation(0, flush_disk_type="SYNC_FLUSH").run(script)


def test_a_master_stays_while_the_others_could_not_serve_either():
    async def script(simulation):
        master = await simulation.settled()
        epoch = master.rig.broker.epochs.current
        master.troubles |= {"link in", "link out"}
        next(node for node in simulation.nodes if node is not master).troubles |= {"pause"}
        await asyncio.sleep(15)
        assert master.is_master and master.rig.broker.epochs.current == epoch

    ReplicaSimulation(0, min_in_sync_replicas=2).run(script)


def test_a_slave_enters_the_set_while_sends_never_pause():
    async def script(simulation):
        master = await simulation.settled()
        master_side = master.rig.replica.master_side
        master.troubles |= {"link in"}
        await simulation.until(lambda: not master_side.required, "the master to go on alone")
        master.troubles.clear()
        for _ in range(2000):
            simulation.send(master)
            await asyncio.sleep(0.001)
            if len(master_side.required) == 2:
                return
        pytest.fail("no slave has entered the set")

    settings = {"mapped_file_size_commit_log": 2**18, "max_index_num": 10_000, "file_reserved_time": 72}
    ReplicaSimulation(0, min_in_sync_replicas=1, flush_disk_type="ASYNC_FLUSH", **settings).run(script)
