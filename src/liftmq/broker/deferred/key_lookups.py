"""The broker's own searches of the key index, where one key may be on millions of records."""

from collections.abc import Callable, Iterator
from typing import Final

from liftmq.broker.core.jobs import Job
from liftmq.protocol.message.record import Record
from liftmq.store.store import END_OF_TIME, Store

# A record that is read counts as a step for each KiB.
_STEPS_AT_ONCE: Final = 200
_MAX_RECENT_STEPS: Final = 2000
_MAX_RECENT_BYTES: Final = 16 * 1024 * 1024


def find(
    store: Store,
    topic: str,
    key: str,
    is_wanted: Callable[[Record], bool],
    after: int = -1,
    begin_ms: int = 0,
) -> Job[Record | None]:
    """The newest wanted record after the log offset `after`. None holds even for what arrives meanwhile."""
    while True:
        log_end = store.log.end
        search = store.begin_search(topic, key, begin_ms, END_OF_TIME, True)
        search.only_after(after)
        search.max_steps = END_OF_TIME
        steps, has_paused = -2 * len(store.index.files), False
        while not search.is_over:
            data = search.step()
            if data is not None and is_wanted(record := Record(data)):
                return record
            steps += 1 if data is None else 1 + len(data) // 1024
            if steps >= _STEPS_AT_ONCE:
                steps, has_paused = 0, True
                yield
        if not has_paused or store.log.end == log_end:
            return None
        after = log_end - 1  # Search what was appended during the pauses.


def recent(store: Store, topic: str, key: str, begin_ms: int = 0) -> Iterator[Record]:
    """Newest first, as many as can be read without a pause: for a caller that cannot wait for a turn."""
    search = store.begin_search(topic, key, begin_ms, END_OF_TIME, True)
    search.max_steps = _MAX_RECENT_STEPS + len(store.index.files)
    size = 0
    while not search.is_over and size < _MAX_RECENT_BYTES:
        data = search.step()
        if data is not None:
            size += max(len(data), _MAX_RECENT_BYTES // 256)
            yield Record(data)
