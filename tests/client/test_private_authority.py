"""An authority from a plain `openssl req -x509`, under the strict default that Python has from 3.13."""

import ssl

import pytest
import trustme

from harness.wire.certificates import openssl_authority
from liftmq import Admin, UnreachableError, tls_context
from liftmq.cli.common.connection import Connection
from liftmq.config.settings import BrokerSettings
from liftmq.replication.etcd import etcd_tls
from liftmq.testing import EmbeddedServer


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    authority, certificate, key = openssl_authority(tmp_path_factory.mktemp("tls"))
    with EmbeddedServer(tls_cert_file=certificate, tls_key_file=key) as server:
        yield server.address, authority


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    create = ssl.create_default_context

    def create_strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


def test_every_context_that_liftmq_makes_trusts_it(site, monkeypatch):
    address, authority = site
    contexts = [
        tls_context(authority),
        Connection(tls_ca=authority).settings["tls"],
        etcd_tls(BrokerSettings(etcd_ca_file=authority)),
    ]
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))  # As if the system trusted it, for tls=True.
    for number, tls in enumerate([*contexts, True]):
        with Admin(address, tls=tls) as admin:
            admin.create_topic(f"orders-{number}", 1)


def test_a_callers_own_strict_context_is_told_the_cause(site):
    address, authority = site
    with (
        Admin(address, tls=ssl.create_default_context(cafile=authority)) as admin,
        pytest.raises(UnreachableError, match=r"VERIFY_X509_STRICT.*liftmq\.tls_context"),
    ):
        admin.create_topic("orders", 1)


def test_another_authority_is_still_not_trusted(site, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with (
        Admin(site[0], tls=tls_context(tmp_path / "other.pem")) as admin,
        pytest.raises(UnreachableError, match="unable to get local issuer"),
    ):
        admin.create_topic("orders", 1)
