"""A real process that may have only 256 files open."""

import contextlib
import shlex
import sys

import pytest

from harness.inprocess.rig import bodies, pull_request, send_request
from harness.servers.processes import Liftmq, wait_until
from harness.wire.link import Link, succeeded
from liftmq.protocol.codes import Status

pytestmark = pytest.mark.system

QUEUES = 300
SMALL = {"mappedFileSizeCommitLog": 65_536, "mappedFileSizeConsumeQueue": 4000, "maxHashSlotNum": 4096}


def is_served(link):
    try:
        return link.pull("orders").code == Status.SUCCESS
    except ConnectionError:
        return False


def test_pulls_sends_and_timers_share_the_descriptors_with_every_connection_allowed(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nulimit -n 256\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with Liftmq(tmp_path, SMALL | {"maxIndexNum": 20_000}, python) as server, contextlib.ExitStack() as links:
        with Link(server.broker_address) as link:
            link.create_topic("orders", QUEUES)
            sends = [send_request("orders", (b"%d " % queue).ljust(16_000), queue) for queue in range(QUEUES)]
            for reply in link.ask_all(sends):
                succeeded(reply)
        server.restart()
        link = links.enter_context(Link(server.broker_address))
        crowd = [is_served(links.enter_context(Link(server.broker_address))) for _ in range(200)]
        assert 100 < sum(crowd) < 200
        pulls = link.ask_all([pull_request("orders", queue=queue) for queue in range(QUEUES)])
        assert [int(bodies(succeeded(reply))[0]) for reply in pulls] == list(range(QUEUES))
        link.send("orders", b"plain", KEYS="k")
        link.send("orders", b"timer", TIMER_DELAY_MS=1)
        wait_until(lambda: link.bodies("orders")[1:] == [b"plain", b"timer"])
    assert "Too many open files" not in server.output
