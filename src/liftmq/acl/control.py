"""A server's access rules, kept in step with their files."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from liftmq.acl.rules import AccessRules, Account
from liftmq.clock import Clock, Every
from liftmq.config.settings import RoleSettings
from liftmq.errors import StartError
from liftmq.limited_log import LimitedLog

log = logging.getLogger(__name__)

CHECK_INTERVAL_MS = 250
MAX_FOLDER_ENTRIES = 256
STEPS_PER_TICK = 400  # About 10 ms, or 150 lines.

# Each file's path, inode, size and times of change: enough to notice an edit.
_Stamp = tuple[tuple[Path, int, int, int, int], ...]


class AccessControl:
    """Owns the rules in force, and reloads them a few steps a tick when their files change.

    Rules are only ever replaced whole. A missing or wrong file raises StartError at the start. Later it is
    logged, and the previous rules stay.
    """

    def __init__(self, settings: RoleSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self.denials = LimitedLog(log, clock)
        self._warnings = LimitedLog(log, clock)
        self._check = Every(CHECK_INTERVAL_MS, clock.monotonic_ms())
        self._loaded = self._seen = self._stamp()
        self._reloading: Iterator[AccessRules | None] | None = None
        self._rules = next(filter(None, self._reading()))

    def authenticate(self, ip: str, access_key: str, proves: Callable[[str], bool]) -> Account:
        return self._rules.authenticate(ip, access_key, proves)

    def has_account(self, access_key: str) -> bool:
        return access_key in self._rules.accounts

    def upholds(self, ip: str, account: Account) -> bool:
        return self._rules.upholds(ip, account)

    def tick(self) -> bool:
        """True if the rules have been replaced."""
        if self._check.due(self._clock.monotonic_ms()):
            before, self._seen = self._seen, self._stamp()
            # A file that is still being written could lack its last DENY, so wait until it stops changing.
            if self._seen == before and self._seen != self._loaded:
                self._loaded, self._reloading = self._seen, self._reading()
        return self._reloading is not None and self._go_on_reloading(self._reloading)

    def _go_on_reloading(self, steps: Iterator[AccessRules | None]) -> bool:
        self._reloading = None
        try:
            rules = next(filter(None, itertools.islice(steps, STEPS_PER_TICK)), None)
        except StartError as error:
            log.error("The previous access rules stay in force. %s", error)
            return False
        if rules is None:
            self._reloading = steps
            return False
        if self._stamp() != self._loaded:  # It was edited meanwhile, so it must be read again.
            self._loaded = ()
            return False
        self._rules = rules
        log.info("Reloaded the access rules from %s", ", ".join(str(each[0]) for each in self._loaded or ()))
        return True

    def _stamp(self) -> _Stamp | None:
        try:
            statuses = [(path, path.stat()) for path in access_files(self._settings)]
        except (OSError, StartError):
            return None
        return tuple((path, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for path, it in statuses)

    def _reading(self) -> Iterator[AccessRules | None]:
        """Yields None after each step, and the rules at the end."""
        from liftmq.acl.plain_acl import reading_rules  # PyYAML is slow to import

        key, secret = self._settings.cluster_access_key, self._settings.cluster_secret_key
        for rules in reading_rules(access_files(self._settings), self._warnings.warning):
            if rules is not None and key and secret:
                # Servers of one cluster trust each other. An account of that name in a file prevails.
                peer = Account(access_key=key, secret_key=secret, admin=True)
                rules = AccessRules({key: peer, **rules.accounts}, rules.white_list)
            yield rules


def access_files(settings: RoleSettings) -> list[Path]:
    """In RocketMQ's order: those below conf/acl/, and then plain_acl.yml. Either may be missing."""
    found = []
    entries = _entries_below(settings.acl_folder) if settings.acl_folder else ()
    for number, path in enumerate(entries):
        if number == MAX_FOLDER_ENTRIES:
            raise StartError(f"{settings.acl_folder} holds over {MAX_FOLDER_ENTRIES} files and folders")
        # tools.yml holds the key that mqadmin signs with.
        if path.suffix in (".yml", ".yaml") and path.name != "tools.yml" and os.path.isfile(path):
            found.append(path)
    is_needed = not found or os.path.lexists(settings.acl_path)
    return [*found, settings.acl_path] if is_needed and settings.acl_path not in found else found


def _entries_below(folder: Path) -> Iterator[Path]:
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise StartError(f"Cannot read the access rules in {folder} ({error.strerror})") from None
    # Kubernetes keeps the versions of a mounted folder under such names, and links to the current one.
    for path in (folder / name for name in names if not name.startswith("..")):
        yield path
        if os.path.isdir(path):
            yield from _entries_below(path)
