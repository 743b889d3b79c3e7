"""The gRPC service is loaded when its first client comes."""

import errno
from types import SimpleNamespace

from harness.wire.grpc_calls import ok
from liftmq.proxy import port
from liftmq.testing import EmbeddedServer


def test_loading_is_tried_again_after_a_shortage_of_descriptors(connect, topic, monkeypatch, caplog):
    def fail_once(name):
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(port, "importlib", SimpleNamespace(import_module=fail_once))
    with EmbeddedServer() as server:
        ok(connect(server.grpc_address).send(topic))
    assert "Too many open files" in caplog.text
