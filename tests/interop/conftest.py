"""Real clients against real processes.

`INTEROP_SERVER=apache` runs the same tests against Apache RocketMQ, less those marked `liftmq_only`.
That shows whether a test expects RocketMQ's behaviour or merely ours.
"""

import contextlib
import os

import pytest

from harness.servers.apache import apache_rocketmq
from harness.servers.processes import Liftmq, wait_until
from tests.interop.clients import Client, unique
from tests.interop.drivers import Driver
from tests.interop.servers import APACHE_SETTINGS, SETTINGS, watched

ON_APACHE = os.environ.get("INTEROP_SERVER") == "apache"


def pytest_configure(config):
    config.addinivalue_line("markers", "liftmq_only: starts its own liftmq, or does not hold on Apache")


def pytest_runtest_setup(item):
    if ON_APACHE and item.get_closest_marker("liftmq_only"):
        pytest.skip("not expected of Apache RocketMQ")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server that most tests share."""
    if ON_APACHE:
        starting = apache_rocketmq(SETTINGS | APACHE_SETTINGS)
    else:
        starting = watched(Liftmq(tmp_path_factory.mktemp("liftmq"), SETTINGS))
    with starting as running:
        yield running


@pytest.fixture
def launch():
    """Starts a process of the test's own."""
    with contextlib.ExitStack() as processes:
        yield lambda process: processes.enter_context(watched(process))


@pytest.fixture
def own_server(launch, tmp_path):
    return lambda **settings: launch(Liftmq(tmp_path / unique("liftmq"), SETTINGS | settings))


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A program by name. Each starts once, since a JVM takes seconds."""
    started = {}

    def running(name):
        if name not in started or not started[name].running:
            started[name] = Driver(name, tmp_path_factory.mktemp(name))
        return started[name]

    yield running
    for each in started.values():
        each.stop()


@pytest.fixture
def connect(driver, launch):
    """A client by name, for any server. It depends on `launch` so as to close before servers stop."""
    with contextlib.ExitStack() as cleanup:
        yield lambda name, server, **options: Client(driver(name), server.address, cleanup, **options)


@pytest.fixture
def client(request, connect, server):
    """The client that `with_clients` names, on the shared server."""
    return connect(request.param, server)


@pytest.fixture
def java(connect, server):
    return connect("java5", server)


@pytest.fixture(scope="session")
def admin(driver, server):
    with contextlib.ExitStack() as cleanup:
        admin = Client(driver("java5"), server.address, cleanup).admin()
        wait_until(admin.brokers, what="the broker to register")
        yield admin


@pytest.fixture
def topic(admin):
    """A new topic of four queues."""
    return admin.new_topic()


@pytest.fixture
def line(admin):
    """A new topic of one queue: once a message has arrived, none sent before it is still to come."""
    return admin.new_topic(queues=1)


@pytest.fixture
def group():
    return unique("group")


@pytest.fixture
def known_group(java, admin, group):
    """A group whose retry topic has a route. A new group's clients take up to 30 s to look for that."""
    admin.retire(java.consumer(admin.new_topic(queues=1), group=group), group)
    return group
