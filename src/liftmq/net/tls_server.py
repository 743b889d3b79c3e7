"""The server's side of TLS. It works on bytes in memory, so that one port can take plain connections too."""

import functools
import logging
import ssl
from pathlib import Path
from typing import Final, NoReturn

from liftmq.config.settings import RoleSettings
from liftmq.errors import StartError
from liftmq.protocol.errors import MalformedError

# One TLS record. A MemoryBIO never shrinks, so bytes pass through it a slice at a time.
_SLICE: Final = 16 * 1024
_HANDSHAKE: Final = 0x16  # The first byte that a TLS client sends.

log = logging.getLogger(__name__)


class TlsSession:
    """One connection's TLS session. The connection itself reads and writes the socket."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._is_over = False

    def decrypt(self, data: bytes) -> bytes:
        """Raises MalformedError when the session is over or broken."""
        if self._is_over:
            raise MalformedError("it sent more after ending its TLS session")
        pieces: list[bytes] = []
        for start in range(0, len(data), _SLICE):
            if not self._is_over:
                self._incoming.write(data[start : start + _SLICE])
                self._read_into(pieces)
        return b"".join(pieces)

    def _read_into(self, pieces: list[bytes]) -> None:
        try:
            while piece := self._session.read(_SLICE):
                pieces.append(piece)
            self._is_over = True
            self._session.unwrap()  # The client has sent close_notify, and may wait for ours.
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._is_over = True
            raise MalformedError(f"TLS failed ({error.reason})") from None

    def encrypt(self, data: bytes) -> bytes:
        """The bytes to write: any handshake messages that are waiting, and then `data`."""
        pieces = [self._outgoing.read()]
        if not self._is_over:
            for start in range(0, len(data), _SLICE):
                self._session.write(data[start : start + _SLICE])
                pieces.append(self._outgoing.read())
        return b"".join(pieces)


class ServerTls:
    """A port's certificate. It is checked at start, and reloaded for new connections when it changes."""

    def __init__(self, settings: RoleSettings) -> None:
        self.is_required = settings.tls_mode == "enforcing"
        certificate = settings.tls_cert_file
        self._files = (certificate, settings.tls_key_file or certificate) if certificate else None
        self._loaded_ns = self._change_times_ns()
        self._context = load_certificate(*self._files) if self._files else None

    def accept(self) -> TlsSession:
        if self._files and (changed_ns := self._change_times_ns()) != self._loaded_ns:
            self._loaded_ns = changed_ns
            try:
                self._context = load_certificate(*self._files)
            except StartError as error:
                log.error("The previous certificate stays in use. %s", error)
            else:
                log.info("Reloaded the certificate from %s", self._files[0])
        try:
            return TlsSession(self._context or _self_signed())
        except (OSError, StartError) as error:
            raise MalformedError(f"no certificate could be made ({error}): set tlsCertFile") from None

    def _change_times_ns(self) -> list[int]:
        try:
            return [path.stat().st_ctime_ns for path in self._files or ()]
        except OSError:
            return []


def server_tls(settings: RoleSettings) -> ServerTls | None:
    return None if settings.tls_mode == "disabled" else ServerTls(settings)


def tls_session_for(first_bytes: bytes, tls: ServerTls | None) -> TlsSession | None:
    """TLS and plaintext share a port, so a connection's first byte decides. None means plaintext."""
    if tls is not None and first_bytes[0] == _HANDSHAKE:
        return tls.accept()
    if tls is not None and tls.is_required:
        raise MalformedError("it does not use TLS, and tlsMode is enforcing")
    return None


def load_certificate(certificate: Path, key: Path, prefix: str = "tls") -> ssl.SSLContext:
    """`prefix` begins the two config keys that an error names, as in tlsCertFile and tlsKeyFile."""

    def refuse_passphrase() -> NoReturn:  # Otherwise OpenSSL would ask at the terminal.
        raise StartError(f"The key in {key} has a passphrase: remove it with `openssl pkey`.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["h2"])  # gRPC clients insist on it, and Remoting clients do not ask.
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except OSError as error:
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            is_mismatch = error.reason in (
                "KEY_VALUES_MISMATCH",
                "KEY_TYPE_MISMATCH",
                "NO_CERTIFICATE_ASSIGNED",
            )
            cause = (
                "the key is not the certificate's" if is_mismatch else "not a PEM certificate and a PEM key"
            )
        files = f"{prefix}CertFile {certificate} with {prefix}KeyFile {key}"
        raise StartError(f"Cannot use {files}: {cause}.") from None
    return context


@functools.cache
def _self_signed() -> ssl.SSLContext:
    """Made for the first TLS client, because the imports alone would slow every start."""
    import tempfile

    from liftmq.net.certificates import self_signed_pem

    # OpenSSL takes a key only from a file. The folder is private, and gone a moment later.
    with tempfile.TemporaryDirectory(prefix="liftmq-") as folder:
        path = Path(folder, "server.pem")
        path.write_bytes(b"".join(self_signed_pem()))
        context = load_certificate(path, path)
    log.info("TLS uses a self-signed certificate, which clients cannot verify: tlsCertFile sets a real one")
    return context
