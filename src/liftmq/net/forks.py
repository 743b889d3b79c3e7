"""What a forked child does with the connections and event loops that it inherits."""

import functools
import os
import weakref

_sockets: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_inherited: list[object] = []


def keep_from_children(owner: object, descriptor: int) -> None:
    """A copy of the socket in a child would keep a dead parent in its consumer group."""
    _watch_forks()
    _sockets[owner] = descriptor


def forget(owner: object) -> None:
    _sockets.pop(owner, None)


def abandon(*inherited: object) -> None:
    """Keep a parent's objects from being finalized, which would disturb the poller that both share."""
    _inherited.extend(inherited)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    # Replaced, not closed: the socket objects will close these numbers one day, whatever they mean by then.
    with open(os.devnull, "rb") as null:
        for owner, descriptor in list(_sockets.items()):
            os.dup2(null.fileno(), descriptor, inheritable=False)
            abandon(owner)
    _sockets.clear()
