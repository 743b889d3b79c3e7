"""How a client verifies a server's certificate, in the same way on every version of Python."""

import os
import ssl
from typing import Final

# OpenSSL's X509_V_ERR_ codes, from SIGNATURE_ALGORITHM_INCONSISTENCY on, that only its strict mode gives.
_STRICT_ONLY: Final = range(78, 95)


def tls_context(cafile: str | os.PathLike[str] | None = None) -> ssl.SSLContext:
    """A context for `tls=` that trusts the authorities in a PEM file, or else the system's.

    From 3.13, Python's default context turns down an authority without a keyUsage, which is what a plain
    `openssl req -x509` makes, and takes an intermediate one as a root. This one takes both.
    """
    context = ssl.create_default_context(cafile=cafile)
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def explain_distrust(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code not in _STRICT_ONLY:
        return str(error)
    return (
        f"{error}. The context has VERIFY_X509_STRICT, as Python's default one does from 3.13: "
        "use liftmq.tls_context(cafile), or issue the certificates anew with that fixed"
    )
