"""No gRPC call keeps the loop: large bodies are worked on elsewhere, and calls share a slice of time."""

import asyncio
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.inprocess.clock import ManualClock
from harness.servers.processes import wait_until
from harness.wire.grpc_calls import code_of, ok
from liftmq import Producer
from liftmq.budget import SLICE_MS
from liftmq.proxy.grpc.pacer import Pacer
from liftmq.proxy.handlers import deliveries
from liftmq.testing import EmbeddedServer

LARGE = bytes(range(256)) * 20_000


@pytest.fixture(scope="module")
def server():
    with EmbeddedServer() as running:
        yield running


@pytest.mark.parametrize("codec", ["zlib", "lz4", "zstd"])
def test_others_are_served_while_a_large_body_is_unpacked(server, connect, topic, monkeypatch, codec):
    has_begun, may_end, unpack = threading.Event(), threading.Event(), deliveries.large_body

    def unpack_slowly(*given):
        has_begun.set()
        assert may_end.wait(30)
        return unpack(*given)

    monkeypatch.setattr(deliveries, "large_body", unpack_slowly)
    with Producer(server.address, compression=codec) as producer, ThreadPoolExecutor() as pool:
        for body in (b"before", LARGE, b"after"):
            producer.send(topic, body, order_key="one queue")
        taking = pool.submit(connect(server.grpc_address).take, "g", topic)
        assert has_begun.wait(30)
        ok(connect(server.grpc_address).send(f"{topic}-other"))
        may_end.set()
        got = taking.result()
    assert [each.body for each in got] == [b"before", LARGE, b"after"]
    assert got[1].system_properties.body_digest.checksum == hashlib.md5(LARGE).hexdigest().upper()


def test_a_receive_that_is_cancelled_while_its_body_is_unpacked_gives_it_back(
    server, connect, topic, monkeypatch
):
    caller, unpack = connect(server.grpc_address), deliveries.large_body

    def cancel_first(*given):
        monkeypatch.undo()
        stream.cancel()
        ok(caller.route(topic))  # On the same connection, so the cancellation has arrived.
        return unpack(*given)

    monkeypatch.setattr(deliveries, "large_body", cancel_first)
    ok(caller.send(topic, b"first"))
    ok(caller.ack("g", *caller.take("g", topic)))
    stream = caller.start_receive("g", topic, wait_s=20)
    with Producer(server.address, compression="zlib") as producer:
        producer.send(topic, LARGE)
    wait_until(stream.cancelled)
    (got,) = caller.take("g", topic)
    assert (got.body, got.system_properties.delivery_attempt) == (LARGE, 1)


def test_a_long_filter_is_compiled_in_steps_and_still_judged(server, connect, topic):
    caller, terms = connect(server.grpc_address), " or ".join(f"m = {each}" for each in range(1500))
    ok(caller.send(topic, properties={"m": "1499"}))
    assert len(caller.take("g", topic, filter_expression={"type": "SQL", "expression": terms})) == 1
    bad = {"type": "SQL", "expression": f"{terms} or"}
    assert code_of(caller.receive("g", topic, filter_expression=bad)) == "ILLEGAL_FILTER_EXPRESSION"


def test_tasks_take_one_slice_a_turn_between_them():
    clock, order = ManualClock(), []

    async def work(pacer, number):
        await pacer.wait_for_time()
        clock.advance(SLICE_MS)
        order.append(number)

    async def main():
        pacer = Pacer(asyncio.get_running_loop(), clock)
        tasks = [asyncio.create_task(work(pacer, number)) for number in range(200)]
        while not all(each.done() for each in tasks):
            before = len(order)
            await asyncio.sleep(0)
            assert len(order) - before <= 2

    asyncio.run(main())
    assert sorted(order) == list(range(200))
