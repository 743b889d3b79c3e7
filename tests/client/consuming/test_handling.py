"""No message is acknowledged, given up or unlocked before its work is done."""

import asyncio
import functools
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.servers.processes import wait_until
from liftmq import Consumer, UsageError, aio
from liftmq.client.consuming.core import ConsumerCore
from tests.client.support import PATIENCE, Cluster, program, take, texts

OPTIONS = {"group": "g", "topics": "t", "start": "earliest"}


@pytest.fixture
def cluster(liftmq_server):
    cluster = Cluster(liftmq_server.address)
    with cluster.cleanup:
        cluster.producer().send_batch(cluster.topic(1, "t"), ["placed", "paid"])
        yield cluster


@pytest.fixture
def draining(monkeypatch):
    """Set at a closing consumer's third look for unfinished messages. One that did not wait takes two."""
    event, is_busy = threading.Event(), ConsumerCore._is_busy
    looks = itertools.count(1)

    def watched(core, reader):
        busy = is_busy(core, reader)
        if reader.queue.topic == "t" and next(looks) == 3:
            event.set()
        return busy

    monkeypatch.setattr(ConsumerCore, "_is_busy", watched)
    return event


def generator(message):
    yield


async def async_generator(message):
    yield


async def forgets_to_await(message):
    return asyncio.sleep(0)


def run(consumer, handler):
    if isinstance(consumer, aio.Consumer):
        asyncio.run(consumer.run(handler))
    else:
        consumer.run(handler)


@pytest.mark.parametrize("kind", [Consumer, aio.Consumer])
@pytest.mark.parametrize("handler", [generator, async_generator, functools.partial(generator), None])
def test_a_handler_that_cannot_run_is_refused_before_joining(kind, handler):
    with pytest.raises(UsageError, match="the handler"):
        run(kind("127.0.0.1:1", **OPTIONS), handler)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("kind", [Consumer, aio.Consumer])
@pytest.mark.parametrize("inner", [generator, async_generator, forgets_to_await])
def test_a_wrapped_handler_that_did_not_run_fails_its_message(cluster, kind, inner):
    consumer = kind(cluster.address, orderly=True, **OPTIONS)
    outcomes = []

    def wrapper(message):
        consumer.stop()
        outcomes.append(inner(message))
        return outcomes[0]

    run(consumer, wrapper)
    [outcome] = outcomes
    if asyncio.iscoroutine(outcome):
        outcome.close()
    assert texts(take(cluster.consumer("t", group="g", orderly=True), 2)) == ["placed", "paid"]


@pytest.mark.parametrize("taker", ["the closer", "a thread that ends"])
def test_closing_waits_for_a_message_that_was_passed_to_a_thread(cluster, draining, taker):
    with ThreadPoolExecutor() as pool:
        with Consumer(cluster.address, orderly=True, **OPTIONS) as consumer:
            if taker == "the closer":
                message = next(iter(consumer))
            else:
                with ThreadPoolExecutor() as brief:
                    message = brief.submit(consumer.receive, PATIENCE).result()
            work = pool.submit(lambda: (draining.wait(PATIENCE), message.ack()))
        work.result()
    assert texts(take(cluster.consumer("t", group="g", orderly=True), 1)) == ["paid"]


def test_closing_waits_for_a_message_that_was_passed_to_a_task(cluster, draining):
    async def work(message):
        await asyncio.to_thread(draining.wait, PATIENCE)
        message.ack()

    async def main():
        async with aio.Consumer(cluster.address, **OPTIONS) as consumer:
            async for message in consumer:
                task = asyncio.create_task(work(message))
                consumer.stop()
        await task

    asyncio.run(main())
    assert cluster.committed("g", "t") == [1]


@pytest.mark.parametrize("fails", [False, True])
def test_an_ordered_queue_stays_locked_while_its_message_is_out(cluster, fails):
    consumer = cluster.consumer("t", group="g", orderly=True, drain_timeout=3600 if fails else 0)
    take(consumer, 1, ack=False)
    consumer.__exit__(OSError if fails else None, None, None)
    successor = cluster.consumer("t", group="g", orderly=True)
    assert successor.receive(0.3) is None
    assert len(successor.queues()) == 1


def test_an_exit_during_the_drain_reaches_the_caller(cluster, draining):
    consumer = cluster.consumer("t", group="g", orderly=True)

    def handler(message):
        consumer.stop()
        draining.wait(PATIENCE)
        sys.exit(3)

    with pytest.raises(SystemExit, match="3"):
        consumer.run(handler, concurrency=2)
    assert texts(take(cluster.consumer("t", group="g", orderly=True), 2)) == ["placed", "paid"]


def test_by_default_an_ordered_message_outlasts_an_outage(cluster):
    booked = []

    def handler(message):
        if message.text == "placed" and message.retries < 40:
            message.retry(0)
        else:
            booked.append(message.text)

    cluster.running(cluster.consumer("t", group="g", orderly=True), handler)
    wait_until(lambda: "paid" in booked)
    assert booked == ["placed", "paid"]


def test_by_default_an_unordered_message_has_sixteen_retries():
    assert Consumer("127.0.0.1:1", **OPTIONS)._settings.max_retries == 16


def test_a_delay_is_refused_only_where_it_would_be_cut_short(cluster):
    first, second = take(cluster.consumer("t", group="g"), 2, ack=False)
    with pytest.raises(UsageError, match="at most 7200 seconds"):
        first.retry(delay=7201)
    first.retry(delay=7200)
    second.ack()
    wait_until(lambda: cluster.committed("g", "t") == [2])
    take(cluster.consumer("t", orderly=True), 1, ack=False)[0].retry(delay=86_400)


OUTLIVING_MAIN = """
import sys, threading
from liftmq import Consumer

def work():
    with Consumer(
        sys.argv[1], group="g", topics="t", start="earliest", broadcast=True, offset_file=sys.argv[2]
    ) as consumer:
        threading.main_thread().join()
        consumer.receive(30).ack()
        consumer.commit()
    print("stored")

threading.Thread(target=work).start()
"""


def test_an_offset_file_is_written_after_the_main_thread_has_returned(cluster, tmp_path):
    path = tmp_path / "offsets.json"
    with program(OUTLIVING_MAIN, cluster.address, path) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "stored\n"
    assert texts(take(cluster.consumer("t", group="g", broadcast=True, offset_file=path), 1)) == ["paid"]
