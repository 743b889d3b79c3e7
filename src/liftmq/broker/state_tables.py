"""What `state` does alike for every table: encode its rows for a snapshot, and rewrite them for retention."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from liftmq.broker.core.journal import Change, Journal
from liftmq.broker.deferred.transactions import Transactions
from liftmq.store.io.rows import Rows, Steps, encode
from liftmq.store.store import Store

_CHANGES_PER_RECORD = 100
_JOINED_AT_ONCE = 4096


class Table(NamedTuple):
    """One kind of journalled state."""

    rows: Rows[Any]
    # The changes that would recreate a key's row as it is now. Empty if the row is gone.
    state_of: Callable[[Any], Iterable[Change]]
    cascades: bool = False  # Its keys are tuples, and a row goes when a topic or group in its key is deleted.
    rows_per_step: int = _CHANGES_PER_RECORD


def encode_row(table: Table, key: object) -> None:
    encoded = [encode(change) for change in table.state_of(key)]
    table.rows.put(key, b"".join(encoded), len(encoded))


def encode_captured(table: Table) -> Steps:
    for key in table.rows.captured():
        encode_row(table, key)
        yield


def keys_naming(rows: Rows[Any], names: set[str]) -> Iterator[Any]:
    """The keys that hold one of these names. Now and then it yields None, so that the caller can pause."""
    return rows.matching(lambda key: not names.isdisjoint(key)) if names else iter(())


def rewrite_table(store: Store, journal: Journal, table: Table, before: int) -> Steps:
    """Append the rows whose last full record is before this log offset. No row is split between steps."""
    keys = table.rows.whole_only_before(before)
    for first in keys:
        if first is not None:
            at = store.log.end
            keys_done: list[object] = []
            changes = _changes(table, itertools.chain([first], keys), keys_done)
            while piece := list(itertools.islice(changes, _CHANGES_PER_RECORD)):
                journal.rewrite(piece)
            for key in keys_done:
                table.rows.note_whole(key, at)
        yield


def _changes(table: Table, keys: Iterator[object], keys_done: list[object]) -> Iterator[Change]:
    """The changes of as many whole rows as make a step. Their keys are added to `keys_done`."""
    count = 0
    for key in keys:
        if key is None:
            return
        keys_done.append(key)
        earlier = count
        for change in table.state_of(key):
            count += 1
            yield change
        if count == earlier:  # The row was dropped with no record, as an old epoch is.
            table.rows.note(key)
        if max(count, len(keys_done)) >= table.rows_per_step:
            return


class HalfRows:
    """The pending half messages, encoded. They stay oldest first, which retention relies on."""

    def __init__(self) -> None:
        self.count = 0
        self.size = 0
        self._rows: dict[int, bytes] = {}

    def update(self, transactions: Transactions, changed: Iterable[int]) -> Steps:
        for log_offset in changed:
            state = transactions.state_of(log_offset)
            self.size -= len(self._rows.get(log_offset, b""))
            if state is None:
                self._rows.pop(log_offset, None)
            else:
                self._rows[log_offset] = row = encode(state)
                self.size += len(row)
            self.count = len(self._rows)
            yield

    def pieces(self) -> Iterator[bytes]:
        rows = iter(self._rows.values())
        while piece := b"".join(itertools.islice(rows, _JOINED_AT_ONCE)):
            yield piece
