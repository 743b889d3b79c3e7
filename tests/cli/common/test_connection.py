import socket

import pytest
import trustme

from liftmq.cli.common import connection
from liftmq.cli.main import COMMANDS
from liftmq.testing import EmbeddedServer
from tests.cli.client_support import liftmq

RULES = """\
accounts:
  - {accessKey: operator, secretKey: operator-secret, admin: true}
"""


@pytest.fixture
def nobody():
    """An address that this test holds, where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_the_option_beats_the_environment_which_beats_the_default(server, nobody, monkeypatch):
    assert connection.DEFAULT_NAMESRV == "127.0.0.1:9876"
    monkeypatch.setattr(connection, "DEFAULT_NAMESRV", nobody)
    liftmq("cluster")
    assert nobody in liftmq("cluster", "-n", nobody, status=1).err
    liftmq("cluster", "-n", f"{nobody};{server.address}")
    assert "no name server is given" in liftmq("cluster", "-n", "", status=2).err
    monkeypatch.delenv("NAMESRV_ADDR")
    for words in (["cluster"], ["send", "t", "x"], ["consume", "t"], ["bench"]):
        failure = liftmq(*words, status=1).err
        assert nobody in failure and "`liftmq serve`" in failure and "Clean up" not in failure


def test_a_broker_s_port_is_told_from_a_name_server_s(server):
    for words in (["send", "t", "x"], ["topic", "list"]):
        assert "this may be a broker's port" in liftmq(*words, "-n", server.broker_address, status=1).err


def test_credentials_and_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    (tmp_path / "acl.yml").write_text(RULES)
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfoperator-secret\r\n")
    pem = tmp_path / "server.pem"
    with EmbeddedServer(
        acl_enable=True,
        acl_file=tmp_path / "acl.yml",
        tls_mode="enforcing",
        tls_cert_file=pem,
        tls_key_file=pem,
    ) as server:
        monkeypatch.setenv("NAMESRV_ADDR", server.address)
        assert "Pass --tls-ca" in liftmq("topic", "list", "--tls", status=1).err
        monkeypatch.setenv("LIFTMQ_TLS_CA", "ca.pem")
        liftmq("topic", "create", "t", status=1)
        liftmq("topic", "create", "t", "--access-key", "operator", "--secret-key", "operator-secret")
        monkeypatch.setenv("LIFTMQ_ACCESS_KEY", "operator")
        monkeypatch.setenv("LIFTMQ_SECRET_KEY", "wrong-secret")
        assert "wrong-secret" not in liftmq("send", "t", "x", status=1).err + liftmq("send", "--help").out
        liftmq("send", "t", "x", "--secret-key-file", "secret")
        monkeypatch.setenv("LIFTMQ_SECRET_KEY", "operator-secret")
        assert liftmq("consume", "t", "--count", 1, "--format", "raw").out == "x\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--access-key", "a"], "needs its secret"),
        (["--secret-key", "s"], "needs its account"),
        (["--secret-key-file", "missing"], "cannot read missing"),
        (["--secret-key-file", "two-lines"], "on one line"),
        (["--tls-ca", "two-lines"], "no certificate"),
        (["--request-timeout", "3000"], "needs a unit"),
    ],
)
def test_wrong_options(server, tmp_path, options, cause):
    (tmp_path / "two-lines").write_text("a\nb\n")
    assert cause in liftmq("cluster", *options, status=2).err


def test_a_namespace_holds_its_own_topics_and_groups(admin, topic, monkeypatch):
    monkeypatch.setenv("LIFTMQ_NAMESPACE", "eu")
    liftmq("topic", "create", "orders")
    liftmq("send", "orders", "x")
    assert "eu%orders" in admin.topics()
    assert liftmq("consume", "orders", "--count", 1, "--json").json["topic"] == "orders"
    assert liftmq("consume", "orders", "-g", "billing", "--count", 1, "--json").json["topic"] == "orders"
    assert admin.groups() == ["eu%billing"]
    assert (liftmq("topic", "list").out, liftmq("group", "list").out) == ("orders\n", "billing\n")
    assert "there is no topic" in liftmq("topic", "delete", topic, "--yes", status=1).err


@pytest.mark.parametrize("name", [name for name, *_ in COMMANDS])
def test_help_has_an_example(name):
    assert f" liftmq {name} " in liftmq(name, "--help").out.split("\n", 1)[1]
