"""The SDK's consumers when their topic is made again, their group is reset, or the test clock moves."""

import asyncio
import json

import pytest

from harness.servers.processes import wait_until
from liftmq import UsageError, aio
from liftmq.client.consuming.core import open_consumers
from liftmq.client.consuming.pop.source import PopSource
from liftmq.client.consuming.pull.requests import BrokerRequests
from liftmq.testing import EmbeddedServer
from tests.client.support import PATIENCE, Cluster, numbers, take, texts, unique


@pytest.fixture(scope="module")
def server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def cluster(server):
    cluster = Cluster(server.address)
    with cluster.cleanup:
        yield cluster


def send(cluster, topic, bodies):
    cluster.producer().send_batch(topic, bodies)


def make_again(cluster, topic):
    cluster.admin.delete_topic(topic)
    cluster.topic(1, topic)


@pytest.mark.parametrize("kind", [{}, {"orderly": True}, {"broadcast": True}, {"lease": 30}], ids=str)
def test_a_consumer_reads_all_of_a_topic_that_is_made_again(cluster, kind):
    topic = cluster.topic(1)
    consumer = cluster.consumer(topic, **kind)
    send(cluster, topic, numbers(100))
    take(consumer, 100)
    make_again(cluster, topic)
    send(cluster, topic, numbers(150, 1000))
    assert sorted(texts(take(consumer, 150))) == numbers(150, 1000)


def test_an_offset_file_of_an_earlier_topic_is_not_believed(server, cluster, tmp_path):
    topic, path = cluster.topic(1), tmp_path / "offsets.json"
    options = {"group": unique("group"), "broadcast": True, "offset_file": path}
    send(cluster, topic, numbers(10))
    with cluster.consumer(topic, **options) as consumer:
        take(consumer, 10)
    assert [each["offset"] for each in json.loads(path.read_text())] == [10]
    server.restart()  # The broker now knows nothing of the group's reading.
    make_again(cluster, topic)
    send(cluster, topic, numbers(15, 100))
    assert texts(take(cluster.consumer(topic, **options), 15)) == numbers(15, 100)


@pytest.mark.parametrize("prefetch", [4, 256], ids=["buffer full", "fetched to the end"])
def test_a_reset_frees_an_orderly_consumer_that_is_stuck(cluster, prefetch):
    topic, group = cluster.topic(1), unique("group")
    send(cluster, topic, numbers(20))
    seen = []

    def handle(message):
        seen.append(message.text)
        if message.text == "00002":
            message.retry()

    options = {"orderly": True, "max_retries": 10**6, "retry_pause": 0.02, "prefetch": prefetch}
    cluster.running(cluster.consumer(topic, group=group, **options), handle)
    wait_until(lambda: seen.count("00002") > 2)
    cluster.admin.reset_offsets(group, topic, "latest")
    send(cluster, topic, ["after"])
    wait_until(lambda: "after" in seen)
    assert set(seen) == {*numbers(3), "after"}
    wait_until(lambda: cluster.committed(group, topic) == [21])


@pytest.mark.parametrize("prefetch", [8, 256], ids=["buffer full", "fetched to the end"])
def test_after_a_reset_only_what_is_already_in_a_handler_is_handled(cluster, prefetch):
    topic, group = cluster.topic(1), unique("group")
    send(cluster, topic, numbers(200))
    consumer = cluster.consumer(topic, group=group, prefetch=prefetch)
    [held] = take(consumer, 1, ack=False)
    cluster.admin.reset_offsets(group, topic, "latest")
    [reader] = [reader for core in open_consumers() for reader in core._own_readers()]
    wait_until(lambda: not reader.buffer.waiting)
    held.ack()
    send(cluster, topic, ["after"])
    assert texts(take(consumer, 1)) == ["after"]


def test_a_consumer_that_a_notice_has_moved_commits_even_the_offset_that_it_committed_last(cluster):
    topic, group = cluster.topic(1), unique("group")
    send(cluster, topic, numbers(20))
    consumer = cluster.consumer(topic, group=group)
    take(consumer, 20)
    consumer.commit()
    [reader] = [reader for core in open_consumers() for reader in core._own_readers()]

    async def is_behind_after_a_move():
        reader.move(20)
        return reader.is_behind_with_commit

    assert consumer._started().runner.call(is_behind_after_a_move())


def test_a_seek_after_a_reset_holds(cluster):
    topic, group = cluster.topic(1), unique("group")
    send(cluster, topic, numbers(20))
    consumer = cluster.consumer(topic, group=group)
    queue = take(consumer, 20)[0].queue
    cluster.admin.reset_offsets(group, topic, "latest")
    consumer.seek(17, queue=queue)
    assert texts(take(consumer, 3)) == numbers(3, 17)


@pytest.fixture
def slow_acks(monkeypatch):
    """An ack or a retry takes some turns of the consumer's loop, and a round trip, before it leaves."""

    def delayed(original):
        async def late(self, *arguments):
            session = self._session if isinstance(self, BrokerRequests) else self._context.session
            for _ in range(20):
                await session.name_servers.cluster(PATIENCE)
            return await original(self, *arguments)

        return late

    monkeypatch.setattr(BrokerRequests, "send_back", delayed(BrokerRequests.send_back))
    monkeypatch.setattr(PopSource, "_send_acks", delayed(PopSource._send_acks))


@pytest.mark.parametrize("kind", [{}, {"lease": 30}], ids=str)
def test_a_retry_is_due_once_the_server_has_advanced(server, cluster, slow_acks, kind):
    topic = cluster.topic(1)
    consumer = cluster.consumer(topic, **kind)
    send(cluster, topic, ["again"])
    take(consumer, 1, ack=False)[0].retry(delay=3600)
    server.advance(7200)
    assert [(each.text, each.retries) for each in take(consumer, 1)] == [("again", 1)]


@pytest.mark.parametrize("kind", [{}, {"lease": 30}], ids=str)
def test_an_advance_that_would_overtake_a_retry_on_its_own_loop_says_so(server, cluster, kind):
    topic = cluster.topic(1)
    send(cluster, topic, ["again"])

    async def main():
        options = {"group": unique("group"), "topics": topic, "start": "earliest", **kind}
        async with aio.Consumer(server.address, **options) as consumer:
            (await consumer.receive(PATIENCE)).retry(delay=3600)
            with pytest.raises(UsageError, match=r"await consumer\.commit"):
                server.advance(7200)
            await consumer.commit()
            server.advance(7200)
            again = await consumer.receive(PATIENCE)
            again.ack()
            return again.retries

    assert asyncio.run(main()) == 1
