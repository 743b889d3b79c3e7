"""A real etcd that liftmq cannot use as it is set up: the message names a remedy, which works."""

import asyncio
import json
import ssl

import pytest
import trustme

from harness.servers.etcd import Etcd
from liftmq.config.settings import BrokerSettings
from liftmq.replication import etcd as client

pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(client, "_TIMEOUT_S", 30)


def write_and_read(server, **settings):
    async def use():
        etcd = client.Etcd(BrokerSettings(etcd_endpoints=(server.address,), **settings))
        try:
            await etcd.swap(b"/key", 0, b"value")
            return [entry.value for entry in await etcd.entries(b"/")]
        finally:
            await etcd.close()

    return asyncio.run(use())


def test_a_config_file_leaves_the_gateway_off(tmp_path):
    with (
        Etcd(tmp_path / "off").from_config_file() as server,
        pytest.raises(client.EtcdError, match="add `enable-grpc-gateway: true`"),
    ):
        write_and_read(server)
    with Etcd(tmp_path / "on").from_config_file(**{"enable-grpc-gateway": True}) as server:
        assert write_and_read(server) == [b"value"]


def test_authentication_with_client_certificates(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    ca, own, named, nameless = (tmp_path / f"{name}.pem" for name in ("ca", "etcd", "named", "nameless"))
    authority.cert_pem.write_to_path(ca)
    for path, name in ((own, None), (named, "root"), (nameless, None)):
        authority.issue_cert("127.0.0.1", common_name=name).private_key_and_cert_chain_pem.write_to_path(path)
    authority.configure_trust(context)
    context.load_cert_chain(nameless)
    options = (f"--cert-file={own}", f"--key-file={own}", f"--trusted-ca-file={ca}", "--client-cert-auth")
    with Etcd(tmp_path / "etcd", *options, context=context) as server:
        assert write_and_read(server, etcd_ca_file=ca, etcd_cert_file=named) == [b"value"]
        for path, request in [
            ("user/add", {"name": "root", "password": "hush"}),
            ("role/add", {"name": "root"}),
            ("user/grant", {"user": "root", "role": "root"}),
            ("enable", {}),
        ]:
            server.post(f"auth/{path}", json.dumps(request).encode())
        login = {"etcd_user": "root", "etcd_password": "hush"}
        for settings, remedy in [
            ({}, "set etcdCaFile"),
            ({"etcd_ca_file": ca, "etcd_cert_file": named}, "issue etcdCertFile without one"),
            ({"etcd_ca_file": ca, "etcd_cert_file": named, **login}, "issue etcdCertFile without one"),
            ({"etcd_ca_file": ca, "etcd_cert_file": nameless}, "authentication is on, set etcdUser"),
        ]:
            with pytest.raises(client.EtcdError, match=remedy):
                write_and_read(server, **settings)
        assert write_and_read(server, etcd_ca_file=ca, etcd_cert_file=nameless, **login) == [b"value"]
