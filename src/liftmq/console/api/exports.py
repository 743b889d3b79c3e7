"""Messages as a file to download, written as they are read."""

import contextlib
import csv
import io
import re
from collections.abc import AsyncIterator
from typing import Final, Literal

import msgspec
from aiohttp import web

from liftmq.client.admin_types import StoredMessage
from liftmq.client.messages.json_form import as_exact_json, as_json

Format = Literal["jsonl", "csv"]

MEDIA: Final = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_COLUMNS: Final = ("id", "topic", "tag", "keys", "retries", "born_at", "stored_at", "body", "body_base64")
# What makes a spreadsheet take a cell for a formula, in half and in full width.
_FORMULA: Final = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[-=+@－＝＋＠]")


async def stream(
    request: web.Request, name: str, kind: Format, messages: AsyncIterator[StoredMessage]
) -> web.StreamResponse:
    message = await anext(messages, None)  # A refusal comes now, while it can still be a status.
    file_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    response = web.StreamResponse(
        headers={"Content-Disposition": f'attachment; filename="{file_name}.{kind}"'}
    )
    response.content_type, response.charset = MEDIA[kind], "utf-8"
    await response.prepare(request)
    with contextlib.suppress(ConnectionResetError):  # The download was cancelled.
        if kind == "csv":  # Excel needs the mark to read UTF-8.
            await response.write(b"\xef\xbb\xbf" + _csv_line(list(_COLUMNS)))
        while message is not None:
            await response.write(_csv_row(message) if kind == "csv" else _json_line(message))
            message = await anext(messages, None)
        await response.write_eof()
    return response


def _json_line(message: StoredMessage) -> bytes:
    # Some readers end a line at these too.
    line = msgspec.json.encode(as_exact_json(message))
    for each in "\x85\u2028\u2029":
        line = line.replace(each.encode(), b"\\u%04x" % ord(each))
    return line + b"\n"


def _csv_row(message: StoredMessage) -> bytes:
    fields = msgspec.to_builtins(as_json(message)) | {"keys": " ".join(message.keys)}
    return _csv_line(["" if fields[name] is None else str(fields[name]) for name in _COLUMNS])


def _csv_line(cells: list[str]) -> bytes:
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerow("'" + c if _FORMULA.match(c) else c for c in cells)
    return out.getvalue().encode()
