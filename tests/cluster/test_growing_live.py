"""Growing a topic on two masters, under traffic from the SDK."""

import itertools
import threading

import pytest

from harness.accounts import PLAIN_ACL
from harness.servers.deployments import Deployment
from harness.servers.masters import disordered_keys
from harness.servers.processes import wait_until
from harness.wire.link import Link
from liftmq import Admin, Credentials, Producer, SendRefusedError, ServerError, UsageError
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request
from liftmq.protocol.extensions.growth import Plan
from tests.cli.client_support import liftmq
from tests.client.support import take, texts, unique

pytestmark = pytest.mark.system

KEYS = [f"order-{number}" for number in range(16)]


def refresh(producer):
    """What it does by itself every 30 s."""
    core = producer._current().core
    core.loop.call_soon_threadsafe(core.batcher.refresh_routes)


def queue_count(producer, topic):
    seen = []
    producer.send(topic, "x", tag="probe", selector=lambda queues: seen.extend(queues) or queues[0])
    return len(seen)


@pytest.mark.parametrize("options", [{}, {"lease": 30}], ids=["pull", "lease"])
def test_keys_stay_in_order_with_both_routes_in_use(masters, sdk, options, monkeypatch):
    monkeypatch.setattr("liftmq.client.waiting._REFRESH_EVERY_S", 0.5)
    topic, is_pinned = unique("topic"), bool(options)
    sdk.admin.create_topic(topic, 2, ordered=is_pinned)
    operator = sdk.cleanup.enter_context(Admin(masters.name_servers[0].address))
    consumer = sdk.consumer({topic: "event"}, orderly=True, **options)
    old, new, steps, receipts = sdk.producer(), sdk.producer(), itertools.count(), []

    def send(*producers):
        for producer in producers:
            step = next(steps)
            futures = [producer.submit(topic, f"{key} {step}", tag="event", order_key=key) for key in KEYS]
            receipts.extend(future.result() for future in futures)

    send(old, new)
    with masters.prolonging_growth(topic, is_pinned):
        operator.grow_topic(topic, settle=0.5)
        wait_until(lambda: refresh(new) or queue_count(new, topic) == 8)
        assert queue_count(old, topic) == 4
        send(new, old, new, old)
        wait_until(lambda: refresh(old) or queue_count(old, topic) == 8)
        wait_until(lambda: masters.name_servers[1].address in str(operator.topic_growth(topic).troubles))
    for receipt in receipts[-len(KEYS) :]:
        assert sdk.admin.message(receipt.offset_id).queue == receipt.queue
    wait_until(lambda: send(new, old) or sdk.admin.topic_growth(topic).is_done)
    send(new, old)

    assert len({each.queue for each in receipts[-len(KEYS) :]}) == 8
    got = texts(take(consumer, len(receipts)))
    assert disordered_keys(got) == []
    assert len(set(got)) == len(receipts)


def test_one_producers_pipeline_keeps_its_order_through_every_phase(masters, sdk):
    topic, stop, futures = sdk.topic(2), threading.Event(), []
    producer = sdk.producer(timeout=60)
    producer.send(topic, "first 0", order_key="first")

    def flood():
        for step in itertools.count():
            futures.extend(producer.submit(topic, f"{key} {step}", order_key=key) for key in KEYS)
            refresh(producer)
            futures[max(len(futures) - 20 * len(KEYS), 0)].result()
            if stop.wait(0.005):
                return

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        with masters.prolonging_growth(topic, False), Admin(masters.name_servers[0].address) as operator:
            operator.grow_topic(topic, 6, settle=0.5)
            wait_until(lambda: len(producer._current().core.batcher.queues(topic).ordered) == 12)
        sdk.admin.grow_topic(topic, 6, wait=True)
    finally:
        stop.set()
        thread.join()

    assert all(future.result() for future in futures)
    assert disordered_keys(texts(take(sdk.consumer(topic, orderly=True), len(futures) + 1))) == []


