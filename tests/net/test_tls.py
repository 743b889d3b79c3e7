import contextlib
import ssl

import pytest
from cryptography.hazmat.primitives import serialization

from liftmq.config.settings import BrokerSettings
from liftmq.errors import StartError
from liftmq.net.certificates import self_signed_pem
from liftmq.net.tls_server import server_tls
from liftmq.protocol.errors import MalformedError


def write_pair(folder):
    for name, pem in zip(("cert.pem", "key.pem"), self_signed_pem(), strict=True):
        (folder / name).write_bytes(pem)
    return BrokerSettings(tls_cert_file=folder / "cert.pem", tls_key_file=folder / "key.pem")


class Client:
    """Talks to a session a few bytes at a time."""

    def __init__(self, tls, trusted, version=ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=trusted)
        context.maximum_version = version
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.end = context.wrap_bio(self.incoming, self.outgoing, server_hostname="localhost")
        self.server = tls.accept()
        for _ in range(3):
            with contextlib.suppress(ssl.SSLWantReadError):
                self.end.do_handshake()
            assert self.exchange() == b""

    def exchange(self, reply=b""):
        received = b"".join(self.server.decrypt(piece) for piece in iter(lambda: self.outgoing.read(97), b""))
        self.incoming.write(self.server.encrypt(reply))
        return received


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_session_from_hello_to_goodbye(tmp_path, version):
    settings = write_pair(tmp_path)
    client = Client(server_tls(settings), settings.tls_cert_file.read_text(), version)
    client.end.write(b"request" * 10_000)
    assert client.exchange(b"reply") == b"request" * 10_000
    assert client.end.read() == b"reply"
    with pytest.raises(ssl.SSLWantReadError):
        client.end.unwrap()
    client.exchange(b"too late")
    client.end.unwrap()
    with pytest.raises(MalformedError, match="after ending"):
        client.server.decrypt(b"more")


def test_bytes_that_only_start_like_tls_are_refused():
    session = server_tls(BrokerSettings()).accept()
    with pytest.raises(MalformedError, match="TLS failed"):
        session.decrypt(b"\x16" + bytes(100))
    assert b"reply" not in session.encrypt(b"reply")


def test_a_renewed_certificate_is_picked_up_and_a_broken_one_is_not(tmp_path, caplog):
    tls = server_tls(write_pair(tmp_path))
    renewed = write_pair(tmp_path).tls_cert_file.read_text()
    assert Client(tls, renewed).end.version() == "TLSv1.3"
    (tmp_path / "key.pem").unlink()
    assert [Client(tls, renewed).end.version() for _ in range(2)] == ["TLSv1.3"] * 2
    assert caplog.text.count("previous certificate stays") == 1


def lock_with_passphrase(path):
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"passphrase")
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text("text"), "not a PEM"),
        (lambda path: path.write_bytes(self_signed_pem()[1]), "not the certificate's"),
        (lock_with_passphrase, "has a passphrase"),
    ],
)
def test_an_unusable_key_stops_the_start(tmp_path, damage, cause):
    settings = write_pair(tmp_path)
    damage(settings.tls_key_file)
    with pytest.raises(StartError, match=cause):
        server_tls(settings)


def test_disabled_offers_no_tls():
    assert server_tls(BrokerSettings(tls_mode="disabled")) is None


def test_large_data_passes_through_the_buffers_in_slices(tmp_path):
    settings = write_pair(tmp_path)
    client = Client(server_tls(settings), settings.tls_cert_file.read_text())
    server, data, sizes = client.server, bytes(range(256)) * 4096, []
    session = server._session

    class Watched:
        def read(self, size):
            sizes.append(server._incoming.pending)
            return session.read(size)

        def write(self, piece):
            session.write(piece)
            sizes.append(server._outgoing.pending)

    server._session = Watched()
    client.end.write(data)
    assert server.decrypt(client.outgoing.read()) == data
    client.incoming.write(server.encrypt(data))
    assert b"".join(client.end.read(16_384) for _ in range(64)) == data
    assert max(sizes) < 40_000
