"""The few calls that failover makes to etcd 3.4 or later, through its JSON gateway."""

import ssl
from typing import Any, TypeVar

import aiohttp
import msgspec

from liftmq.config.settings import BrokerSettings
from liftmq.errors import LiftmqError, StartError
from liftmq.net.tls_client import tls_context
from liftmq.protocol.errors import quoted

_TIMEOUT_S = 1.0
_BAD_REQUEST, _FORBIDDEN, _NOT_FOUND = 400, 403, 404

_NEEDS_GATEWAY = (
    ". Its JSON gateway is off, as it is by default under --config-file: "
    "add `enable-grpc-gateway: true` to etcd's file, and restart etcd"
)
_NEEDS_NAMELESS_CERTIFICATE = (
    ". With authentication on, its JSON gateway turns down a client certificate that has a Common Name: "
    "issue etcdCertFile without one, and set etcdUser and etcdPassword"
)
_NEEDS_USER = ". If its authentication is on, set etcdUser and etcdPassword"
_NEEDS_TLS = ". If it serves TLS, set etcdCaFile"

T = TypeVar("T")


class EtcdError(LiftmqError):
    """A call to etcd failed. If it was a change, it may or may not have been made."""


class Entry(msgspec.Struct):
    """One key in etcd."""

    key: bytes
    mod_revision: int
    value: bytes = b""
    lease: int = 0


class _Range(msgspec.Struct):
    kvs: list[Entry] = []


class _Outcome(msgspec.Struct):
    succeeded: bool = False


class _Lease(msgspec.Struct, rename="upper"):
    id: int = 0
    ttl: int = 0


class _Renewal(msgspec.Struct):
    result: _Lease


class _Login(msgspec.Struct):
    token: str


class Etcd:
    """A client of etcd. It does not retry: after a failure, the next call goes to the next endpoint."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._settings = settings
        self._endpoints = list(settings.etcd_endpoints)
        self._tls = etcd_tls(settings)
        self._token: str | None = None
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S))

    async def close(self) -> None:
        await self._session.close()

    async def entries(self, prefix: bytes) -> list[Entry]:
        after = prefix[:-1] + bytes([prefix[-1] + 1])
        return (await self._call("kv/range", {"key": prefix, "range_end": after}, _Range)).kvs

    async def swap(self, key: bytes, revision: int, value: bytes, lease: int = 0) -> bool:
        """Put a value if the key was last changed at `revision`, which is 0 for a key that is absent."""
        compare = {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}
        put = {"request_put": {"key": key, "value": value, "lease": str(lease)}}
        return (await self._call("kv/txn", {"compare": [compare], "success": [put]}, _Outcome)).succeeded

    async def grant(self, ttl_s: int) -> int:
        return (await self._call("lease/grant", {"TTL": ttl_s}, _Lease)).id

    async def renew(self, lease: int) -> bool:
        """False if the lease has run out."""
        return (await self._call("lease/keepalive", {"ID": str(lease)}, _Renewal)).result.ttl > 0

    async def revoke(self, lease: int) -> None:
        await self._call("lease/revoke", {"ID": str(lease)}, _Outcome, allowed=_NOT_FOUND)

    async def _call(self, path: str, request: dict[str, Any], shape: type[T], allowed: int = 200) -> T:
        endpoint, settings = self._endpoints[0], self._settings
        try:
            if settings.etcd_user and self._token is None:
                login = {"name": settings.etcd_user, "password": settings.etcd_password}
                self._token = (await self._post(endpoint, "auth/authenticate", login, _Login, 200)).token
            return await self._post(endpoint, path, request, shape, allowed)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, EtcdError) as error:
            self._token = None
            if self._endpoints[0] == endpoint:
                self._endpoints.append(self._endpoints.pop(0))
            cause = str(error) or "no answer in time"
            if isinstance(error, aiohttp.ServerDisconnectedError) and not self._tls:
                cause += _NEEDS_TLS
            raise EtcdError(f"etcd at {endpoint} failed: {cause}") from None

    async def _post(
        self, endpoint: str, path: str, request: dict[str, Any], shape: type[T], allowed: int
    ) -> T:
        async with self._session.post(
            f"{'https' if self._tls else 'http'}://{endpoint}/v3/{path}",
            data=msgspec.json.encode(request),
            headers={"Authorization": self._token} if self._token else None,
            ssl=self._tls or True,
            allow_redirects=False,
        ) as response:
            body = await response.read()
        is_from_gateway = response.content_type == "application/json"
        if response.status != 200 and not (response.status == allowed and is_from_gateway):
            said = quoted(body.decode(errors="replace").strip())
            raise EtcdError(said + self._remedy(response.status, is_from_gateway))
        return msgspec.json.decode(body, type=shape, strict=False)  # It writes 64-bit numbers as text.

    def _remedy(self, status: int, is_from_gateway: bool) -> str:
        """Advice to add to an error. etcd's own text names no remedy for a wrong set-up."""
        if is_from_gateway:
            is_anonymous = status in (_BAD_REQUEST, _FORBIDDEN) and not self._settings.etcd_user
            return _NEEDS_USER if is_anonymous else ""
        if status == _NOT_FOUND:
            return _NEEDS_GATEWAY
        if status == _BAD_REQUEST and self._settings.etcd_cert_file:
            return _NEEDS_NAMELESS_CERTIFICATE
        return _NEEDS_TLS if status == _BAD_REQUEST and not self._tls else ""


def etcd_tls(settings: BrokerSettings) -> ssl.SSLContext | None:
    if settings.etcd_ca_file is None:
        return None
    try:
        context = tls_context(settings.etcd_ca_file)
        if settings.etcd_cert_file is not None:
            context.load_cert_chain(settings.etcd_cert_file, settings.etcd_key_file, password="")
    except OSError as error:
        raise StartError(
            f"Cannot load etcdCaFile, etcdCertFile or etcdKeyFile ({error}): name unencrypted PEM files."
        ) from None
    return context
