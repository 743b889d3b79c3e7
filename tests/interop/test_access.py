"""Access control and TLS, on one guarded server."""

import contextlib

import pytest

from harness.servers.jars import run_tool
from harness.servers.processes import Liftmq, wait_until
from tests.interop.clients import (
    APACHE,
    BINARY_HEADERS,
    EVERY,
    JAVA,
    Client,
    message,
    numbered,
    numbers,
    succeeds,
    texts,
    unique,
)
from tests.interop.drivers import ClientError
from tests.interop.servers import SETTINGS, watched

pytestmark = pytest.mark.liftmq_only  # Apache 5.5 no longer reads plain_acl.yml

SHOP = {"access_key": "shop-access-key", "secret_key": "shop-secret-key"}
OPERATOR = {"access_key": "operator-access-key", "secret_key": "operator-secret-key"}
DENIED = r"(?i)code\W+16\b|ONSClientException: .*AccessKey"  # Aliyun's client shows only the remark
RULES = """\
accounts:
  - accessKey: shop-access-key
    secretKey: shop-secret-key
    defaultTopicPerm: PUB|SUB
    defaultGroupPerm: SUB
    topicPerms:
      - payments=SUB
      - audit=PUB
    groupPerms:
      - billing=DENY
  - accessKey: operator-access-key
    secretKey: operator-secret-key
    admin: true
"""


def self_signed(folder):
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    run_tool(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            *subject,
            "-out",
            certificate,
            "-keyout",
            key,
        ]
    )
    return {"tlsCertFile": certificate, "tlsKeyFile": key}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "plain_acl.yml").write_text(RULES)
    settings = {"aclEnable": True, "aclFile": folder / "plain_acl.yml", **self_signed(folder)}
    with watched(Liftmq(folder, SETTINGS | settings)) as running:
        yield running
    assert "secret-key" not in running.output


@pytest.fixture(scope="module")
def admin(driver, server):
    with contextlib.ExitStack() as cleanup:
        admin = Client(driver("java5"), server.address, cleanup, **OPERATOR).admin()
        for topic in "payments", "audit":
            admin.new_topic(queues=1, name=topic)
        yield admin


@pytest.mark.parametrize("name", EVERY + BINARY_HEADERS)
def test_a_signed_client_does_all_its_work(connect, server, admin, line, group, name):
    client = connect(name, server, **SHOP)
    admin.retire(client.consumer(line, group=group), group)
    producer, consumer = client.producer(), client.consumer(line, group=group)

    producer.send(message(line, "retried", tag="已付", properties={"failures": 1, "城市": "杭州"}))
    producer.send(message(line, "async"), mode="send_async")
    producer.send_in_transaction(
        message=message(line, "checked", properties={"local": "unknown", "check": "commit"})
    )

    assert sorted(texts(consumer.wait_for(4))) == ["async", "checked", "retried", "retried"]
    assert sorted(texts(client.consumer(line, orderly=True, sql="failures IS NULL").wait_for(2))) == [
        "async",
        "checked",
    ]


@pytest.mark.parametrize("name", APACHE)
def test_signed_batches_and_pulls(connect, server, line, name):
    client = connect(name, server, **SHOP)
    client.producer().send(*numbered(line, 10), mode="send_batch")
    assert texts(client.pull_consumer(line).wait_for(10)) == numbers(10)


@pytest.mark.parametrize("name", EVERY)
def test_a_send_needs_a_good_signature_and_the_right(connect, server, admin, line, name):
    client = connect(name, server)
    refused = [({}, line), (SHOP | {"secret_key": "a-wrong-key"}, line), (SHOP, "payments")]
    for credentials, topic in refused:
        with pytest.raises(ClientError, match=DENIED):
            client.producer(**credentials).send(message(topic, "refused"))
    assert (admin.stored(line), admin.stored("payments")) == (0, 0)