def test_the_command_finishes_what_was_interrupted_and_does_not_double_twice(masters, sdk):
    topic = sdk.topic(2)

    def grow(*words, **options):
        return liftmq("topic", "grow", topic, "-n", masters.address, *words, **options)

    assert grow("--status", "--json").json == {"topic": topic, "growth": None}
    assert "ask for more" in grow("--queues", 2, status=2).err
    plan = Plan(topic, 4_000_000_000_000, {"broker-a": 2, "broker-b": 2}, 4, 2, 0)
    with Link(masters.a.address) as link:
        link.call(Request.GROW_TOPIC, fastjson.encode(plan))
    wait_until(lambda: "broker-b does not have the plan" in grow("--status").out)
    assert "still growing to 4" in grow("--queues", 8, status=2).err

    assert ["Broker", "broker-b: from 2 to 4 queues"] in grow().rows
    assert "already grown to 4" in grow().out
    assert grow("--queues", 8, "--settle", "0s", "--any-selector", "--json").json["growth"]["phase"] == "done"
    assert [each.write_queues for each in sdk.admin.topic_status(topic).placements] == [8, 8]


def test_a_growth_that_only_some_brokers_have_abandoned_is_not_followed_for_ever(masters, sdk):
    topic = sdk.topic(2)
    sdk.admin.grow_topic(topic, settle=600)
    wait_until(lambda: sdk.admin.topic_growth(topic).seconds_left)
    with Link(masters.a.address) as link:
        link.call(Request.ABANDON_TOPIC_GROWTH, topic=topic)

    with pytest.raises(UsageError, match="--abandon"):
        sdk.admin.grow_topic(topic)
    sdk.admin.abandon_growth(topic)
    assert sdk.admin.topic_growth(topic) is None


def test_a_lost_master_is_waited_for_until_the_growth_is_abandoned(masters, sdk):
    topic = unique("topic")
    sdk.admin.create_topic(topic, 2, ordered=True)
    sdk.admin.grow_topic(topic, settle=600)
    wait_until(lambda: sdk.admin.topic_growth(topic).seconds_left)
    producer = sdk.producer(retries=0)

    def send():
        return producer.send(topic, "x", selector=lambda queues: queues[1]).queue.broker_name

    assert send() == "broker-b"
    masters.b.kill()
    wait_until(lambda: any("cannot ask broker-b" in each for each in sdk.admin.topic_growth(topic).troubles))
    with pytest.raises(SendRefusedError, match="broker-b takes this message"):
        send()

    abandoning = liftmq("topic", "grow", topic, "-n", masters.address, "--abandon", "--yes", status=1)
    assert "missed the broker 'broker-b'" in abandoning.err
    assert send() == "broker-a"
    sdk.admin.forget_broker("broker-b")
    with pytest.raises(UsageError, match="pinned"):
        sdk.admin.grow_topic(topic)


def test_under_access_control_only_an_admin_grows_and_brokers_relay_with_their_own_key(tmp_path):
    rules = PLAIN_ACL
    guarded = {
        "acl_enable": True,
        "acl_file": rules,
        "cluster_access_key": "us",
        "cluster_secret_key": "hush",
    }
    shop = Credentials("shop", "00123456")
    with (
        Deployment("local", tmp_path, brokers=2, **guarded) as site,
        Admin(site.address, credentials=Credentials("operator", "#operator: hush")) as admin,
        Admin(site.address, credentials=shop) as intruder,
        Producer(site.address, credentials=shop) as producer,
    ):
        admin.create_topic("orders", 1, ordered=True)
        with pytest.raises(ServerError, match="admin"):
            intruder.grow_topic("orders")
        admin.grow_topic("orders", settle=600)
        wait_until(lambda: admin.topic_growth("orders").seconds_left)

        receipt = producer.send("orders", "relayed", tag="paid", selector=lambda queues: queues[-1])
        (stored,) = admin.messages("orders")
        assert (stored.queue, stored.tag, stored.id) == (receipt.queue, "paid", receipt.message_id)
        assert receipt.queue.broker_name == "broker-a"
