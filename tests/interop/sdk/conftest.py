"""Every test here runs twice: against a liftmq process, and against Apache RocketMQ."""

import pytest

from harness.servers.apache import apache_rocketmq
from harness.servers.processes import Liftmq, wait_until
from tests.client.support import Cluster
from tests.interop.conftest import APACHE_SETTINGS, SETTINGS, watched


@pytest.fixture(scope="package", params=["liftmq", "apache"])
def either_server(request, tmp_path_factory):
    if request.param == "apache":
        starting = apache_rocketmq(SETTINGS | APACHE_SETTINGS)
    else:
        starting = watched(Liftmq(tmp_path_factory.mktemp("liftmq"), SETTINGS))
    with starting as server:
        yield server
        if request.param == "apache":
            # A clean stop takes many seconds, to save a store that is about to be deleted.
            server.broker.kill()
            server.namesrv.kill()


@pytest.fixture
def cluster(either_server):
    cluster = Cluster(either_server.address, is_apache=not isinstance(either_server, Liftmq))
    with cluster.cleanup:
        wait_until(cluster.admin.cluster, what="the broker to register")
        yield cluster