@pytest.mark.parametrize("name", JAVA)
def test_the_vip_port_is_guarded_too(connect, server, line, name):
    with pytest.raises(ClientError, match=DENIED):
        connect(name, server).producer(vip=True).send(message(line, "refused"))


@pytest.mark.parametrize("name", JAVA)
def test_reading_needs_rights_to_the_topic_and_the_group(connect, server, line, name):
    client, key = connect(name, server, **SHOP), unique("key")
    [private, public] = client.producer().send(
        message("audit", "private", keys=[key]), message(line, "public")
    )
    barred = [client.consumer("audit"), client.consumer(line, group="billing")]

    assert texts(client.consumer(line).wait_for(1)) == ["public"]
    assert [(each.queues(), each.received()) for each in barred] == [([], [])] * 2
    reader = client.admin()
    assert [reader.view(topic=line, id=id).body for id in (public.offset_id, public.id)] == [b"public"] * 2
    assert not succeeds(lambda: reader.view(topic="audit", id=private.offset_id))
    assert not succeeds(lambda: reader.query(topic="audit", key=key))


@pytest.mark.parametrize("name", JAVA)
def test_mqadmin_changes_nothing_without_an_admin_key(connect, server, admin, name):
    client, topic = connect(name, server), unique("topic")
    tools = client.home / "conf/tools.yml"

    def mqadmin(account, *words):
        tools.write_text("accessKey: {access_key}\nsecretKey: {secret_key}\n".format(**account))
        try:
            return client.mqadmin(*words)
        finally:
            tools.unlink()

    assert "CODE: 16" in mqadmin(SHOP, "updateTopic", "-c", "DefaultCluster", "-t", topic)
    assert "CODE: 16" in mqadmin(SHOP, "updateKvConfig", "-s", "space", "-k", "key", "-v", "value")
    assert topic not in admin.topics()

    assert "success" in mqadmin(OPERATOR, "updateTopic", "-c", "DefaultCluster", "-t", topic)
    admin.wait_for_topic(topic)
    assert "Exception" not in mqadmin(OPERATOR, "deleteTopic", "-c", "DefaultCluster", "-t", topic)
    assert topic not in admin.topics()
    config = mqadmin(OPERATOR, "getBrokerConfig", "-b", server.broker_address)
    assert "aclEnable" in config
    assert "secret-key" not in config


def test_a_changed_file_takes_effect_on_open_connections(connect, server, line):
    producer = connect("java5", server, access_key="new-access-key", secret_key="new-secret-key").producer()
    account = "  - {accessKey: new-access-key, secretKey: new-secret-key, defaultTopicPerm: PUB}\n"

    def may_send():
        return succeeds(lambda: producer.send(message(line, "hello")))

    assert not may_send()
    server.settings["aclFile"].write_text(RULES + account)
    wait_until(may_send)
    server.settings["aclFile"].write_text(RULES)
    wait_until(lambda: not may_send())


@pytest.mark.parametrize("name", APACHE)
def test_tls_and_plain_clients_share_a_port(connect, server, line, name):
    plain = connect(name, server, **SHOP)
    secure = connect(name, server, **SHOP, trusted_certificate=str(server.settings["tlsCertFile"]))
    plain.producer().send(message(line, "plain"))
    secure.producer().send(message(line, "secure"))

    for client in plain, secure:
        assert sorted(texts(client.consumer(line).wait_for(2))) == ["plain", "secure"]


def test_enforced_tls_turns_plain_clients_away(own_server, connect, tmp_path):
    tls = self_signed(tmp_path)
    server = own_server(tlsMode="enforcing", **tls)
    secure = {name: connect(name, server, trusted_certificate=str(tls["tlsCertFile"])) for name in APACHE}
    admin = secure["java5"].admin()
    line = admin.new_topic(queues=1)

    for name, client in secure.items():
        client.producer().send(message(line, name))
    assert not succeeds(lambda: connect("java5", server).admin().topics())

    assert texts(secure["java4"].consumer(line).wait_for(len(APACHE))) == APACHE
