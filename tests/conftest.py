import gc
import logging
import signal

import pytest
from hypothesis import HealthCheck, settings

from harness.inprocess.filters import compile_sql92
from harness.inprocess.rig import Rig
from harness.servers.masters import Masters

# A busy machine is no fault of the code under test.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")

# A background job or nohup starts with these ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


# The first SQL92 filter waits some turns for its parser, and no test should depend on being that one.
compile_sql92("TRUE")


# These have the long tests and those that wait. Begun last, one would keep the run going on a single worker.
_FIRST = ("faults", "examples", "cli", "client", "store")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {f"tests/{folder}": rank for rank, folder in enumerate(_FIRST)}
    items.sort(key=lambda item: ranks.get("/".join(item.nodeid.split("/")[:2]), len(ranks)))


def pytest_collection_finish():
    """A full search of all that is imported stops every thread for longer than some tests' timeouts."""
    gc.freeze()


class Strays(logging.Handler):
    """What an event loop reports when a callback raises, or a task fails and nobody awaits it."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.reports = []

    def emit(self, record):
        self.reports.append(self.format(record))


_strays = Strays()
logging.getLogger("asyncio").addHandler(_strays)  # uvloop reports there too.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """No test may leave a stray exception in any event loop of this process, nor may its fixtures.

    A failed task is reported when it is collected, so its cause may be an earlier test.
    """
    result = yield
    reports, _strays.reports = _strays.reports, []
    assert not reports, "an event loop had a stray exception:\n" + "\n".join(reports)
    return result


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
