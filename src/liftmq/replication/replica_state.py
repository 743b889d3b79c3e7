"""What a replica remembers about itself for failover. It is the only state that is not in the log."""

import contextlib
import secrets
from pathlib import Path

import msgspec

from liftmq.protocol.errors import MalformedError
from liftmq.store.io.disk import Disk
from liftmq.store.io.layout import Layout
from liftmq.store.io.sealed import seal, unseal
from liftmq.store.store import Store


class _Saved(msgspec.Struct):
    replica: str
    is_whole: bool
    unsynced_in: str  # The boot id under which it may have acknowledged unsynced records, or empty.


def boot_id() -> str:
    """Changes when the machine restarts. Where the system has no such id, every start gets a new one."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return secrets.token_hex(16)


def forget_replica_state(disk: Disk, layout: Layout) -> None:
    """etcd knows nothing of what a broker does without failover, so it must return under a new replica id."""
    if disk.exists(layout.replica):
        disk.remove(layout.replica)
        disk.sync_folder(layout.own)


class ReplicaState:
    """Owns the replica id, `is_whole`, and the saved high watermark.

    A log is *whole* if it still holds all that this replica has ever acknowledged, to a master or to a
    client. Under ASYNC_FLUSH a power cut can break that, so an unclean stop followed by a reboot clears
    `is_whole` until the replica has caught up again.
    """

    def __init__(self, store: Store, layout: Layout, boot: str) -> None:
        """`boot` is empty under SYNC_FLUSH, where a power cut takes nothing that was acknowledged."""
        self._store = store
        self._disk = disk = store.log.disk
        self._layout = layout
        self._boot = boot
        saved, self._saved_watermark = _Saved(secrets.token_hex(8), True, ""), store.log.end
        is_new = True
        with contextlib.suppress(FileNotFoundError, MalformedError):
            saved, self._saved_watermark, is_new = unseal(disk.read_file(layout.replica), _Saved), 0, False
            self._saved_watermark = int.from_bytes(unseal(disk.read_file(layout.saved_watermark), bytes))
        self.replica = saved.replica
        self.is_whole = (
            saved.is_whole and saved.unsynced_in in ("", boot) and self._saved_watermark <= store.log.end
        )
        store.watermarks.restore_replicated(min(self._saved_watermark, store.log.end))
        store.commit()
        if is_new:  # No epoch shows what it acknowledged without failover, so this write is synced.
            disk.replace_file(layout.saved_watermark, seal(store.high_watermark.to_bytes(8)))
        self._save(boot)  # First, or the lower watermark would hide that the log has shrunk.
        self._write_watermark()

    def set_whole(self, is_whole: bool) -> None:
        if is_whole != self.is_whole:
            self.is_whole = is_whole
            self._save(self._boot)

    def save_watermark(self) -> None:
        if self._store.high_watermark > self._saved_watermark:
            with contextlib.suppress(OSError):
                self._write_watermark()

    def close(self) -> None:
        """Call it once nothing more is acknowledged."""
        commit_log = self._store.log
        self.save_watermark()
        self.is_whole &= commit_log.sync_problem is None
        with contextlib.suppress(OSError):
            self._save("" if commit_log.flushed == commit_log.written else self._boot)

    def _write_watermark(self) -> None:
        """It needs no sync: an older watermark is lower, and so still true."""
        self._saved_watermark = self._store.high_watermark
        with contextlib.closing(self._disk.open(self._layout.saved_watermark, write=True)) as file:
            file.write(0, seal(self._saved_watermark.to_bytes(8)))

    def _save(self, unsynced_in: str) -> None:
        self._disk.replace_file(self._layout.replica, seal(_Saved(self.replica, self.is_whole, unsynced_in)))
