import asyncio
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psycopg
import psycopg2
import pytest

from harness.servers.processes import wait_until
from liftmq import Admin, Deduplicator, Producer, UsageError
from liftmq.client import deduplication
from tests.client.postgres import postgres
from tests.client.support import PATIENCE, program

DRIVERS = {"sqlite3": sqlite3, "psycopg": psycopg, "psycopg2": psycopg2}
processed = Deduplicator("billing")


@pytest.fixture(scope="module")
def postgres_address():
    with postgres() as address:
        yield address


@pytest.fixture(
    params=[pytest.param(name, marks=() if name == "sqlite3" else pytest.mark.system) for name in DRIVERS]
)
def database(request, tmp_path):
    driver = request.param
    address = str(tmp_path / "db") if driver == "sqlite3" else request.getfixturevalue("postgres_address")
    with ExitStack() as cleanup:

        def connect():
            return cleanup.enter_context(closing(DRIVERS[driver].connect(address)))

        def charges():
            cursor = connection.cursor()
            cursor.execute("SELECT body FROM charges ORDER BY body")
            rows = [row[0] for row in cursor.fetchall()]
            connection.rollback()
            return rows

        connection = connect()
        for table in ("liftmq_processed", "charges"):
            connection.cursor().execute(f"DROP TABLE IF EXISTS {table}")
        connection.cursor().execute("CREATE TABLE charges (body TEXT)")
        processed.create_table(connection)
        yield SimpleNamespace(
            driver=driver, address=address, connection=connection, connect=connect, charges=charges
        )


CHARGING = """
import importlib, os, signal, sys
from liftmq import Consumer, Deduplicator

address, driver, database, fatal = sys.argv[1:]
connection = importlib.import_module(driver).connect(database)

def step(name):
    if name == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

with Consumer(address, group="billing", topics="payments", start="earliest") as consumer:
    for message in consumer:
        step("received")
        with Deduplicator("billing").once(connection, message) as is_first:
            step("claimed")
            if is_first:
                connection.cursor().execute(f"INSERT INTO charges VALUES ('{message.text}')")
            step("charged")
        step("committed")
        message.ack()
        step("acknowledged")
        if message.text == "last":
            break
"""


@pytest.mark.parametrize("database", ["sqlite3", "psycopg"], indirect=True)
def test_an_effect_happens_once_wherever_the_consumer_is_killed(database, liftmq_server):
    def consume(fatal):
        with program(CHARGING, liftmq_server.address, database.driver, database.address, fatal) as process:
            return process.wait(PATIENCE)

    with Producer(liftmq_server.address) as producer, Admin(liftmq_server.address) as admin:
        admin.create_topic("payments", 1)
        first = producer.send("payments", "first")
        producer.send("payments", "first", message_id=first.message_id)
        producer.send("payments", "last")
        for fatal in ("received", "claimed", "charged"):
            assert (consume(fatal), database.charges()) == (-signal.SIGKILL, [])
        for fatal in ("committed", "acknowledged"):
            assert (consume(fatal), database.charges()) == (-signal.SIGKILL, ["first"])
        assert (consume("never"), database.charges()) == (0, ["first", "last"])
        assert admin.lag("billing").lag == 0


def test_an_exception_takes_the_claim_back(database):
    with pytest.raises(KeyError), processed.once(database.connection, "m"):
        database.connection.cursor().execute("INSERT INTO charges VALUES ('x')")
        raise KeyError
    assert database.charges() == []
    assert [processed.claim(database.connection, key) for key in ("m", "m", "M")] == [True, False, True]
    assert Deduplicator("shipping").claim(database.connection, "m")


def test_pruning_forgets_only_old_ids_of_its_scope(database, monkeypatch):
    other = Deduplicator("shipping")
    with monkeypatch.context() as patch:
        patch.setattr(deduplication, "time", SimpleNamespace(time=lambda: 1000))
        processed.claim(database.connection, "old")
        other.claim(database.connection, "old")
    processed.claim(database.connection, "new")
    assert processed.prune(database.connection, 86_400) == 1
    assert [processed.claim(database.connection, key) for key in ("old", "new")] == [True, False]
    assert not other.claim(database.connection, "old")


def test_autocommit_is_refused_unless_a_transaction_is_open(database):
    connection = database.connect()
    if database.driver == "sqlite3":
        connection.isolation_level = None
    else:
        connection.autocommit = True
    with pytest.raises(UsageError, match="autocommit"):
        processed.claim(connection, "m")
    connection.cursor().execute("BEGIN")
    with pytest.raises(UsageError, match="claim"), processed.once(connection, "m"):
        pass
    assert processed.claim(connection, "m")


@pytest.mark.parametrize("database", ["psycopg", "psycopg2"], indirect=True)
def test_a_swallowed_error_does_not_pass_for_a_commit(database):
    with pytest.raises(UsageError, match="cannot commit"), processed.once(database.connection, "m"):
        try:
            database.connection.cursor().execute("SELECT 1 / 0")
        except DRIVERS[database.driver].DataError:
            pass
    assert processed.claim(database.connection, "m")


@pytest.mark.parametrize("database", ["psycopg"], indirect=True)
@pytest.mark.parametrize(("end", "second_is_first"), [("commit", False), ("rollback", True)])
def test_a_rival_waits_for_the_outcome(database, end, second_is_first):
    rival, watcher = database.connect(), database.connect()
    assert processed.claim(database.connection, "m")
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(processed.claim, rival, "m")
        wait_until(lambda: watcher.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        getattr(database.connection, end)()
    assert second.result() is second_is_first


def test_bad_arguments_are_named():
    with pytest.raises(UsageError, match="table name"):
        Deduplicator("g", table="t; DROP TABLE t")
    with pytest.raises(UsageError, match="not a connection"):
        processed.claim(object(), "m")


@pytest.mark.system
def test_an_asynchronous_connection_is_refused_by_every_method(postgres_address):
    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_address) as connection:
            for call in (
                lambda: processed.create_table(connection),
                lambda: processed.claim(connection, "id"),
                lambda: processed.once(connection, "id").__enter__(),
                lambda: processed.prune(connection, 0),
            ):
                with pytest.raises(UsageError, match="is asynchronous"):
                    call()

    asyncio.run(main())


@pytest.mark.system
def test_an_unknown_row_count_is_not_taken_for_a_repeat(postgres_address):
    with psycopg.connect(postgres_address) as connection:
        processed.create_table(connection)
        with connection.pipeline(), pytest.raises(UsageError, match="row count is -1"):
            processed.once(connection, "piped").__enter__()
        assert processed.claim(connection, "piped")
