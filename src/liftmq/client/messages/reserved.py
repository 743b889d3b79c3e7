"""The property names that the SDK refuses from a sender, and keeps apart from the sender's on receipt."""

from typing import Final

from liftmq.protocol.message import reserved

RESERVED: Final = reserved.RESERVED - reserved.SET_BY_NAME
