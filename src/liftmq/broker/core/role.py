"""Whether this broker is the master or a slave. Replication sets it, and the broker's parts read it."""

from typing import Final

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.store.store import Store

_NOT_THE_MASTER: Final = "this broker is a slave: only its master takes writes"


class Role:
    """Owns the broker's role, and alone tells the store whether to accept writes.

    | State         | `is_master` | `is_active_master` | When                                            |
    | active master | True        | True               | As a rule                                       |
    | paused master | True        | False              | Handing over, stopping, or short of slaves      |
    | slave         | False       | False              | It appends only what it copies from the master  |

    A paused master may already have been replaced without knowing it. So whatever only a master may decide,
    such as that a timer is due or that a consumer's offset is past the end, asks `is_active_master`.

    Every broker is an active master while it recovers its store, and takes its configured role afterwards.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_master = True

    @property
    def is_master(self) -> bool:
        return self._is_master

    @property
    def is_active_master(self) -> bool:
        return self._is_master and self._store.accepts_writes

    def require_active_master(self) -> None:
        if (reason := self._store.write_refusal) is not None:
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, reason)

    def become_master(self) -> None:
        self._is_master = True
        self._store.set_write_refusal(None)

    def become_slave(self) -> None:
        self._is_master = False
        self._store.set_write_refusal(_NOT_THE_MASTER)

    def pause(self, reason: str | None) -> None:
        """Make a master refuse writes for this reason. None makes it active again."""
        if self._is_master:
            self._store.set_write_refusal(reason)
