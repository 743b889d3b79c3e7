import contextlib
import logging

import pytest

from harness.servers.deployments import MODES, Deployment
from harness.wire.grpc_calls import Caller, unique
from liftmq import Admin


@pytest.fixture(autouse=True)
def nothing_fails_unseen(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.fixture(scope="session", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def site(mode, tmp_path_factory):
    """Two brokers and two proxies, shared by a file's tests."""
    with Deployment(mode, tmp_path_factory.mktemp(mode), brokers=2) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def admin(site):
    with Admin(site.address) as admin:
        yield admin


@pytest.fixture
def connect():
    with contextlib.ExitStack() as callers:
        yield lambda *given, **named: callers.enter_context(contextlib.closing(Caller(*given, **named)))


@pytest.fixture
def caller(site, connect):
    return connect(site.grpc_addresses[0])


@pytest.fixture
def elsewhere(site, connect):
    """A caller at the other proxy."""
    return connect(site.grpc_addresses[1])


@pytest.fixture
def topic():
    return unique("topic")


@pytest.fixture
def group():
    return unique("group")
