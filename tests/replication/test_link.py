"""Fixed roles on real sockets: brokers on this process's event loop."""

import pytest

from harness.accounts import PLAIN_ACL
from harness.inprocess.replicas import SLAVE
from harness.inprocess.rig import SMALL, log_offset_of, send_request
from harness.servers.processes import wait_until
from harness.wire.link import Link
from liftmq import Credentials, Producer
from liftmq.client.errors import SendUnconfirmedError
from liftmq.client.runner import Runner
from liftmq.config.settings import BrokerSettings, NamesrvSettings
from liftmq.net.channel import Channel
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import MAX_FRAME
from liftmq.server import start_broker, start_namesrv
from tests.cli.client_support import liftmq

OPERATOR = Credentials("operator", "#operator: hush")
GUARDED = {"acl_enable": True, "acl_file": PLAIN_ACL}
KEYS = {"cluster_access_key": OPERATOR.access_key, "cluster_secret_key": OPERATOR.secret_key}


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._runner = Runner("cluster")
        namesrv = NamesrvSettings(listen_port=0, kv_config_path=folder / "kv.json")
        self._running = [self._runner.call(start_namesrv(namesrv))]
        self.address = self._running[0].address

    def start(self, name, **settings):
        own = {"store_path_root_dir": self._folder / name, "listen_port": 0, "namesrv_addr": (self.address,)}
        self._running.append(self._runner.call(start_broker(BrokerSettings(**SMALL | own | settings))))
        return self._running[-1]

    def stop(self, running):
        self._running.remove(running)
        self._runner.call(running.stop())

    def close(self):
        while self._running:
            self.stop(self._running[-1])
        self._runner.stop()

    def run(self, work):
        return self._runner.call(work)

    def ask(self, question):
        async def on_loop():
            return question()

        return self._runner.call(on_loop())

    def figure(self, running, name):
        return self.ask(lambda: running.wired.replica.status().runtime_info().get(name, ""))

    def await_in_sync(self, master, slave):
        wait_until(lambda: self.figure(master, "inSyncSlaves") == slave.address)


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


def bodies_on(running):
    with Link(running.address) as link:
        return link.bodies("orders")


def damage(running, log_offset, byte=b"!"):
    commit_log = running.broker.store.log
    with open(f"{commit_log.folder}/{commit_log.base_of(log_offset):020d}", "r+b") as segment:
        segment.seek(log_offset % commit_log.segment_size + 89)
        segment.write(byte)


@pytest.mark.parametrize("mode", ["ASYNC_FLUSH", "SYNC_FLUSH"])
def test_a_slave_finds_its_master_and_outlives_it(cluster, mode):
    slave = cluster.start("slave", **SLAVE, flush_disk_type=mode)
    master = cluster.start("master", broker_role="SYNC_MASTER", flush_disk_type=mode)
    cluster.await_in_sync(master, slave)
    sent = [b"%d" % number + b"." * 1000 for number in range(200)]
    with Link(master.address) as link:
        replies = link.ask_all([send_request("orders", body) for body in sent])
        assert {reply.code for reply in replies} == {Status.SUCCESS}
        link.commit("orders", 7)
    rows = liftmq("cluster", "-n", cluster.address, "--json").json
    assert [(each["role"], each["in_sync"], each["lag_bytes"]) for each in rows] == [
        ("master", None, None),
        ("slave", True, 0),
    ]
    assert "etcdEndpoints" in liftmq("cluster", "switch", "broker-a", "-n", cluster.address, status=1).err
    cluster.stop(master)
    assert bodies_on(slave) == sent
    with Link(slave.address) as link:
        assert link.committed("orders") == 7
    assert "broker-a has no master" in liftmq("cluster", "-n", cluster.address, status=1).err


@pytest.mark.parametrize("settings", [{}, GUARDED | KEYS], ids=["open", "guarded"])
def test_a_master_that_returns_gets_the_offsets_that_its_slave_took(cluster, settings):
    def call(running, code, **fields):
        fields = {"consumerGroup": "readers", "topic": "orders", "queueId": "0", **fields}

        async def signed():
            channel = await Channel.connect(running.address, credentials=OPERATOR)
            try:
                return await channel.request(Command(code, fields), 30)
            finally:
                await channel.close()

        return cluster.run(signed())

    def committed(running):
        return call(running, Request.QUERY_CONSUMER_OFFSET).fields.get("offset")

    master, slave = cluster.start("master", **settings), cluster.start("slave", **SLAVE | settings)
    with Producer(cluster.address, credentials=OPERATOR) as producer:
        for _ in range(25):
            producer.send("orders", b"one", selector=lambda queues: queues[0])
    call(master, Request.UPDATE_CONSUMER_OFFSET, commitOffset="5")
    wait_until(lambda: committed(slave) == "5")
    cluster.stop(master)
    call(slave, Request.UPDATE_CONSUMER_OFFSET, commitOffset="25")
    master = cluster.start("master", **settings)
    wait_until(lambda: committed(master) == "25")


