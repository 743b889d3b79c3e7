import asyncio
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from harness.servers.processes import wait_until
from liftmq import AlreadySettledError, ServerError, Sql, UsageError, aio
from tests.client.support import PATIENCE, numbers, program, take, take_until, texts, unique


def filled(cluster, count, queues=1):
    topic = cluster.topic(queues)
    producer = cluster.producer()
    for index, text in enumerate(numbers(count)):
        producer.submit(topic, text, selector=lambda queues, index=index: queues[index % len(queues)])
    producer.close()
    return topic


def dead_letters(cluster, group, count):
    return take(cluster.consumer(f"%DLQ%{group}"), count)


def test_the_offset_stops_at_the_first_unfinished_message(cluster):
    topic, group = filled(cluster, 10), unique("group")
    with cluster.consumer(topic, group=group, drain_timeout=0) as consumer:
        messages = take(consumer, 10, ack=False)
        for message in messages[:3] + messages[4:]:
            message.ack()
        consumer.commit()
        cluster.assert_committed(group, topic, 3)
        with pytest.raises(AlreadySettledError):
            messages[0].retry()
    with pytest.raises(UsageError, match="delivered again"):
        messages[3].ack()
    start = cluster.assert_committed(group, topic, 3)
    with cluster.consumer(topic, group=group) as consumer:
        assert texts(take(consumer, 10 - start)) == numbers(10 - start, start)
        wait_until(lambda: cluster.committed(group, topic) == [10])


def test_prefetched_messages_are_not_committed(cluster):
    topic, group = filled(cluster, 10), unique("group")
    with cluster.consumer(topic, group=group) as consumer:
        take(consumer, 2)
    cluster.assert_committed(group, topic, 2)


def test_no_more_than_prefetch_messages_are_out_at_once(cluster):
    consumer = cluster.consumer(filled(cluster, 20), prefetch=4)
    messages = take(consumer, 4, ack=False)
    assert consumer.receive(0.2) is None
    for message in messages:
        message.ack()
    assert texts(take(consumer, 16)) == numbers(16, 4)


def test_latest_skips_only_what_came_before_the_group(cluster):
    topic, group = filled(cluster, 4, queues=2), unique("group")
    cluster.consumer(topic, group=group, start="latest").close()
    cluster.admin.update_topic(topic, queues=3)
    wait_until(lambda: len(cluster.admin.topic_status(topic).queues) == 3)
    wait_until(
        lambda: cluster.producer().send(topic, "p", selector=lambda queues: queues[-1]).queue.queue_id == 2
    )
    consumer = cluster.consumer(topic, group=group, start="latest")
    messages = take_until(consumer, lambda message: message.queue.queue_id == 2)
    assert set(texts(messages + consumer.receive_batch(timeout=0.1))) == {"p"}


def test_start_at_a_time_and_seek(cluster):
    topic = filled(cluster, 3)
    last = take(cluster.consumer(topic), 3)[-1]
    between = last.stored_at + timedelta(milliseconds=2)
    wait_until(lambda: datetime.now(UTC) > between + timedelta(milliseconds=2), interval_s=0.005)
    producer, group = cluster.producer(), unique("group")
    producer.send(topic, "later")
    consumer = cluster.consumer(topic, group=group, start=between)
    [held] = take(consumer, 1, ack=False)
    assert held.text == "later"
    consumer.seek("earliest")
    held.ack()
    assert cluster.committed(group, topic) == [0]
    assert texts(take(consumer, 2)) == numbers(2)
    consumer.seek(1, queue=held.queue)
    assert texts(take(consumer, 1)) == ["00001"]
    consumer.seek(between, topic=topic)
    assert texts(take(consumer, 1)) == ["later"]
    consumer.seek("earliest")
    consumer.seek("latest")
    producer.send(topic, "newest")
    assert texts(take(consumer, 1)) == ["newest"]


def test_tag_filter_even_where_hashes_collide(cluster):
    topic = cluster.topic(1)
    producer = cluster.producer()
    for tag in ("BB", "Aa", "other", None, "已付"):
        producer.send(topic, tag or "untagged", tag=tag)
    assert texts(take(cluster.consumer({topic: "Aa || 已付"}), 2)) == ["Aa", "已付"]


def test_sql_filter(cluster):
    topic = cluster.topic(1)
    producer = cluster.producer()
    for amount in ("5", "500", "50", "101"):
        producer.send(topic, amount, properties={"amount": amount})
    assert texts(take(cluster.consumer({topic: Sql("amount > 100")}), 2)) == ["500", "101"]
    with pytest.raises(ServerError) as raised:
        cluster.consumer({topic: Sql("amount >")})
    assert raised.value.status == 23


