"""The fields of a pull, from a decoded header or straight from its JSON."""

from typing import Final

from mypy_extensions import i64, mypyc_attr

from liftmq.protocol.codes import PullFlag, Request
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.scanning import FAILED, HeaderScanner, Scanned, after_text, opens_with, spells

_OPENING: Final = b'{"code":11,"extFields":{'

# liftmq's own field in pulls and commits. It holds a position's stamp, which names the topic generation, the
# reset and the master's run that the position belongs to. A client returns the last value that a reply gave
# it, or NO_GENERATION for a position that it has just been given.
GENERATION: Final = "generation"
NO_GENERATION: Final = "0"

# A bit for each field that the scanner must find.
_GROUP: Final = 1
_TOPIC: Final = 2
_QUEUE: Final = 4
_OFFSET: Final = 8
_COUNT: Final = 16
_FLAGS: Final = 32
_COMMIT: Final = 64


@mypyc_attr(acyclic=True)
class PullHeader:
    """`flags` says whether `commit_offset`, `hold_ms` and the filter apply."""

    def __init__(self) -> None:
        self.group = ""
        self.topic = ""
        self.queue_id = 0
        self.offset = 0
        self.max_count = 0
        self.max_bytes = 0
        self.flags = 0
        self.commit_offset = 0
        self.hold_ms = 0
        self.filter_kind: str | None = None
        self.expression: str | None = None
        self.subscription_version = 0
        self.generation = ""


def read_pull_header(request: Command) -> PullHeader:
    header = PullHeader()
    header.group = request.text("consumerGroup")
    header.flags = request.int32("sysFlag")
    header.topic = request.text("topic")
    header.queue_id = request.int32("queueId")
    header.offset = request.int64("queueOffset")
    header.max_count = request.int32("maxMsgNums")
    header.max_bytes = request.int32("maxMsgBytes", 0)
    header.commit_offset = request.int64("commitOffset", None if header.flags & PullFlag.COMMIT_OFFSET else 0)
    header.hold_ms = request.int64("suspendTimeoutMillis", 0)
    header.filter_kind = request.fields.get("expressionType")
    header.expression = request.fields.get("subscription")
    header.subscription_version = request.int64("subVersion", 0)
    header.generation = request.fields.get(GENERATION, "")
    return header


@mypyc_attr(acyclic=True)
class ScannedPull(Scanned):
    """A pull request whose header has already been read."""

    def __init__(self, header: PullHeader, data: bytes, start: i64, end: i64) -> None:
        super().__init__(Request.PULL_MESSAGE, data, start, end)
        self.header = header


class PullScanner(HeaderScanner):
    """Reads a pull's JSON header without building a dict. Any unusual form is left to the JSON decoder."""

    def __init__(self) -> None:
        super().__init__(_GROUP | _TOPIC | _QUEUE | _OFFSET | _COUNT | _FLAGS | _COMMIT)
        self._header = PullHeader()

    def scan(self, data: bytes, start: i64, end: i64) -> Scanned | None:
        if not opens_with(data, start, end, _OPENING):
            return None
        self._header = PullHeader()
        pull = ScannedPull(self._header, data, start, end)
        return pull if self.fill(pull, start + len(_OPENING)) else None

    def field(self, data: bytes, name: i64, at: i64, last: i64) -> i64:
        header, name_end = self._header, at - 3
        if spells(data, name, name_end, b"queueId"):
            after = self.quoted_integer(data, at, last, True)
            header.queue_id = self.number
            self.found |= _QUEUE
        elif spells(data, name, name_end, b"queueOffset"):
            after = self.quoted_integer(data, at, last, False)
            header.offset = self.number
            self.found |= _OFFSET
        elif spells(data, name, name_end, b"maxMsgNums"):
            after = self.quoted_integer(data, at, last, True)
            header.max_count = self.number
            self.found |= _COUNT
        elif spells(data, name, name_end, b"sysFlag"):
            after = self.quoted_integer(data, at, last, True)
            header.flags = self.number
            self.found |= _FLAGS
        elif spells(data, name, name_end, b"commitOffset"):
            after = self.quoted_integer(data, at, last, False)
            header.commit_offset = self.number
            self.found |= _COMMIT
        elif spells(data, name, name_end, b"maxMsgBytes"):
            after = self.quoted_integer(data, at, last, True)
            header.max_bytes = self.number
        elif spells(data, name, name_end, b"suspendTimeoutMillis"):
            after = self.quoted_integer(data, at, last, False)
            header.hold_ms = self.number
        elif spells(data, name, name_end, b"subVersion"):
            after = self.quoted_integer(data, at, last, False)
            header.subscription_version = self.number
        else:
            after = after_text(data, at, last)
            if after != FAILED:
                self._note_text(data, name, at, after - 1)
        return after

    def _note_text(self, data: bytes, name: i64, start: i64, end: i64) -> None:
        header, name_end = self._header, start - 3
        if spells(data, name, name_end, b"consumerGroup"):
            header.group = data[start:end].decode("ascii")
            self.found |= _GROUP
        elif spells(data, name, name_end, b"topic"):
            header.topic = data[start:end].decode("ascii")
            self.found |= _TOPIC
        elif spells(data, name, name_end, b"expressionType"):
            header.filter_kind = data[start:end].decode("ascii")
        elif spells(data, name, name_end, b"subscription"):
            header.expression = data[start:end].decode("ascii")
        elif spells(data, name, name_end, b"generation"):
            header.generation = data[start:end].decode("ascii")
