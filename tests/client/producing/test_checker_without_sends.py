"""A producer with a checker is asked about its group's open transactions, though it sends nothing."""

import asyncio
import contextlib

import pytest

from liftmq import Consumer, Producer, aio
from liftmq.testing import EmbeddedServer
from tests.client.support import PATIENCE, program, take, texts


@pytest.fixture
def server():
    with EmbeddedServer(transaction_time_out=100, transaction_check_interval=100) as server:
        with Producer(server.address, group="shop") as crashed, crashed.transaction("orders", "paid") as left:
            left.leave_to_checker()
        yield server


def committed(server):
    with Consumer(server.address, group="readers", topics="orders", start="earliest") as consumer:
        return texts(take(consumer, 1))


def test_a_producer_that_is_only_made_is_asked(server):
    with contextlib.closing(Producer(server.address, group="shop", checker=lambda message: True)):
        assert committed(server) == ["paid"]


def test_an_asyncio_producer_that_is_only_made_is_asked(server):
    async def main():
        producer = aio.Producer(server.address, group="shop", checker=lambda message: True)
        try:
            return await asyncio.to_thread(committed, server)
        finally:
            await producer.close()

    assert asyncio.run(main()) == ["paid"]


def test_one_made_outside_a_loop_says_what_is_needed(caplog):
    aio.Producer("127.0.0.1:1", group="shop", checker=bool)
    assert "await producer.start()" in caplog.text


PRE_FORK = """
import logging, os, sys, threading
from liftmq import Producer

logging.basicConfig(stream=sys.stdout)
producer = Producer(sys.argv[1], group="other", checker=bool, timeout=20)
if (child := os.fork()) == 0:
    with producer.transaction("refunds", "child"):
        pass
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert threading.active_count() == 1
producer.send("refunds", "parent")
"""


def test_a_parent_that_only_forks_runs_no_checker_and_says_what_is_needed(server):
    with program(PRE_FORK, server.address) as process:
        assert process.wait(PATIENCE) == 0
        assert "producer.start()" in process.stdout.read()
    with Consumer(server.address, group="readers", topics="refunds", start="earliest") as consumer:
        assert sorted(texts(take(consumer, 2))) == ["child", "parent"]
