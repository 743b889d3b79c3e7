"""Two name servers and two masters as real processes, and a check on the order of keys."""

import contextlib
from collections import defaultdict
from pathlib import Path

from harness.servers.processes import LiftmqBroker, LiftmqNamesrv, wait_until
from harness.servers.replica_set import SMALL
from harness.wire.link import Link, succeeded
from liftmq import Admin
from liftmq.protocol.bodies.routes import ORDER_NAMESPACE
from liftmq.protocol.codes import Request


class Masters:
    """`address` names both name servers."""

    def __init__(self, folder, settings=None):
        self.folder = Path(folder)
        self.name_servers = [LiftmqNamesrv(self.folder / f"namesrv-{number}") for number in (1, 2)]
        self.address = ";".join(each.address for each in self.name_servers)
        self._settings = SMALL | {"mappedFileSizeCommitLog": 4 << 20} | (settings or {})
        self.a, self.b = self.broker("broker-a"), self.broker("broker-b")
        self._all = [*self.name_servers, self.a, self.b]

    def broker(self, name, **settings):
        folder = self.folder / f"{name}-{settings.get('brokerId', 0)}"
        return LiftmqBroker(folder, self.address, self._settings | {"brokerName": name} | settings)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for each in self._all:
                undo.enter_context(each)
            self._undo = undo.pop_all()
        return self.whole()

    def __exit__(self, *exception):
        self._undo.close()
        for each in self._all:
            assert "Traceback" not in each.output, each.output[-4000:]

    def whole(self):
        """Start whatever has been stopped, and wait until each name server lists both masters."""
        for each in self._all:
            if not each.running:
                each.start()
        for name_server in self.name_servers:
            self.wait_for_masters(name_server, 2)
        return self

    @contextlib.contextmanager
    def prolonging_growth(self, topic, is_pinned):
        """Inside, the second name server lacks the new route, so the producers' time does not run."""
        second, key = self.name_servers[1], {"namespace": ORDER_NAMESPACE, "key": topic}
        if is_pinned:
            second.kill()
            yield
            second.start()
            return
        with Link(second.address) as link:
            succeeded(link.call(Request.PUT_KV_CONFIG, **key, value="broker-a:1"))
        yield
        with Link(second.address) as link:
            succeeded(link.call(Request.DELETE_KV_CONFIG, **key))

    def wait_for_masters(self, name_server, count):
        with Admin(name_server.address) as admin:
            wait_until(lambda: sum(each.broker_id == 0 for each in admin.cluster()) == count)


def disordered_keys(texts):
    """Of texts such as `key 7`, in the order of consumption. A message may come again, but none early."""
    highest, disordered = defaultdict(lambda: -1), set()
    for text in texts:
        key, number = text.split()
        if int(number) > highest[key] + 1:
            disordered.add(key)
        highest[key] = max(highest[key], int(number))
    return sorted(disordered)
