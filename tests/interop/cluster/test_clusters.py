"""Apache's Java client, as released, on two masters."""

import itertools

import pytest

from harness.servers.masters import disordered_keys
from harness.servers.processes import wait_until
from liftmq import Admin
from tests.interop.clients import message, succeeds, texts, unique

pytestmark = pytest.mark.liftmq_only

KEYS = [f"order-{number}" for number in range(16)]
NEVER = 3_600_000


@pytest.fixture
def operator(masters):
    with Admin(masters.address) as admin:
        yield admin


class Traffic:
    """Two producers take turns with every key. They choose by hash, and their messages carry no key."""

    def __init__(self, java, topic):
        self.topic = topic
        self.prompt, self.stale = java.producer(), java.producer(route_interval=NEVER)
        self.count = 0
        self._steps = itertools.count()

    def send(self, *producers):
        for producer in producers:
            step = next(self._steps)
            receipts = producer.send(*[message(self.topic, f"{key} {step}", order_key=key) for key in KEYS])
            assert {each.status for each in receipts} == {"SEND_OK"}
            self.count += len(receipts)
        return receipts

    def with_both_routes(self):
        wait_until(
            lambda: self.send(self.stale, self.prompt) and self.prompt.queue_count(topic=self.topic) == 8
        )
        self.send(self.prompt, self.stale, self.prompt, self.stale)
        assert self.stale.queue_count(topic=self.topic) == 4

    def consumed_by(self, consumer):
        wait_until(
            lambda: consumer.rebalance() or len(set(texts(consumer.received()))) == self.count, 120, 0.5
        )
        return texts(consumer.received())


@pytest.mark.parametrize(("name", "ordered"), [("java5", False), ("java4", True)])
def test_java_rides_through_a_doubling_and_a_restart(masters, operator, connect, name, ordered):
    first = masters.name_servers[0]
    java, topic = connect(name, first), unique("topic")
    operator.create_topic(topic, 2, ordered=ordered)
    traffic, live = Traffic(java, topic), java.consumer(topic, orderly=True)
    traffic.send(traffic.stale, traffic.prompt)

    with masters.prolonging_growth(topic, ordered), Admin(first.address) as admin:
        admin.grow_topic(topic, settle=1)
        traffic.with_both_routes()
        if name == "java5":  # 4.x waits 30 s for the pulls that a restart cuts off.
            masters.b.kill()
            masters.b.start()
            masters.wait_for_masters(first, 2)
            traffic.prompt.fetch_route(topic=topic)
            traffic.with_both_routes()
        late = java.consumer(topic, orderly=True)
        traffic.stale.fetch_route(topic=topic)
    wait_until(
        lambda: traffic.send(traffic.prompt, traffic.stale) and operator.topic_growth(topic).is_done, 60, 0.2
    )
    receipts = traffic.send(traffic.prompt, traffic.stale)

    assert len({(each.offset_id[:16], each.queue) for each in receipts}) == 8
    assert disordered_keys(traffic.consumed_by(live)) == []
    assert disordered_keys(traffic.consumed_by(late)) == []


def test_that_check_fails_when_the_queues_are_merely_doubled(masters, operator, connect):
    java, topic = connect("java5", masters), unique("topic")
    operator.create_topic(topic, 2)
    traffic = Traffic(java, topic)
    traffic.send(traffic.stale, traffic.prompt)

    operator.update_topic(topic, queues=4)
    traffic.with_both_routes()

    assert disordered_keys(traffic.consumed_by(java.consumer(topic, orderly=True)))


def test_javas_keys_stay_put_while_a_master_is_lost_if_the_topic_is_ordered(masters, operator, connect):
    java, pinned, plain = connect("java5", masters), unique("topic"), unique("topic")
    operator.create_topic(pinned, 2, ordered=True)
    operator.create_topic(plain, 2)
    producer = java.producer()

    def stored(sender, topic):
        return {
            key for key in KEYS if succeeds(lambda key=key: sender.send(message(topic, key, order_key=key)))
        }

    before = {key: producer.send(message(pinned, key, order_key=key))[0] for key in KEYS}
    port = f"{int(masters.a.address.rpartition(':')[2]):08X}"
    on_a = {key for key, receipt in before.items() if receipt.offset_id[8:16] == port}
    masters.b.kill()
    masters.wait_for_masters(masters.name_servers[1], 1)
    masters.name_servers[0].kill()

    late = java.producer()
    wait_until(lambda: succeeds(lambda: late.fetch_route(topic=pinned)))
    wait_until(lambda: succeeds(lambda: producer.fetch_route(topic=pinned)))
    assert stored(producer, pinned) == stored(late, pinned) == on_a != set(KEYS)
    after = {key: late.send(message(pinned, key, order_key=key))[0].queue for key in on_a}
    assert after == {key: before[key].queue for key in on_a}
    # With no pin the client counts only live queues, so every key finds one.
    assert stored(late, plain) == set(KEYS)