def test_a_failing_handler_is_retried_and_then_dead_lettered(cluster):
    topic, group = filled(cluster, 3), unique("group")
    seen = []

    def handler(message):
        seen.append((message.text, message.retries, message.topic, message.id))
        if message.text == "00000" or (message.text == "00001" and message.retries == 0):
            raise ValueError

    cluster.running(cluster.consumer(topic, group=group, max_retries=2), handler, concurrency=4)
    [dead] = dead_letters(cluster, group, 1)
    wait_until(lambda: len(seen) == 6)
    assert sorted(it[:2] for it in seen) == [
        *[("00000", 0), ("00000", 1), ("00000", 2), ("00001", 0), ("00001", 1), ("00002", 0)]
    ]
    assert {it[2:] for it in seen if it[0] == "00000"} == {(topic, dead.id)}
    wait_until(lambda: cluster.committed(group, topic) == [3])


def test_dead_letter_skips_the_retries(cluster):
    topic, group = filled(cluster, 1), unique("group")
    with cluster.consumer(topic, group=group) as consumer:
        take(consumer, 1, ack=False)[0].dead_letter()
    cluster.assert_committed(group, topic, 1)
    assert texts(dead_letters(cluster, group, 1)) == ["00000"]


def test_a_forgotten_message_comes_again_after_ack_timeout(cluster):
    consumer = cluster.consumer(filled(cluster, 1), ack_timeout=0.2)
    [forgotten] = take(consumer, 1, ack=False)
    [again] = take(consumer, 1)
    assert (again.id, again.retries) == (forgotten.id, 1)
    forgotten.ack()


def test_an_orderly_queue_waits_for_its_failing_message_and_then_moves_on(cluster):
    topic, group = filled(cluster, 3), unique("group")
    seen = []

    def handler(message):
        seen.append((message.text, message.retries))
        if message.text == "00001":
            raise ValueError

    consumer = cluster.consumer(topic, group=group, orderly=True, max_retries=2, retry_pause=0.01)
    cluster.running(consumer, handler, concurrency=4)
    wait_until(lambda: cluster.committed(group, topic) == [3])
    assert seen == [("00000", 0), ("00001", 0), ("00001", 1), ("00001", 2), ("00002", 0)]
    assert texts(dead_letters(cluster, group, 1)) == ["00001"]


def test_an_orderly_queue_changes_hands_only_after_its_message_is_finished(cluster):
    topic, group = filled(cluster, 6, queues=2), unique("group")
    first = cluster.consumer(topic, group=group, orderly=True, drain_timeout=0)
    held = take(first, 2, ack=False)
    second = cluster.consumer(topic, group=group, orderly=True)
    wait_until(lambda: len(first.queues()) == len(second.queues()) == 1)
    assert second.receive(0.5) is None
    for message in held:
        message.ack()
    moved = second.queues()[0].queue_id
    assert texts(take(second, 2)) == numbers(6)[2 + moved :: 2]
    assert texts(take(first, 2)) == numbers(6)[3 - moved :: 2]


def test_an_orderly_batch_comes_again_in_order(cluster):
    topic = filled(cluster, 5)
    calls = []

    def handler(messages):
        calls.append(texts(messages))
        if len(calls) == 1:
            messages[0].ack()
            raise ValueError

    consumer = cluster.consumer(topic, orderly=True, retry_pause=0.01)
    cluster.running(consumer, handler, batches=True, size=3, concurrency=2)
    wait_until(lambda: len(calls) == 3)
    assert calls == [numbers(3), numbers(3, 1), ["00004"]]


