"""How `mqshutdown` finds servers.

A server holds a lock on its pid file for as long as it runs, and the kernel says which process holds a lock.
So a file left by a crash, or a pid that another program has since been given, is never signalled.
"""

import fcntl
import logging
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from liftmq.errors import LiftmqError

log = logging.getLogger(__name__)

# struct flock, and the places of l_type and l_pid in it.
_FLOCK, _TYPE, _PID = ("hhqqi4x", 0, 4) if sys.platform == "linux" else ("qqihh8x", 3, 2)


def run_dir() -> Path:
    # The host's name is in it because a home folder may be shared between machines.
    default = f"~/.local/state/liftmq/{socket.gethostname()}"
    return Path(os.path.expanduser(os.environ.get("LIFTMQ_RUN_DIR") or default))


@contextmanager
def pid_file(role: str) -> Iterator[None]:
    with ExitStack() as cleanup:
        try:
            run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            running(role)  # clears away what crashes left
            # Locked before it gets its name, or another process could take it for a left-over.
            descriptor, draft = tempfile.mkstemp(prefix=f"{role}-", dir=run_dir())
            cleanup.callback(os.close, descriptor)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(descriptor, b"%d\n" % os.getpid())
            cleanup.callback(Path(draft).rename(f"{draft}.pid").unlink, missing_ok=True)
        except (OSError, LiftmqError) as error:
            log.warning("mqshutdown will not find this server; set LIFTMQ_RUN_DIR to fix that: %s", error)
        yield


def running(role: str) -> dict[int, Path]:
    """This user's running servers of a role: their pid files by pid."""
    folder = run_dir()
    if not folder.exists():
        return {}
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise LiftmqError(f"{folder} must belong to you, and nobody else may be able to write to it.")
    found = {}
    for path in sorted(folder.glob(f"{role}-*.pid")):
        pid = holder(path)
        if pid is None:
            path.unlink(missing_ok=True)
        elif pid > 0:  # otherwise it runs in a container whose processes we cannot see
            found[pid] = path
    return found


def holder(path: Path) -> int | None:
    """The process that holds the lock on a file, if any does."""
    query = [0] * 5
    query[_TYPE] = fcntl.F_WRLCK
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        answer = struct.unpack(_FLOCK, fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(_FLOCK, *query)))
    finally:
        os.close(descriptor)
    return None if answer[_TYPE] == fcntl.F_UNLCK else int(answer[_PID])
