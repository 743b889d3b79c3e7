"""Fixed-size entries that are derived from the log, and wait in memory for the next checkpoint."""

from typing import NamedTuple

from librt.strings import BytesWriter


class UnsavedEntries:
    """The entries from number `saved` on, which are in no file yet.

    An append only writes to `fresh`. A read moves those bytes to `_readable`, and a checkpoint moves all to
    `_frozen`, which its thread can read while more are appended.
    """

    def __init__(self, saved: int, entry_size: int) -> None:
        self.saved = saved
        self.fresh = BytesWriter()
        self._frozen = b""  # What a checkpoint has taken, shared with it.
        self._readable = bytearray()
        self._entry_size = entry_size

    def _make_readable(self) -> None:
        if len(self.fresh) > 0:
            self._readable += self.fresh.getvalue()
            self.fresh = BytesWriter()

    def read(self, number: int, count: int) -> bytes:
        """Up to `count` entries, and at least one."""
        start = (number - self.saved) * self._entry_size
        if start < len(self._frozen):
            return self._frozen[start : start + count * self._entry_size]
        self._make_readable()
        start -= len(self._frozen)
        return bytes(self._readable[start : start + count * self._entry_size])

    def all(self) -> bytes:
        """Freeze them all for a checkpoint, and return them."""
        fresh, self.fresh = self.fresh.getvalue(), BytesWriter()
        if len(self._frozen) > 0 or len(self._readable) > 0:
            fresh = b"".join([self._frozen, self._readable, fresh])
            self._readable.clear()
        self._frozen = fresh
        return fresh

    def mark_saved(self, end: int) -> None:
        """The entries before `end` must have been given by `all`."""
        self._frozen = self._frozen[(end - self.saved) * self._entry_size :]
        self.saved = end


class FileWrite(NamedTuple):
    """Bytes for a checkpoint to put in a derived file. They name no record after `last_log_offset`."""

    kind: str
    name: str
    file_size: int
    position: int
    data: bytes | memoryview
    last_log_offset: int
