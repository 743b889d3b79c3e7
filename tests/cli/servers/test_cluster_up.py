import os
import re
import signal
import socket
import subprocess

import pytest

from harness.servers.processes import ServerProcess, wait_until
from liftmq import Admin, Producer
from tests.cli.client_support import liftmq

pytestmark = pytest.mark.system

FREE_PORTS = ("--namesrv-port", 0, "--broker-port", 0)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def pids_in(output):
    return {name: int(pid) for name, pid in re.findall(r"(?m)^(\S+) +127\.0\.0\.1:\d+ +(\d+)$", output)}


def test_it_serves_outlives_a_broker_stops_at_ctrl_c_and_keeps_its_data(command, run, tmp_path):
    words = ("cluster", "up", *FREE_PORTS, "--sync", "--set", "mappedFileSizeCommitLog=4194304")
    # In a process group of its own, as a shell would put it.
    with ServerProcess(["setsid", *command("liftmq", *words)], tmp_path / "up.log") as cluster:
        address = cluster.banner.partition("namesrv=")[2]
        with Admin(address) as admin, Producer(address, retries=0) as producer:
            assert [(each.name, each.role) for each in admin.cluster()] == [
                (name, role) for name in ("broker-a", "broker-b") for role in ("master", "slave")
            ]
            admin.create_topic("orders", 1)
            assert len({producer.send("orders", "kept").queue for _ in range(2)}) == 2
        liftmq("doctor", "-n", address, "--topic", "orders")
        assert "A cluster is running in" in run("liftmq", *words).stderr

        pids = pids_in(cluster.output)
        os.kill(pids["broker-a-slave"], signal.SIGKILL)
        wait_until(lambda: "broker-a-slave has ended. To start it again: liftmq broker -c" in cluster.output)
        assert "FAILED   round trip broker-a" in liftmq("doctor", "-n", address, status=1).out

        os.killpg(cluster.pid, signal.SIGINT)
        wait_until(lambda: not cluster.running, 90)
        assert cluster.stop() == 0
        assert len(pids) == 5 and not any(map(is_alive, pids.values()))
        assert [path.parent.name for path in tmp_path.glob("liftmq-cluster/*/abort")] == ["broker-a-slave"]

        cluster.start()
        with Admin(cluster.banner.partition("namesrv=")[2]) as admin:
            assert admin.topic_status("orders").messages == 2
        assert cluster.stop() == 0
        assert not any(map(is_alive, pids_in(cluster.output).values()))
        assert "Traceback" not in cluster.output


def test_a_server_that_cannot_start_is_named_and_the_others_stop(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        words = command("liftmq", "cluster", "up", "--namesrv-port", port, "--broker-port", 0)
        result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"namesrv did not start: Port {port} on 127.0.0.1 is taken" in result.stderr

    words = command("liftmq", "cluster", "up", *FREE_PORTS, "--set", "flushDiskType=NEVER")
    result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "-master did not start" in result.stderr and "SYNC_FLUSH" in result.stderr
    assert "Stopped cleanly" in (tmp_path / "liftmq-cluster/namesrv.log").read_text()
