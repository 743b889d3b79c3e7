"""The Python side of sdk.py, with the SDK's default settings and the standard event loop.

`python-batches` works as the Java program does, with explicit batches both ways. `python-each` makes a call
for each message and leaves the batching to the SDK. Both check and acknowledge every message.
"""

import asyncio
import json
import sys
import time
from collections import deque

from liftmq.aio import Consumer, Producer

QUEUES = 4
BODY_SIZE = 128
# The producer pauses when the consumer is this far behind, so the two run side by side.
WINDOW = 50_000
BATCH = 1000
BATCHES_IN_FLIGHT = 16
PATIENCE_S = 60


class Round:
    def __init__(self, address: str, topic: str, marker: int) -> None:
        self.topic = topic
        # A round's body is its own, so what an earlier round left uncommitted is not counted.
        self.body = bytes([marker]) * BODY_SIZE
        self.producer = Producer(address, timeout=PATIENCE_S)
        self.consumer = Consumer(
            address, group="bench-python", topics=topic, start="earliest", handle_sigterm=False
        )
        self.per_queue = [0] * QUEUES
        self.pending = deque()
        self.consumed = 0
        self.awaited = 0
        self.progress = asyncio.Event()

    async def run(self, seconds: float) -> dict[str, object]:
        async with self.producer, self.consumer:
            consuming = asyncio.create_task(self.consume())
            for queue in range(QUEUES):
                await self.producer.send(self.topic, self.body, selector=lambda each, at=queue: each[at])
            await self.wait_until_consumed(QUEUES)
            self.consumed = sent = 0
            began, cpu_before = time.perf_counter(), time.process_time()
            while time.perf_counter() - began < seconds:
                await self.send_some()
                sent += BATCH
                await self.wait_until_consumed(sent - WINDOW)
            await self.confirm_the_rest()
            await self.wait_until_consumed(sent)
            spent = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_before}
            self.consumer.stop()
            await consuming
        if not sent == self.consumed == sum(self.per_queue):
            sys.exit(
                f"{sent} messages were sent, {sum(self.per_queue)} acknowledged, {self.consumed} consumed"
            )
        return {"per_queue": self.per_queue, **spent}

    async def wait_until_consumed(self, count: int) -> None:
        self.awaited = count
        while self.consumed < count:
            self.progress.clear()
            await asyncio.wait_for(self.progress.wait(), PATIENCE_S)


class Batches(Round):
    async def send_some(self) -> None:
        self.pending.append(asyncio.create_task(self.producer.send_batch(self.topic, [self.body] * BATCH)))
        await self.confirm_the_rest(BATCHES_IN_FLIGHT - 1)

    async def confirm_the_rest(self, leave: int = 0) -> None:
        while len(self.pending) > leave:
            receipts = await self.pending.popleft()
            self.per_queue[receipts[0].queue.queue_id] += len(receipts)

    async def consume(self) -> None:
        while messages := await self.consumer.receive_batch(BATCH):
            for message in messages:
                self.consumed += message.body == self.body
                message.ack()
            if self.consumed >= self.awaited:
                self.progress.set()


class Each(Round):
    async def send_some(self) -> None:
        for _ in range(BATCH):
            self.pending.append(await self.producer.submit(self.topic, self.body))
        while self.pending and self.pending[0].done():
            self.per_queue[self.pending.popleft().result().queue.queue_id] += 1

    async def confirm_the_rest(self) -> None:
        for future in self.pending:
            self.per_queue[(await future).queue.queue_id] += 1

    async def consume(self) -> None:
        async for message in self.consumer:
            self.consumed += message.body == self.body
            message.ack()
            if self.consumed == self.awaited:
                self.progress.set()


if __name__ == "__main__":
    kind = {"python-batches": Batches, "python-each": Each}[sys.argv[1]]
    for number, line in enumerate(sys.stdin):
        address, topic, seconds = line.split()
        print(json.dumps(asyncio.run(kind(address, topic, number % 256).run(float(seconds)))), flush=True)