@pytest.mark.parametrize("orderly", [False, True])
def test_members_join_and_leave_and_nothing_is_lost(cluster, orderly):
    topic, group = cluster.topic(6), unique("group")
    producer, seen, sent, members = cluster.producer(), [], [], []

    def send_some():
        for text in numbers(120, len(sent)):
            sent.append(text)
            producer.submit(topic, text, order_key=f"k{int(text) % 12}")

    def handler(message):
        time.sleep(0.001)
        seen.append(message.text)

    for joins in (True, True, True, False, True, False, False):
        send_some()
        if joins:
            members.append(cluster.consumer(topic, group=group, orderly=orderly))
            cluster.running(members[-1], handler, concurrency=3)
        else:
            members.pop(0).close()
        send_some()
        wait_until(lambda: sorted(len(it.queues()) for it in members) == [6 // len(members)] * len(members))
    wait_until(lambda: set(seen) == set(sent))
    if orderly:
        for key in range(12):
            assert [text for text in seen if int(text) % 12 == key] == sent[key::12]


def test_every_broadcast_member_gets_everything_and_resumes_from_its_file(cluster, tmp_path):
    topic, group = filled(cluster, 4), unique("group")
    options = {"group": group, "broadcast": True, "offset_file": tmp_path / "offsets.json", "retry_pause": 0}
    assert texts(take(cluster.consumer(topic, group=group, broadcast=True), 4)) == numbers(4)
    with cluster.consumer(topic, **options) as consumer:
        assert texts(take(consumer, 2)) == numbers(2)
    with cluster.consumer(topic, **options) as consumer:
        third, fourth = take(consumer, 2, ack=False)
        fourth.ack()
        third.retry()
        assert [(it.text, it.retries) for it in take(consumer, 1)] == [("00002", 1)]


def test_an_operator_resets_a_running_group(cluster):
    topic, group = filled(cluster, 3), unique("group")
    consumer = cluster.consumer(topic, group=group)
    take(consumer, 3)
    consumer.commit()
    cluster.admin.reset_offsets(group, topic, "earliest")
    # Apache's broker tells a held pull of the reset only when something wakes it.
    cluster.producer().send(topic, "00003")
    take_until(consumer, lambda message: message.text == "00000")
    assert texts(take(consumer, 3)) == numbers(3, 1)


DRAINING = """
import asyncio, sys, time
import liftmq.aio

address, topic, group, style = sys.argv[1:]
options = dict(group=group, topics=topic, start="earliest", orderly=True, timeout=20)

stops = []
for kind in (liftmq.Consumer, liftmq.aio.Consumer):
    kind.stop = lambda consumer, stop=kind.stop: stops.append(stop(consumer))

def handle(message):
    print("working on", message.text)
    while not stops:
        time.sleep(0.01)
    print("stopping")
    input()

async def main():
    await liftmq.aio.Consumer(address, **options).run(lambda message: asyncio.to_thread(handle, message))

if style == "asyncio":
    asyncio.run(main())
elif style == "iterate":
    with liftmq.Consumer(address, **options) as consumer:
        for message in consumer:
            handle(message)
            message.ack()
else:
    liftmq.Consumer(address, **options).run(handle, concurrency=int(style))
print("drained")
"""


@pytest.mark.parametrize("style", ["1", "4", "iterate", "asyncio"])
def test_sigterm_lets_the_handler_finish_then_commits_and_unlocks(cluster, style):
    topic, group = filled(cluster, 3), unique("group")
    with program(DRAINING, cluster.address, topic, group, style) as process:
        assert process.stdout.readline() == "working on 00000\n"
        process.send_signal(signal.SIGTERM)
        assert process.stdout.readline() == "stopping\n"
        assert process.communicate("\n", PATIENCE)[0] == "drained\n"
        assert process.returncode == 0
    assert texts(take(cluster.consumer(topic, group=group, orderly=True), 2)) == numbers(2, 1)


def test_closing_gives_up_on_a_stuck_handler_without_committing_its_message(cluster):
    topic, group = filled(cluster, 3), unique("group")
    release, seen = threading.Event(), []
    consumer = cluster.consumer(topic, group=group, drain_timeout=0.1)
    runner = cluster.running(
        consumer, lambda it: (seen.append(it), it.text == "00001" and release.wait()), concurrency=2
    )
    wait_until(lambda: len(seen) == 3)
    consumer.stop()
    runner.join(PATIENCE)
    release.set()
    cluster.assert_committed(group, topic, 1)


def test_asyncio_handlers_overlap_and_cancelling_run_drains_them(cluster):
    topic, group = filled(cluster, 8), unique("group")

    async def main():
        together, finish, finished = asyncio.Barrier(5), asyncio.Event(), []

        async def handler(message):
            await together.wait()
            await finish.wait()
            finished.append(message.text)

        consumer = aio.Consumer(cluster.address, group=group, topics=topic, start="earliest", timeout=10)
        running = asyncio.create_task(consumer.run(handler, concurrency=4))
        await together.wait()
        running.cancel()
        asyncio.get_running_loop().call_later(0.05, finish.set)
        with pytest.raises(asyncio.CancelledError):
            await running
        return finished

    assert sorted(asyncio.run(main())) == numbers(4)
    cluster.assert_committed(group, topic, 4)
