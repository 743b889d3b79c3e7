"""The fields that every send needs, from a decoded header or straight from its JSON."""

from typing import Final

from librt.strings import BytesWriter, read_i8
from mypy_extensions import i64, mypyc_attr, u8

from liftmq.protocol.codes import Request
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.scanning import (
    BACKSLASH,
    FAILED,
    QUOTE,
    HeaderScanner,
    Scanned,
    after_text,
    opens_with,
    spells,
)
from liftmq.protocol.remoting.send_fields import send_fields_of

_OPENING: Final = b'{"code":310,"extFields":{'
_BATCH_OPENING: Final = b'{"code":320,"extFields":{'

_TOPIC: Final = 1
_QUEUE: Final = 2


@mypyc_attr(acyclic=True)
class SendHeader:
    """What an ordinary send needs of its header."""

    def __init__(self) -> None:
        self.topic = ""
        self.queue_id = 0
        self.sys_flag = 0
        self.born_time_ms = 0
        self.flag = 0
        self.reconsume_times = 0
        self.is_batch = False
        self.properties = b""


def read_send_header(request: Command) -> SendHeader:
    names = send_fields_of(request.code)
    header = SendHeader()
    header.topic = request.text(names.topic)
    header.queue_id = request.int32(names.queue_id)
    header.sys_flag = request.int32(names.sys_flag, 0)
    header.born_time_ms = request.int64(names.born_time_ms, 0)
    header.flag = request.int32(names.flag, 0)
    header.reconsume_times = request.int32(names.reconsume_times, 0)
    header.is_batch = request.boolean(names.is_batch) or request.code == Request.SEND_BATCH_MESSAGE
    header.properties = request.fields.get(names.properties, "").encode()
    return header


@mypyc_attr(acyclic=True)
class ScannedSend(Scanned):
    """A send whose `header` is filled in already."""

    def __init__(self, code: int, header: SendHeader, data: bytes, start: i64, end: i64) -> None:
        super().__init__(code, data, start, end)
        self.header = header


class SendScanner(HeaderScanner):
    """Scans sends and batches whose fields have the single-letter names."""

    def __init__(self) -> None:
        super().__init__(_TOPIC | _QUEUE)
        self._header = SendHeader()
        self._unescaped = BytesWriter()

    def scan(self, data: bytes, start: i64, end: i64) -> Scanned | None:
        if opens_with(data, start, end, _OPENING):
            code = Request.SEND_MESSAGE_V2
        elif opens_with(data, start, end, _BATCH_OPENING):
            code = Request.SEND_BATCH_MESSAGE
        else:
            return None
        header = self._header = SendHeader()
        send = ScannedSend(code, header, data, start, end)
        if not self.fill(send, start + len(_OPENING)):
            return None
        if code == Request.SEND_BATCH_MESSAGE:
            header.is_batch = True
        return send

    def field(self, data: bytes, name: i64, at: i64, last: i64) -> i64:
        header = self._header
        letter: i64 = 0
        if at == name + 4:
            letter = data[name]
        if letter == 0x69:  # i
            after = self._unescape(data, at, last)
            header.properties = self._unescaped.getvalue()
            return after
        if 0x65 <= letter <= 0x6A:
            after = self.quoted_integer(data, at, last, letter != 0x67)
            if letter == 0x65:  # e
                header.queue_id = self.number
                self.found |= _QUEUE
            elif letter == 0x66:  # f
                header.sys_flag = self.number
            elif letter == 0x67:  # g
                header.born_time_ms = self.number
            elif letter == 0x68:  # h
                header.flag = self.number
            else:  # j
                header.reconsume_times = self.number
            return after
        after = after_text(data, at, last)
        if after != FAILED and letter == 0x62:  # b
            header.topic = data[at : after - 1].decode("ascii")
            self.found |= _TOPIC
        elif after != FAILED and letter == 0x6D:  # m
            header.is_batch = spells(data, at, after - 1, b"true") or (after == at + 2 and data[at] == 0x31)
        return after

    def _unescape(self, data: bytes, at: i64, last: i64) -> i64:
        """ASCII text in which only the two separators are escaped."""
        out = self._unescaped
        out.truncate(0)
        while at < last:
            byte = i64(read_i8(data, at))
            if byte == QUOTE:
                return at + 1
            if byte == BACKSLASH:
                if (
                    at + 6 >= last
                    or not spells(data, at + 1, at + 5, b"u000")
                    or not 0x31 <= data[at + 5] <= 0x32
                ):
                    return FAILED
                at += 5
                byte = i64(data[at]) - 0x30
            elif byte < 0x20:
                return FAILED
            out.append(u8(byte))
            at += 1
        return FAILED
