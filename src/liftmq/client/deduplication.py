"""Exactly-once effects: a message's id is recorded in the same database transaction as its effect."""

import inspect
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any, Final, Protocol

from liftmq.client.errors import UsageError
from liftmq.client.messages.message import Message
from liftmq.client.times import seconds

_TABLE_NAME: Final = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)?", re.ASCII)
_MAX_KEY: Final = 255
# libpq's transaction states, and the bit of MySQL's server status.
_IDLE: Final = 0
_IN_ERROR: Final = 3
_MYSQL_BEGUN: Final = 1
_DRIVERS: Final = {
    "sqlite3": "sqlite",
    "psycopg": "postgresql",
    "psycopg2": "postgresql",
    "pymysql": "mysql",
}


class Connection(Protocol):
    """A DB-API connection from sqlite3, psycopg, psycopg2 or PyMySQL."""

    def cursor(self) -> Any: ...

    def commit(self) -> None: ...

    def rollback(self) -> None: ...


class Deduplicator:
    """Makes a handler's effect on a database happen once, however often its message is delivered.

    `scope` keeps handlers apart that each act on the same messages. The group's name is a good one. `table`
    is where the ids are kept: see `create_table`.
    """

    def __init__(self, scope: str, *, table: str = "liftmq_processed") -> None:
        if _TABLE_NAME.fullmatch(table) is None:
            raise UsageError(f"{table!r} is not a plain table name")
        self._scope = _checked("the scope", scope)
        self._table = table

    def create_table(self, connection: Connection) -> None:
        """Create the table if it is missing, and commit."""
        dialect = _dialect(connection)
        # MySQL's text columns would take two ids that differ only in case for the same.
        text = f"VARBINARY({_MAX_KEY})" if dialect == "mysql" else "TEXT"
        columns = (
            f"scope {text} NOT NULL, message_id {text} NOT NULL, processed_at BIGINT NOT NULL, "
            "PRIMARY KEY (scope, message_id)"
        )
        index = self._table.rpartition(".")[2] + "_age"
        if dialect == "mysql":
            columns += f", INDEX {index} (scope, processed_at)"
        _execute(connection, f"CREATE TABLE IF NOT EXISTS {self._table} ({columns})")
        if dialect != "mysql":
            _execute(connection, f"CREATE INDEX IF NOT EXISTS {index} ON {self._table} (scope, processed_at)")
        connection.commit()

    def claim(self, connection: Connection, message: Message | str) -> bool:
        """Record the message, or a key of your own, in the open transaction. False if it was done before.

        A second consumer with the same message waits here until the first commits or rolls back.
        """
        key = _checked("the key", message if isinstance(message, str) else message.id)
        dialect = _dialect(connection)
        if _autocommits(connection) and not _has_begun(connection):
            raise UsageError(
                "the connection is in autocommit mode, so the id would be recorded even if the work failed: "
                "turn that off, or begin a transaction first"
            )
        row = f"INTO {self._table} (scope, message_id, processed_at) VALUES (?, ?, ?)"
        statement = f"INSERT IGNORE {row}" if dialect == "mysql" else f"INSERT {row} ON CONFLICT DO NOTHING"
        count = _execute(connection, statement, (self._scope, key, int(time.time())))
        if count not in (0, 1):
            # Taking this for a repeat would skip the work.
            raise UsageError(
                f"the driver does not say whether the id is new (its row count is {count}): "
                "claim outside pipeline or asynchronous mode"
            )
        return count == 1

    @contextmanager
    def once(self, connection: Connection, message: Message | str) -> Iterator[bool]:
        """`claim`, then the block, then a commit; an exception rolls back. Gives True the first time."""
        if _autocommits(connection):
            # Some drivers' commit() does nothing in this mode, even after a BEGIN.
            raise UsageError(
                "the connection is in autocommit mode: call claim() in a transaction of your own"
            )
        try:
            yield self.claim(connection, message)
            if _has_failed(connection):
                # PostgreSQL would turn the commit into a rollback without a word.
                raise UsageError("a statement in the block failed, so the transaction cannot commit")
            connection.commit()
        except BaseException:
            connection.rollback()
            raise

    def prune(self, connection: Connection, older_than: float | timedelta) -> int:
        """Delete old ids, commit, and return how many. Keep them for as long as a message can come again."""
        cutoff_s = int(time.time() - seconds("older_than", older_than))
        statement = f"DELETE FROM {self._table} WHERE scope = ? AND processed_at < ?"
        count = _execute(connection, statement, (self._scope, cutoff_s))
        connection.commit()
        return count


def _checked(what: str, text: str) -> str:
    if not 0 < len(text.encode()) <= _MAX_KEY:
        raise UsageError(f"{what} must take from 1 to {_MAX_KEY} bytes")
    return text


def _dialect(connection: Connection) -> str:
    if inspect.iscoroutinefunction(getattr(connection, "commit", None)):
        raise UsageError(
            f"{type(connection).__qualname__} is asynchronous, and nothing here awaits it: "
            "use a blocking connection, in a function that you pass to asyncio.to_thread"
        )
    for kind in type(connection).__mro__:
        if (dialect := _DRIVERS.get(kind.__module__.partition(".")[0])) is not None:
            return dialect
    raise UsageError(
        f"{type(connection).__qualname__} is not a connection of {', '.join(_DRIVERS)}: "
        "pass the driver's own, such as SQLAlchemy's connection.connection.driver_connection"
    )


def _execute(connection: Connection, statement: str, values: Sequence[object] = ()) -> int:
    if _dialect(connection) != "sqlite":
        statement = statement.replace("?", "%s")
    with closing(connection.cursor()) as cursor:
        cursor.execute(statement, values)
        return int(cursor.rowcount)


def _autocommits(connection: Any) -> bool:
    match _dialect(connection):
        case "sqlite":
            # From Python 3.12, `autocommit` overrides `isolation_level` unless it is -1.
            mode = getattr(connection, "autocommit", -1)
            return connection.isolation_level is None if mode == -1 else bool(mode)
        case "postgresql":
            return bool(connection.autocommit)
    return bool(connection.get_autocommit())


def _has_begun(connection: Any) -> bool:
    match _dialect(connection):
        case "sqlite":
            return bool(connection.in_transaction)
        case "postgresql":
            return bool(connection.info.transaction_status != _IDLE)
    return bool(connection.server_status & _MYSQL_BEGUN)


def _has_failed(connection: Any) -> bool:
    return _dialect(connection) == "postgresql" and connection.info.transaction_status == _IN_ERROR
