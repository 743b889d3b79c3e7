"""Fixed-size entries that are derived from the log, and wait in memory for the next checkpoint."""

from typing import NamedTuple


class UnsavedEntries:
    """The entries from number `saved` on, which are in no file yet.

    An append only writes to `fresh`. A checkpoint moves all to `_frozen`, which its thread can read while
    more are appended.
    """

    def __init__(self, saved: int, entry_size: int) -> None:
        self.saved = saved
        self.fresh = bytearray()
        self._frozen = b""  # What a checkpoint has taken, shared with it.
        self._entry_size = entry_size

    def read(self, number: int, count: int) -> bytes:
        """Up to `count` entries, and at least one."""
        start = (number - self.saved) * self._entry_size
        if start < len(self._frozen):
            return self._frozen[start : start + count * self._entry_size]
        start -= len(self._frozen)
        return bytes(self.fresh[start : start + count * self._entry_size])

    def all(self) -> bytes:
        """Freeze them all for a checkpoint, and return them."""
        self._frozen, self.fresh = b"".join([self._frozen, self.fresh]), bytearray()
        return self._frozen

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
