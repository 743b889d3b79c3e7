import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from harness.inprocess.rig import Rig
from harness.servers.masters import Masters
from liftmq.broker.filter.sql92 import compile_sql92

# A busy machine is no fault of the code under test.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")

# A background job or nohup starts with these ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


# The first SQL92 filter waits some turns for its parser, and no test should depend on being that one.
compile_sql92("TRUE")


def pytest_collection_finish():
    """A full search of all that is imported stops every thread for longer than some tests' timeouts."""
    gc.freeze()


@pytest.fixture
def make_rig(tmp_path):
    rigs = []

    def make(**settings):
        rigs.append(Rig(tmp_path / f"store-{len(rigs)}", **settings))
        return rigs[-1]

    yield make
    for each in rigs:
        each.stop()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(scope="module")
def shared_masters(tmp_path_factory):
    with Masters(tmp_path_factory.mktemp("masters")) as masters:
        yield masters


@pytest.fixture
def masters(shared_masters):
    return shared_masters.whole()
