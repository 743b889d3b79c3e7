"""Fixed-size entries that are derived from the log, and wait in memory for the next checkpoint."""

from librt.strings import BytesWriter


class UnsavedEntries:
    """The entries from number `saved` on. Append to `fresh`: that is all that the hot path pays."""

    def __init__(self, saved: int, entry_size: int) -> None:
        self.saved = saved
        self.fresh = BytesWriter()
        self._frozen = b""  # What a checkpoint has taken, shared with it.
        self._settled = bytearray()
        self._entry_size = entry_size

    def _settle(self) -> None:
        if len(self.fresh) > 0:
            self._settled += self.fresh.getvalue()
            self.fresh = BytesWriter()

    def read(self, number: int, count: int) -> bytes:
        """Up to `count` entries, and at least one."""
        start = (number - self.saved) * self._entry_size
        if start < len(self._frozen):
            return self._frozen[start : start + count * self._entry_size]
        self._settle()
        start -= len(self._frozen)
        return bytes(self._settled[start : start + count * self._entry_size])

    def all(self) -> bytes:
        fresh, self.fresh = self.fresh.getvalue(), BytesWriter()
        if len(self._frozen) > 0 or len(self._settled) > 0:
            fresh = b"".join([self._frozen, self._settled, fresh])
            self._settled.clear()
        self._frozen = fresh
        return fresh

    def mark_saved(self, end: int) -> None:
        """The entries before `end` must have been given by `all`."""
        self._frozen = self._frozen[(end - self.saved) * self._entry_size :]
        self.saved = end


class FileWrite:
    """Bytes for a checkpoint to put in a derived file. They name no record after `last_log_offset`."""

    def __init__(
        self,
        kind: str,
        name: str,
        file_size: int,
        position: int,
        data: bytes | memoryview,
        last_log_offset: int,
    ) -> None:
        self.kind = kind
        self.name = name
        self.file_size = file_size
        self.position = position
        self.data = data
        self.last_log_offset = last_log_offset
