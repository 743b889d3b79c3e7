"""How a server calls name servers and brokers: with the cluster's credentials, and TLS if it is enforced."""

import ssl

from liftmq.config.settings import GIB, MIB, BrokerSettings, RoleSettings
from liftmq.errors import LiftmqError
from liftmq.net.channel import Channel, CloseHandler, Credentials
from liftmq.net.errors import ServerError
from liftmq.protocol.codes import Status

# The largest record that any maxMessageSize allows, with the records that a batch may hold before it.
_MAX_FRAME = GIB + 4 * MIB


async def dial(settings: BrokerSettings, address: str, on_close: CloseHandler | None = None) -> Channel:
    return await Channel.connect(
        address,
        credentials=cluster_credentials(settings),
        tls=cluster_tls(settings),
        on_close=on_close,
        max_frame=_MAX_FRAME,
    )


def cluster_credentials(settings: RoleSettings) -> Credentials | None:
    key = settings.cluster_access_key
    return Credentials(key, settings.cluster_secret_key) if key else None


def cluster_tls(settings: RoleSettings) -> ssl.SSLContext | None:
    return unverified_tls_context() if settings.tls_mode == "enforcing" else None


def cause_of(error: LiftmqError) -> str:
    """The error's text, with the remedy if the other server denied access."""
    if isinstance(error, ServerError) and error.status == Status.NO_PERMISSION:
        return f"{error}. Set clusterAccessKey and clusterSecretKey to a pair that it takes as an admin's"
    return str(error)


def unverified_tls_context() -> ssl.SSLContext:
    """Encrypts without checking the certificate, as Apache's brokers do: it may well be self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
