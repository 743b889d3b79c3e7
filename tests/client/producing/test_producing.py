"""A producer's edges: order after a failure, the end of a transaction's block, and the end of a program."""

import asyncio
import threading

import pytest

from liftmq import BatchEntry, Batching, Producer, SendRefusedError, SendUnconfirmedError, UsageError, aio
from liftmq.cli.traffic.send import _HaltingProducer
from liftmq.testing import EmbeddedServer
from tests.client import test_faults
from tests.client.support import PATIENCE, program, take, texts
from tests.client.test_faults import TIMEOUT, is_send, stored

net = test_faults.net
TOO_LARGE = "x" * 2000


@pytest.fixture
def small():
    with EmbeddedServer(max_message_size=1000) as server:
        yield server.address


def test_a_sender_that_waits_for_room_does_not_pass_a_failed_message(small):
    async def main():
        async with aio.Producer(small, batching=Batching(buffer_bytes=1000), timeout=PATIENCE) as producer:
            futures = [await producer.submit("t", body, order_key="k") for body in (TOO_LARGE, "behind")]
            _, behind = await asyncio.gather(*futures, return_exceptions=True)
            assert "overtaken" in str(behind)
            assert (await producer.send("t", "later", order_key="k")).offset == 0

    asyncio.run(main())


def test_a_message_on_its_way_to_the_buffer_does_not_pass_a_failed_one(small):
    def keys_that_take_until_the_failure():
        go.set()
        assert isinstance(failed.exception(PATIENCE), SendRefusedError)
        yield "key"

    def first_when_told(queues):
        go.wait(PATIENCE)
        return queues[0]

    go = threading.Event()
    with Producer(small, timeout=PATIENCE) as producer:
        failed = producer.submit("t", TOO_LARGE, selector=first_when_told)
        behind = producer.submit("t", "x", selector=first_when_told, keys=keys_that_take_until_the_failure())
        assert "overtaken" in str(behind.exception(PATIENCE))


def test_the_send_command_s_producer_never_resumes_an_order(small):
    with _HaltingProducer(small, timeout=PATIENCE) as producer:
        assert producer.submit("t", TOO_LARGE, order_key="k").exception(PATIENCE)
        with pytest.raises(SendRefusedError, match="overtaken"):
            producer.send("t", "later", order_key="k")


def test_a_failed_batch_names_every_entry(net):
    net.broker.lose_reply = is_send
    with pytest.raises(SendUnconfirmedError, match="the 3 messages") as raised:
        net.far.producer(timeout=TIMEOUT).send_batch(net.topic, ["a", BatchEntry("b", message_id="B"), "c"])
    assert raised.value.message_ids == [it.id for it in take(net.direct.consumer(net.topic), 3)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"order_key": "k"}, "cannot keep order"),
        ({"selector": min}, "cannot keep order"),
        ({"delay_level": 19}, "from 1 to 18"),
        ({"keys": 17}, "keys must be .* not int"),
        ({"properties": ["a"]}, "properties must be .* not list"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        Producer("127.0.0.1:1").send_one_way("t", "x", **options)


def test_a_producer_closed_in_the_block_leaves_the_commit_unconfirmed(net):
    async def main():
        producer = aio.Producer(net.server.address, group="shop", checker=bool)
        async with producer.transaction(net.topic, "x"):
            await producer.close()

    with pytest.raises(SendUnconfirmedError, match="was closed"):
        asyncio.run(main())
    producer = net.direct.producer(group="shop", checker=bool)
    with pytest.raises(SendUnconfirmedError, match="was closed"), producer.transaction(net.topic, "x"):
        producer.close()
    producer = net.direct.producer()
    with pytest.raises(KeyError), producer.transaction(net.topic, "x"):
        producer.close()
        raise KeyError


def test_a_transaction_cannot_be_decided_after_its_block(net):
    with net.direct.producer().transaction(net.topic, "x") as transaction:
        pass
    for decide in (transaction.rollback, transaction.leave_to_checker):
        with pytest.raises(UsageError, match="has ended"):
            decide()
    assert stored(net) == 1


FORKS_IN_A_BLOCK = """
import os, signal, sys, liftmq
with liftmq.Producer(sys.argv[1]) as producer, producer.transaction(sys.argv[2], "x"):
    if not os.fork():
        signal.alarm(20)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_forked_in_the_block_leaves_it_to_the_parent(net):
    with program(FORKS_IN_A_BLOCK, net.server.address, net.topic) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "7\n"
    assert stored(net) == 1


OUTLIVES_MAIN = """
import sys, threading, liftmq
def work():
    threading.main_thread().join()
    with liftmq.Producer(sys.argv[1]) as producer:
        print(producer.send(sys.argv[2], "late").offset)
threading.Thread(target=work).start()
"""


def test_a_thread_can_resolve_a_name_and_send_after_the_main_thread_has_returned(net):
    with program(OUTLIVES_MAIN, net.server.address.replace("127.0.0.1", "localhost"), net.topic) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "0\n"
    assert texts(take(net.direct.consumer(net.topic), 1)) == ["late"]


# The sockets of a loop that has ended can only be left to the collector.
OUTLIVES_ITS_LOOP = """
import asyncio, sys, liftmq.aio
producer = liftmq.aio.Producer(sys.argv[1])
async def submit():
    futures = [await producer.submit(sys.argv[2], "x") for _ in range(3)]
    futures[0].add_done_callback(id)
    return futures
for use in (producer.start, producer.close):
    futures = asyncio.run(submit())
    asyncio.run(use())
    print([isinstance(future.exception(), liftmq.SendError) for future in futures])
"""


def test_futures_left_by_a_loop_that_ended_fail_at_the_next_use_or_close(net):
    with program(OUTLIVES_ITS_LOOP, net.server.address, net.topic) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "[True, True, True]\n" * 2
