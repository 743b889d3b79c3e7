"""A receipt handle holds all that any proxy needs to settle a message."""

from liftmq.protocol.errors import quoted
from liftmq.protocol.extensions.pop import ReceiptHandle
from liftmq.proxy import wire
from liftmq.proxy.codec.failures import Failure


def encode_handle(broker_name: str, receipt: ReceiptHandle) -> str:
    return f"{broker_name} {receipt[0]} {receipt[1]} {receipt[2]} {receipt[3]}"


def _number(text: str) -> int:
    number = int(text)
    if not -(2**31) <= number < 2**63:
        raise ValueError
    return number


def decode_handle(handle: str) -> tuple[str, ReceiptHandle]:
    try:
        name, queue_id, offset, ticket, expires = handle.split(" ", 4)
        return name, ReceiptHandle(_number(queue_id), _number(offset), _number(ticket), _number(expires))
    except ValueError:
        raise Failure(wire.INVALID_RECEIPT_HANDLE, f"{quoted(handle)} is not a receipt handle") from None
