"""How the process's limit on open files is shared between connections and the store's caches."""

import contextlib
import errno
import resource
from typing import Final, NamedTuple

MAX_CONNECTIONS: Final = 50_000
_MAX_HTTP: Final = 512
_MAX_FILES: Final = 256
_MAX_SEGMENTS: Final = 64
# For listeners, event loops, the log's own files, workers, and links to other servers.
_MAX_OTHERS: Final = 192
_WANTED: Final = MAX_CONNECTIONS + _MAX_HTTP + _MAX_FILES + _MAX_SEGMENTS + _MAX_OTHERS


class DescriptorShares(NamedTuple):
    """How many file descriptors each use may hold."""

    connections: int
    http_connections: int  # Of the console and the metrics.
    files: int  # Open queue, index and timer files.
    segments: int  # Mapped segments: a mapping keeps a descriptor.


def shares_of(limit: int) -> DescriptorShares:
    files = min(max(limit // 8, 2), _MAX_FILES)
    segments = min(max(limit // 32, 2), _MAX_SEGMENTS)
    others = min(limit // 4, _MAX_OTHERS)
    http = min(max(limit // 16, 8), _MAX_HTTP)
    connections = min(limit - http - files - segments - others, MAX_CONNECTIONS)
    return DescriptorShares(connections, http, files, segments)


def descriptor_shares() -> DescriptorShares:
    """Raise the process's limit as far as is useful and allowed, and share it out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _WANTED:
        return shares_of(_WANTED)
    with contextlib.suppress(ValueError, OSError):
        raised = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return shares_of(soft)


def is_out_of_descriptors(error: OSError) -> bool:
    """A burst of connections, or a program that embeds the broker, can take more than its share."""
    return error.errno in (errno.EMFILE, errno.ENFILE)
