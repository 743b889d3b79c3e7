"""What a replica must remember about itself for failover. It is the one state that is not in the log."""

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
    unsynced_in: str  # The machine's boot in which it may have confirmed unsynced records, or nothing.


def boot_id() -> str:
    """Where the system does not tell its boots apart, every start counts as one."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return secrets.token_hex(16)


def forget_replica_state(disk: Disk, layout: Layout) -> None:
    """What a broker does without failover is unknown to etcd, so it must come back as a stranger."""
    if disk.exists(layout.replica):
        disk.remove(layout.replica)
        disk.sync_folder(layout.own)


class ReplicaState:
    """`is_whole` says that the log still holds all that this replica has ever confirmed."""

    def __init__(self, store: Store, layout: Layout, boot: str) -> None:
        """`boot` is empty under SYNC_FLUSH, where a power cut takes nothing that was confirmed."""
        self._store = store
        self._disk = disk = store.log.disk
        self._layout = layout
        self._boot = boot
        saved, self._confirmed = _Saved(secrets.token_hex(8), True, ""), store.log.end
        is_stranger = True
        with contextlib.suppress(FileNotFoundError, MalformedError):
            saved, self._confirmed, is_stranger = unseal(disk.read_file(layout.replica), _Saved), 0, False
            self._confirmed = int.from_bytes(unseal(disk.read_file(layout.confirmed), bytes))
        self.replica = saved.replica
        self.is_whole = (
            saved.is_whole and saved.unsynced_in in ("", boot) and self._confirmed <= store.log.end
        )
        store.watermarks.restore_replicated(min(self._confirmed, store.log.end))
        store.commit()
        if is_stranger:  # No epoch tells what it acknowledged without failover, so this must last.
            disk.replace_file(layout.confirmed, seal(store.high_watermark.to_bytes(8)))
        self._save(boot)  # Before a lower offset hides that the log has shrunk.
        self._write_confirmed()

    def set_whole(self, is_whole: bool) -> None:
        if is_whole != self.is_whole:
            self.is_whole = is_whole
            self._save(self._boot)

    def note_confirmed(self) -> None:
        if self._store.high_watermark > self._confirmed:
            with contextlib.suppress(OSError):
                self._write_confirmed()

    def close(self) -> None:
        """Call it once nothing more is confirmed."""
        commit_log = self._store.log
        self.note_confirmed()
        self.is_whole &= commit_log.sync_problem is None
        with contextlib.suppress(OSError):
            self._save("" if commit_log.flushed == commit_log.written else self._boot)

    def _write_confirmed(self) -> None:
        """It needs no sync: a stale one is still true."""
        self._confirmed = self._store.high_watermark
        with contextlib.closing(self._disk.open(self._layout.confirmed, write=True)) as file:
            file.write(0, seal(self._confirmed.to_bytes(8)))

    def _save(self, unsynced_in: str) -> None:
        self._disk.replace_file(self._layout.replica, seal(_Saved(self.replica, self.is_whole, unsynced_in)))
