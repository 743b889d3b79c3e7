"""Access control and TLS on whole servers, as real processes."""

import re
import ssl

import pytest

from harness.accounts import PLAIN_ACL
from harness.servers.processes import Liftmq, LiftmqBroker, LiftmqNamesrv, wait_until
from liftmq import Credentials, Producer
from liftmq.client.admin.blocking import Admin
from liftmq.client.errors import SendRefusedError, ServerError, UnreachableError
from liftmq.net.certificates import self_signed_pem

RULES = PLAIN_ACL.read_text()
SHOP = Credentials("shop", "00123456")
OPERATOR = Credentials("operator", "#operator: hush")


@pytest.fixture
def guarded(tmp_path):
    (tmp_path / "acl.yml").write_text(RULES)
    return {"aclEnable": True, "aclFile": tmp_path / "acl.yml"}


def may_send(producer, topic):
    try:
        producer.send(topic, b"body")
    except SendRefusedError:
        return False
    return True


def test_one_switch_guards_a_whole_server_and_edits_take_effect(tmp_path, guarded):
    unverified = ssl.create_default_context()
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    with Liftmq(tmp_path, guarded | {"brokerName": "broker-a"}) as server:
        with Admin(server.address, credentials=OPERATOR, tls=unverified) as admin:
            for topic in ("orders", "payments"):
                admin.create_topic(topic, 1)
            assert admin.broker_config("broker-a")["clusterSecretKey"] == "******"
        with Admin(server.address) as stranger:
            assert stranger.topics() == ["orders", "payments"]
            with pytest.raises(ServerError, match="no AccessKey"):
                stranger.delete_topic("orders")
        with Producer(server.address, credentials=SHOP) as producer:
            assert [may_send(producer, topic) for topic in ("orders", "payments")] == [True, False]
            guarded["aclFile"].write_text(RULES.replace("payments=SUB", "payments=PUB"))
            wait_until(lambda: "its account has been removed or changed" in server.output)
        with Producer(server.address, credentials=SHOP) as producer:
            assert may_send(producer, "payments")
    assert "00123456" not in server.output and "hush" not in server.output
    assert server.output.count("closing the connection") == server.output.count("its account has been")


def test_a_name_server_takes_only_brokers_that_sign_and_enforces_tls(tmp_path, guarded):
    certificate, key = self_signed_pem()
    (tmp_path / "server.pem").write_bytes(certificate + key)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(cadata=certificate.decode())
    tls = {"tlsMode": "enforcing", **dict.fromkeys(("tlsCertFile", "tlsKeyFile"), tmp_path / "server.pem")}
    peer = {"clusterAccessKey": "peer", "clusterSecretKey": "between-us"}
    shop = {"brokerName": "stranger", "clusterAccessKey": "shop", "clusterSecretKey": "00123456"}
    with (
        LiftmqNamesrv(tmp_path / "namesrv", guarded | tls | peer) as namesrv,
        LiftmqBroker(tmp_path / "known", namesrv.address, tls | peer),
        LiftmqBroker(tmp_path / "stranger", namesrv.address, tls | shop) as stranger,
    ):
        with Admin(namesrv.address, tls=trusting) as admin:
            assert [(each.name, each.error) for each in wait_until(admin.cluster)] == [("broker-a", None)]
        wait_until(lambda: re.search("Cannot register.*needs admin.*clusterSecretKey", stranger.output))
        with Admin(namesrv.address) as plain, pytest.raises(UnreachableError):
            plain.topics()
        assert "tlsMode is enforcing" in namesrv.output


def test_a_wrong_file_stops_the_start_before_the_store_is_touched(tmp_path, guarded):
    guarded["aclFile"].write_text(RULES.replace("orders=PUB", "orders=WRITE"))
    server = Liftmq(tmp_path, guarded)
    with pytest.raises(RuntimeError, match=r"acl\.yml, line 12: a permission must be"):
        server.start()
    assert "Traceback" not in server.output
    assert not server.data.exists()
