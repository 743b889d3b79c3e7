"""The JSON header's shape. It stays uncompiled, because msgspec needs ordinary classes."""

from typing import Annotated

import msgspec

from liftmq.protocol.errors import MalformedError

_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]


class JsonHeader(msgspec.Struct, gc=False, omit_defaults=True):
    """`Command` without its body, as JSON has it."""

    code: _Int32
    ext_fields: dict[str, str] | None = msgspec.field(default=None, name="extFields")
    flag: _Int32 | None = None
    language: str | None = None
    opaque: _Int32 | None = None
    remark: str | None = None
    version: _Int32 | None = None


class _LooseHeader(JsonHeader):
    """The C++ client writes some field values as JSON numbers."""

    ext_fields: dict[str, str | int | bool | None] | None = msgspec.field(  # type: ignore[assignment]
        default=None, name="extFields"
    )


decode_json_header = msgspec.json.Decoder(JsonHeader).decode
encode_json = msgspec.json.Encoder().encode
_decode_loose = msgspec.json.Decoder(_LooseHeader).decode

# What msgspec raises for bad JSON, bad UTF-8 and endless nesting.
JSON_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)


def decode_loose_json_header(data: bytes) -> JsonHeader:
    try:
        header = _decode_loose(data.decode("utf-8", "replace"))
    except JSON_ERRORS as error:
        raise MalformedError(f"the JSON header is not valid: {error}") from None
    header.ext_fields = {
        name: value if isinstance(value, str) else encode_json(value).decode()
        for name, value in (header.ext_fields or {}).items()
        if value is not None
    }
    return header
