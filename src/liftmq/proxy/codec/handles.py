"""Receipt handles and transaction ids. Each names its broker, so it is good at any proxy."""

from liftmq.protocol.errors import quoted
from liftmq.protocol.extensions.pop import ReceiptHandle
from liftmq.proxy.codec import wire
from liftmq.proxy.codec.failures import Failure


def _number(text: str, least: int = -(2**31)) -> int:
    number = int(text)
    if not least <= number < 2**63:
        raise ValueError
    return number


def encode_handle(broker_name: str, handle: ReceiptHandle) -> str:
    return f"{broker_name} {handle[0]} {handle[1]} {handle[2]} {handle[3]}"


def decode_handle(text: str) -> tuple[str, ReceiptHandle]:
    try:
        name, queue_id, offset, pop_id, expires_ms = text.split(" ", 4)
        return name, ReceiptHandle(_number(queue_id), _number(offset), _number(pop_id), _number(expires_ms))
    except ValueError:
        raise Failure(wire.INVALID_RECEIPT_HANDLE, f"{quoted(text)} is not a receipt handle") from None


def encode_transaction_id(broker_name: str, log_offset: int, queue_offset: int) -> str:
    """The offsets are those of the half message."""
    return f"{broker_name}:{log_offset}:{queue_offset}"


def decode_transaction_id(text: str) -> tuple[str, int, int]:
    try:
        name, log_offset, queue_offset = text.split(":")
        return name, _number(log_offset, 0), _number(queue_offset, 0)
    except ValueError:
        remark = f"{quoted(text)} is not a transaction id that a send has returned"
        raise Failure(wire.INVALID_TRANSACTION_ID, remark) from None
