"""RocketMQ's request signature: HMAC-SHA1 over the field values in name order, then the body."""

import base64
import hmac
from collections.abc import Collection
from typing import Final

from liftmq.protocol.remoting.command import Command

# The security token of a request that is made for someone else, so that no white list vouches for it.
RELAYED: Final = "liftmq-relayed"


def signature(command: Command, secret_key: str, unsigned: Collection[str] = ()) -> str:
    fields = command.fields
    values = "".join(fields[name] for name in sorted(fields) if name != "Signature" and name not in unsigned)
    digest = hmac.new(secret_key.encode(), values.encode(), "sha1")
    digest.update(command.body)
    return base64.b64encode(digest.digest()).decode()


def sign(command: Command, access_key: str, secret_key: str, security_token: str | None = None) -> None:
    command.fields["AccessKey"] = access_key
    if security_token:
        command.fields["SecurityToken"] = security_token
    command.fields["Signature"] = signature(command, secret_key)
