import pytest

from harness.servers.processes import LiftmqBroker, LiftmqNamesrv, wait_until
from harness.servers.replica_set import ReplicaSet, status_of
from tests.interop.clients import numbered, numbers, texts

pytestmark = pytest.mark.liftmq_only

COUNT = 30_000


@pytest.fixture
def replicas(tmp_path):
    with ReplicaSet(tmp_path, 2, {"mappedFileSizeCommitLog": 4 << 20}) as replicas:
        yield replicas
        assert not any("Traceback" in node.output for node in replicas.nodes)


def test_the_java_client_rides_through_a_failover(replicas, connect):
    java = connect("java5", replicas)
    admin = java.admin()
    master = replicas.settled()
    wait_until(admin.brokers)
    topic = admin.new_topic(queues=8)
    flood = java.open("flood", {"topic": topic}, count=COUNT)
    wait_until(lambda: sorted(map(len, flood.queues())) == [4, 4])

    flood.start()
    wait_until(lambda: flood.books()["acknowledged"] >= COUNT // 10, 120, interval_s=0.01)
    master.kill()
    assert flood.books()["acknowledged"] < COUNT, "the kill came too late to test anything"

    def finished():
        books = flood.books()
        return books["acknowledged"] == books["consumed"] == COUNT

    wait_until(finished, 180, interval_s=0.5)
    books = flood.books()
    assert (books["damaged"], books["reused_offsets"]) == (0, 0)
    assert books["failed_sends"] > 0


def test_the_java_client_consumes_from_a_slave_while_its_master_is_down(launch, connect, tmp_path, group):
    namesrv = launch(LiftmqNamesrv(tmp_path / "namesrv"))
    master = launch(LiftmqBroker(tmp_path / "master", namesrv.address, {"brokerRole": "SYNC_MASTER"}))
    slave = launch(LiftmqBroker(tmp_path / "slave", namesrv.address, {"brokerRole": "SLAVE", "brokerId": 1}))
    wait_until(lambda: status_of(master.address).get("inSyncSlaves"))
    java = connect("java4", namesrv)
    admin = java.admin()
    topic = admin.new_topic(queues=2)
    receipts = java.producer().send(*numbered(topic, 20))
    assert {each.status for each in receipts} == {"SEND_OK"}
    assert slave.address in java.mqadmin("clusterList")

    master.kill()

    assert sorted(texts(java.consumer(topic, group=group).wait_for(20, timeout=60))) == numbers(20)
