"""A server's access rules, kept in step with their file."""

import logging
from collections.abc import Callable

from liftmq.broker.access_rules import AccessRules, Account
from liftmq.broker.limited_log import LimitedLog
from liftmq.clock import Clock, Every
from liftmq.config.settings import RoleSettings
from liftmq.errors import StartError

log = logging.getLogger(__name__)

CHECK_INTERVAL = 250


class AccessControl:
    """Raises StartError if the file is missing or wrong. Later, a wrong file changes nothing."""

    def __init__(self, settings: RoleSettings, clock: Clock) -> None:
        self._path = settings.acl_path
        self._cluster_key = settings.cluster_access_key
        self._cluster_secret = settings.cluster_secret_key
        self._clock = clock
        self.denials = LimitedLog(log, clock)
        self._check = Every(CHECK_INTERVAL, clock.monotonic())
        self._loaded = self._seen = self._stamp()
        self._rules = self._read()

    def authenticate(self, ip: str, access_key: str, proves: Callable[[str], bool]) -> Account:
        return self._rules.authenticate(ip, access_key, proves)

    def has_account(self, access_key: str) -> bool:
        return access_key in self._rules.accounts

    def upholds(self, ip: str, account: Account) -> bool:
        return self._rules.upholds(ip, account)

    def tick(self) -> bool:
        """True if the rules have been replaced."""
        if not self._check.due(self._clock.monotonic()):
            return False
        before, self._seen = self._seen, self._stamp()
        # A file that is still being written could lack its last DENY, so wait until it stands still.
        if self._seen != before or self._seen == self._loaded:
            return False
        self._loaded = self._seen
        try:
            self._rules = self._read()
        except StartError as error:
            log.error("The previous access rules stay in force. %s", error)
            return False
        log.info("Reloaded the access rules from %s", self._path)
        return True

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> AccessRules:
        from liftmq.broker.access_file import read_rules  # PyYAML is slow to import

        rules = read_rules(self._path)
        if not (self._cluster_key and self._cluster_secret):
            return rules
        # Servers of one cluster trust each other. An account of that name in the file prevails.
        peer = Account(access_key=self._cluster_key, secret_key=self._cluster_secret, admin=True)
        return AccessRules({peer.access_key: peer, **rules.accounts}, rules.white_list)
