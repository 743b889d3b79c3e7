"""Receipt handles and transaction ids. Each names its broker, so it is good at any proxy."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from liftmq.protocol.errors import quoted
from liftmq.protocol.extensions.pop import ReceiptHandle
from liftmq.proxy.codec import wire
from liftmq.proxy.codec.failures import Failure

_SPACE: Final = 0x20
_MINUS: Final = 0x2D
_ZERO: Final = 0x30
_new_tuple: Final = tuple.__new__  # A named tuple's own constructor is interpreted.


def _number(text: str, least: int = -(2**31)) -> int:
    number = int(text)
    if number < least or number >> 63 > 0:
        raise ValueError
    return number


def _write_decimal(out: BytesWriter, number: i64) -> None:
    if number < 0:
        out.append(_MINUS)
        number = -number
    if number >= 10:
        _write_decimal(out, number // 10)
    out.append(u8(_ZERO + number % 10))


def new_handle(queue_id: int, offset: int, pop_id: int, expires_ms: int) -> ReceiptHandle:
    return _new_tuple(ReceiptHandle, (queue_id, offset, pop_id, expires_ms))


def encode_handle(broker_name: str, handle: ReceiptHandle) -> str:
    out = BytesWriter()
    out.write(broker_name.encode())
    for index in range(4):
        out.append(_SPACE)
        _write_decimal(out, handle[index])
    return out.getvalue().decode()


def decode_handle(text: str) -> tuple[str, ReceiptHandle]:
    try:
        name, queue_id, offset, pop_id, expires_ms = text.split(" ", 4)
        return name, new_handle(_number(queue_id), _number(offset), _number(pop_id), _number(expires_ms))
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
