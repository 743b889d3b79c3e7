"""rocketmq-spring-boot-starter, in the application of programs/spring."""

import contextlib
import json

import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import Client, message, now


@pytest.fixture(scope="module")
def shop(driver, server, admin):
    admin.new_topic(name="spring-steps")
    for topic in "spring-orders", "spring-quotes", "spring-audit":
        admin.new_topic(queues=1, name=topic)
    with contextlib.ExitStack() as cleanup:
        yield Client(driver("spring"), server.address, cleanup).open("shop", {})


def order(name, cents=1700):
    return {"id": name, "cents": cents}


def heard(shop, prefix, count):
    def matching():
        return [each for each in shop.received() if each["order"]["id"].startswith(prefix)]

    wait_until(lambda: len(matching()) >= count, what=f"{count} orders named {prefix}")
    return matching()


def names(events):
    return sorted(each["order"]["id"] for each in events)


def test_every_way_of_sending_reaches_the_listener_of_its_tag(shop):
    paid = "spring-orders:paid"
    shop.send_sync(destination="spring-orders:cancelled", order=order("way-other-tag"))
    shop.send_sync(destination=paid, order=order("way-sync"))
    assert shop.send_async(destination=paid, order=order("way-async")) == "SEND_OK"
    shop.send_oneway(destination=paid, order=order("way-oneway"))
    shop.send_batch(destination=paid, orders=[order("way-batch-1"), order("way-batch-2")])

    events = heard(shop, "way-", 5)

    assert names(events) == ["way-async", "way-batch-1", "way-batch-2", "way-oneway", "way-sync"]
    assert {(each["listener"], each["order"]["cents"]) for each in events} == {("paid", 1700)}


def test_an_orderly_listener_keeps_each_order_in_sequence(shop):
    for step in range(20):
        for name in "step-a", "step-b":
            shop.send_orderly(destination="spring-steps", order=order(name, step))
    for name in "step-a", "step-b":
        assert [each["order"]["cents"] for each in heard(shop, name, 20)] == list(range(20))


def test_a_timer_waits(shop):
    due = now() + 2500
    shop.send_at(destination="spring-orders:paid", order=order("timer"), time=due)
    assert heard(shop, "timer", 1)[0]["received_at"] >= due - 1000  # Apache rounds down to a second


def test_transactions_commit_roll_back_and_are_checked(shop):
    outcomes = {
        "undone": ("ROLLBACK", "ROLLBACK"),
        "done": ("COMMIT", "COMMIT"),
        "asked": ("UNKNOWN", "COMMIT"),
    }
    for name, (local, check) in outcomes.items():
        shop.send_in_transaction(
            destination="spring-orders:paid", order=order(f"tx-{name}"), local=local, check=check
        )
    wait_until(lambda: "tx-asked" in names(shop.received()))
    assert set(names(heard(shop, "tx-", 2))) == {"tx-asked", "tx-done"}


def test_a_reply_listener_answers(shop, java):
    # The starter cannot be the one to ask: its client, 5.3.2, stops waiting as soon as the request is sent.
    reply = java.producer().request(message=message("spring-quotes", json.dumps(order("quote", 21))))
    assert json.loads(reply.body) == order("quote", 42)


def test_the_template_pulls(shop):
    shop.send_sync(destination="spring-audit", order=order("审计"))
    assert wait_until(shop.audit) == [order("审计")]
