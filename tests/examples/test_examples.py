"""The programs in examples/, run as their docstrings say."""

import http.client
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from harness.servers.processes import free_port, wait_until
from liftmq import Admin, Producer
from tests.client.support import PATIENCE, program

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_hello(liftmq_server):
    with program(EXAMPLES / "hello.py", liftmq_server.address) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "hello\n"


def test_the_first_example_of_the_manual(liftmq_server):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/sdk.md").read_text(), re.DOTALL)[1]
    with program(source.replace("127.0.0.1:9876", liftmq_server.address)) as process:
        assert process.stdout.readline() == "paid o-17\n"


def test_orders(liftmq_server, tmp_path):
    database = tmp_path / "orders.db"

    def start(*words):
        script = EXAMPLES / "orders.py"
        return program(script, *words, "--database", database, NAMESRV_ADDR=liftmq_server.address)

    def run(*words):
        with start(*words) as process:
            return process.wait(PATIENCE)

    def ledger():
        with closing(sqlite3.connect(database)) as db:
            return db.execute("SELECT order_id, event FROM ledger ORDER BY order_id, rowid").fetchall()

    assert [run("place", "a"), run("place", "b"), run("pay", "a"), run("pay", "a")] == [0, 0, 0, 1]
    # A process dies after its database commit, and before the message's.
    with (
        Producer(liftmq_server.address, group="shop") as dying,
        dying.transaction("orders", '{"order": "c", "state": "placed"}') as transaction,
        closing(sqlite3.connect(database)) as db,
        db,
    ):
        db.execute("INSERT INTO published VALUES (?)", (transaction.message_id,))
        transaction.leave_to_checker()
    expected = [("a", "placed"), ("a", "paid"), ("b", "placed"), ("b", "cancelled"), ("c", "placed")]
    with start("work") as worker, Admin(liftmq_server.address) as admin:
        wait_until(lambda: len(ledger()) == 3)
        liftmq_server.advance(29 * 60)
        wait_until(lambda: len(ledger()) == 4)
        assert ("b", "cancelled") not in ledger()
        liftmq_server.advance(60)
        wait_until(lambda: len(ledger()) == 5 and admin.lag("ledger").lag == 0)
        admin.reset_offsets("ledger", "orders", "earliest")
        wait_until(lambda: admin.lag("ledger").lag == 0)
        worker.terminate()
        assert worker.wait(PATIENCE) == 0
    assert ledger() == expected


def test_web_service(liftmq_server):
    port = free_port()

    def ask(method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as link:
            try:
                link.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            except ConnectionRefusedError:
                return None
            response = link.getresponse()
            return response.status, json.load(response)

    arguments = ["--app-dir", EXAMPLES, "web_service:app", "--host", "127.0.0.1", "--port", port]
    with program("import uvicorn; uvicorn.main()", *arguments, NAMESRV_ADDR=liftmq_server.address) as server:
        assert wait_until(lambda: ask("POST", "/signups", {"email": "ada@example.com"}))[0] == 202
        wait_until(lambda: ask("GET", "/welcomed") == (200, ["ada@example.com"]))
        server.terminate()
        server.wait(PATIENCE)
    with Admin(liftmq_server.address) as admin:
        assert sum(queue.committed_offset for queue in admin.lag("welcomer", "signups").queues) == 1