def test_a_sync_master_alone_tells_the_sdk_so(cluster):
    cluster.start("master", broker_role="SYNC_MASTER")
    with Producer(cluster.address) as producer, pytest.raises(SendUnconfirmedError, match="slave"):
        producer.send("orders", b"one")


def test_a_record_larger_than_a_frame_is_copied(cluster):
    roomy = {"mapped_file_size_commit_log": 2 * MAX_FRAME, "max_message_size": MAX_FRAME + 1}
    master = cluster.start("master", broker_role="SYNC_MASTER", slave_timeout=30_000, **roomy)
    cluster.await_in_sync(master, cluster.start("slave", **SLAVE))
    with Link(master.address) as link:
        link.send("orders", bytes(MAX_FRAME + 1))


@pytest.mark.parametrize(
    ("of_master", "of_slave", "problem"),
    [
        (GUARDED, GUARDED, "Set clusterAccessKey"),
        (GUARDED, GUARDED | {"cluster_access_key": "shop", "cluster_secret_key": "00123456"}, "admin"),
        ({}, GUARDED | KEYS, "does not know clusterSecretKey"),
    ],
)
def test_under_access_control_each_side_must_know_the_key(cluster, of_master, of_slave, problem):
    cluster.start("master", **of_master)
    slave = cluster.start("slave", **SLAVE, **of_slave)
    wait_until(lambda: problem in cluster.figure(slave, "replicationProblem"))
    assert slave.broker.store.log.end == 0


def test_a_slave_on_the_white_list_follows(cluster, tmp_path):
    (tmp_path / "acl.yml").write_text("globalWhiteRemoteAddresses:\n  - 127.0.0.1\naccounts: []\n")
    settings = GUARDED | KEYS | {"acl_file": tmp_path / "acl.yml"}
    cluster.await_in_sync(cluster.start("master", **settings), cluster.start("slave", **SLAVE, **settings))


def test_the_link_runs_under_access_control_and_tls(cluster):
    settings = GUARDED | KEYS | {"tls_mode": "enforcing"}
    cluster.await_in_sync(cluster.start("master", **settings), cluster.start("slave", **SLAVE, **settings))


@pytest.mark.parametrize("victim", [0, 1], ids=["master", "slave"])
def test_a_damaged_record_is_repaired_before_a_consumer_can_miss_it(cluster, victim):
    pair = cluster.start("master", broker_role="SYNC_MASTER"), cluster.start("slave", **SLAVE)
    cluster.await_in_sync(*pair)
    with Link(pair[0].address) as link:
        offsets = [log_offset_of(link.send("orders", body)) for body in (b"one", b"two", b"three")]
    damage(pair[victim], offsets[1])
    with Link(pair[victim].address) as link:
        assert link.pull("orders").code == Status.SERVICE_NOT_AVAILABLE
        wait_until(lambda: link.pull("orders").code == Status.SUCCESS)
    assert bodies_on(pair[victim]) == [b"one", b"two", b"three"]
    assert pair[victim].broker.store.damaged == {}


def test_a_record_that_is_damaged_everywhere_is_left_out(cluster):
    pair = cluster.start("master", broker_role="SYNC_MASTER"), cluster.start("slave", **SLAVE)
    cluster.await_in_sync(*pair)
    with Link(pair[0].address) as link:
        offsets = [log_offset_of(link.send("orders", body)) for body in (b"one", b"two", b"three")]
        for running in pair:
            damage(running, offsets[1])
        wait_until(lambda: link.pull("orders").code == Status.SUCCESS)
    assert bodies_on(pair[0]) == [b"one", b"three"]


@pytest.mark.parametrize("was_cut_short", [False, True])
def test_damage_that_recovery_passed_over_is_repaired_later(cluster, tmp_path, was_cut_short):
    master, slave = cluster.start("master", broker_role="SYNC_MASTER"), cluster.start("slave", **SLAVE)
    cluster.await_in_sync(master, slave)
    with Link(master.address) as link:
        offsets = [log_offset_of(link.send("orders", body)) for body in (b"one", b"two", b"three" * 50)]
    cluster.stop(slave)
    cluster.stop(master)
    damage(master, offsets[1])
    (tmp_path / "master" / "liftmq" / "rebuild").touch()
    cluster.stop(cluster.start("master"))
    master = cluster.start("master")
    assert bodies_on(master) == [b"one", b"three" * 50]
    if was_cut_short:  # The good copy was written, and the broker died before it opened its store again.
        damage(master, offsets[1], b"w")
    opened = master.broker
    slave = cluster.start("slave", **SLAVE)
    wait_until(lambda: master.broker is not opened)
    cluster.await_in_sync(master, slave)
    assert bodies_on(master) == [b"one", b"two", b"three" * 50]
