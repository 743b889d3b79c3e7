"""Receives, acks, renewal, dead letters and membership, in both modes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest

from harness.servers.processes import wait_until
from harness.wire.grpc_calls import code_of, collect, message, ok, span
from liftmq import Producer
from liftmq.proxy.codec import wire
from liftmq.proxy.handlers.receives import PUSH_WAIT_MS, receive_wait_ms


def brokers(site):
    return [each.broker for each in site.brokers.values()]


def waiting_on(site, topic):
    return site.on_loop(lambda: [topic in each.held_pops._rivals for each in brokers(site)])


def invisible_until(site, group, topic):
    def read():
        pop_topics = filter(None, (each.pop_state.pop_topic(group, topic) for each in brokers(site)))
        return [
            each.until_ms
            for pop_topic in pop_topics
            for pop_queue in pop_topic.pop_queues.values()
            for each in pop_queue.messages.values()
        ]

    return site.on_loop(read)


def nothing(caller, group, topic):
    return code_of(caller.receive(group, topic)) == "MESSAGE_NOT_FOUND"


@pytest.mark.parametrize("broker", ["broker-a", "broker-b"])
def test_a_waiting_receive_gets_what_is_sent_to_either_broker(site, caller, topic, group, broker):
    ok(caller.route(topic))
    waiting = caller.start_receive(group, topic, wait_s=25)
    wait_until(lambda: all(waiting_on(site, topic)), interval_s=0.005)
    with Producer(site.address) as producer:
        producer.send(
            topic, b"hi", selector=lambda queues: [q for q in queues if q.broker_name == broker][-1]
        )
    (got,) = ok(collect(waiting)).messages
    assert got.system_properties.store_host == site.brokers[broker].address


def test_waiting_receives_share_the_messages_and_a_cancelled_one_takes_none(site, caller, topic, group):
    ok(caller.route(topic))
    cancelled = caller.start_receive(group, topic, count=1, wait_s=25)
    wait_until(lambda: all(waiting_on(site, topic)), interval_s=0.005)
    waiting = [caller.start_receive(group, topic, count=1, wait_s=25) for _ in range(6)]
    cancelled.cancel()
    ok(caller.call("SendMessage", messages=[message(topic, b"%d" % n) for n in range(6)]))
    got = [ok(collect(each)).messages[0] for each in waiting]
    assert sorted((int(each.body), each.system_properties.delivery_attempt) for each in got) == [
        (n, 1) for n in range(6)
    ]


def test_an_empty_receive_ends_before_its_deadline_and_a_push_consumers_not_at_once(caller, topic, group):
    assert code_of(caller.receive(group, topic, wait_s=0.05)) == "MESSAGE_NOT_FOUND"
    client = Fake(request_timeout_ms=3000)
    assert receive_wait_ms(13_000, client, wire.ReceiveArgs()) == 11_500
    assert receive_wait_ms(8000, client, wire.ReceiveArgs(wait=span(20))) == 7000
    assert receive_wait_ms(None, client, wire.ReceiveArgs(wait=span(0), renews=True)) == 5000
    assert receive_wait_ms(9_000_000, client, wire.ReceiveArgs()) == 60_000


def test_filters_apply_and_a_receive_takes_at_most_32(caller, topic):
    batch = [message(topic, b"%d" % n, {"n": str(n)}, tag="ab"[n % 2]) for n in range(40)]
    ok(caller.call("SendMessage", messages=batch))
    assert len(caller.take("all", topic, count=50)) == 32
    by_tag = caller.take("by-tag", topic, filter_expression={"type": "TAG", "expression": "b"})
    assert [int(each.body) for each in by_tag] == list(range(1, 40, 2))
    by_sql = caller.take("by-sql", topic, filter_expression={"type": "SQL", "expression": "n > 37"})
    assert [each.body for each in by_sql] == [b"38", b"39"]


def test_a_new_filter_gets_what_is_sent_just_after_the_old_ones_last_receive(caller, topic, group):
    red, green = ({"type": "TAG", "expression": tag} for tag in ("red", "green"))
    assert code_of(caller.receive(group, topic, wait_s=0.1, filter_expression=red)) == "MESSAGE_NOT_FOUND"
    ok(caller.send(topic, b"wanted", tag="green"))
    assert [each.body for each in caller.take(group, topic, filter_expression=green)] == [b"wanted"]


def test_a_bad_receive_says_what_is_wrong(caller, topic, group):
    assert "the invisibleTime is too small" in caller.receive(group, topic, invisible_s=9).status.message
    assert "the invisibleTime is too large" in caller.receive(group, topic, invisible_s=43_201).status.message
    bad_sql = {"type": "SQL", "expression": "a >"}
    assert code_of(caller.receive(group, topic, filter_expression=bad_sql)) == "ILLEGAL_FILTER_EXPRESSION"
    assert code_of(caller.receive("a group", topic)) == "ILLEGAL_CONSUMER_GROUP"
    assert code_of(caller.receive(group, topic, count=0)) == "BAD_REQUEST"


def test_a_late_or_foreign_ack_fails_at_the_top_and_the_message_returns(
    site, caller, elsewhere, topic, group
):
    ok(caller.call("SendMessage", messages=[message(topic, b"late"), message(topic, b"timely")]))
    late, timely = caller.take(group, topic, count=1, invisible_s=10) + caller.take(
        group, topic, invisible_s=60
    )
    assert code_of(caller.ack("another", timely)) == "INVALID_RECEIPT_HANDLE"
    site.advance(11)
    mixed = elsewhere.ack(group, timely, late)
    assert "INVALID_RECEIPT_HANDLE" in mixed.status.message
    assert [code_of(each) for each in (mixed, *mixed.entries)] == [
        code_of(mixed),
        "OK",
        "INVALID_RECEIPT_HANDLE",
    ]
    failed = caller.change(group, late, 30)
    assert (code_of(failed), failed.receipt_handle) == (code_of(mixed), late.system_properties.receipt_handle)
    (again,) = caller.take(group, topic)
    assert (again.body, again.system_properties.delivery_attempt) == (b"late", 2)
    again.system_properties.receipt_handle = "0 1700000000000 10000 0 0 broker-a 0 0 0"
    assert code_of(caller.ack(group, again)) == "INVALID_RECEIPT_HANDLE"


def test_acks_that_arrive_together_each_get_their_own_answer(caller, topic, group):
    ok(caller.call("SendMessage", messages=[message(topic) for _ in range(32)]))
    got = caller.take(group, topic)
    for each in got[::3]:
        broker, queue, offset, pop_id, until = each.system_properties.receipt_handle.split()
        each.system_properties.receipt_handle = f"{broker} {queue} {offset} {int(pop_id) + 1} {until}"
    with ThreadPoolExecutor(16) as pool:
        codes = list(pool.map(lambda each: code_of(caller.ack(group, each)), got))
    assert codes == ["OK" if n % 3 else "INVALID_RECEIPT_HANDLE" for n in range(32)]


def test_a_changed_invisible_time_holds_and_its_ack_is_final(site, caller, elsewhere, topic, group):
    ok(caller.send(topic))
    (got,) = caller.take(group, topic, invisible_s=10)
    got.system_properties.receipt_handle = ok(elsewhere.change(group, got, 60)).receipt_handle
    site.advance(11)
    assert nothing(caller, group, topic)
    ok(caller.ack(group, got))
    ok(caller.ack(group, got))
    site.advance(60)
    assert nothing(caller, group, topic)


def test_a_push_consumers_invisible_time_is_renewed_under_the_same_handle(
    site, caller, elsewhere, topic, group
):
    ok(caller.send(topic))
    (got,) = caller.take(group, topic, invisible_s=None)
    for _ in range(2):
        before = invisible_until(site, group, topic)
        site.advance(16)
        wait_until(lambda: invisible_until(site, group, topic) > before, interval_s=0.01)  # noqa: B023
    assert nothing(elsewhere, group, topic)
    ok(elsewhere.ack(group, got))
    assert invisible_until(site, group, topic) == []


def test_a_failure_is_retried_when_the_consumer_says_and_is_a_dead_letter_at_the_limit(
    site, caller, elsewhere, admin, topic, group
):
    admin.create_group(group, max_retries=1)
    sent = ok(caller.send(topic)).entries[0]
    (got,) = caller.take(group, topic, invisible_s=None)
    ok(elsewhere.change(group, got, 50))
    site.advance(40)  # The first proxy's renewal must not undo it.
    assert nothing(caller, group, topic)
    waiting = caller.start_receive(group, topic, wait_s=25, invisible_s=None)
    site.advance(11)
    (got,) = ok(collect(waiting)).messages
    assert got.system_properties.delivery_attempt == 2
    ok(caller.change(group, got, 1))
    (dead,) = caller.take("undertaker", f"%DLQ%{group}")
    origin = dead.system_properties.dead_letter_queue
    assert (origin.topic, origin.message_id) == (topic, sent.message_id)


def test_a_group_made_on_a_fifo_topic_is_ordered_and_only_a_stuck_group_waits(caller, admin, topic, group):
    admin.create_topic(topic, 1, message_type="FIFO", broker="broker-b")
    settings = caller.telemetry().as_consumer(group, topic)
    wanted = settings.subscription
    assert (wanted.fifo, wanted.receive_batch_size, settings.backoff_policy.max_attempts) == (True, 32, 17)
    assert wanted.long_polling_timeout.ToMilliseconds() == PUSH_WAIT_MS
    for body in (b"a1", b"a2", b"b1"):
        ok(caller.send(topic, body, message_group=chr(body[0])))
    stuck, other = (caller.take(group, topic, count=1, invisible_s=None)[0] for _ in range(2))
    assert (stuck.body, other.body, nothing(caller, group, topic)) == (b"a1", b"b1", True)
    for _ in range(2):
        ok(caller.call_with_handle("ForwardMessageToDeadLetterQueue", group, stuck))
    assert [each.body for each in caller.take(group, topic)] == [b"a2"]
    assert [each.body for each in caller.take("undertaker", f"%DLQ%{group}")] == [b"a1"]
    ok(
        caller.call_with_handle("ForwardMessageToDeadLetterQueue", "another", other)
    )  # Or the SDK would never stop.


def test_a_repeated_attempt_gets_the_same_messages(caller, topic, group):
    ok(caller.send(topic))
    first, again = (caller.take(group, topic, invisible_s=None, attempt_id="try-1") for _ in range(2))
    assert first == again


def test_the_one_assignment_stays_the_same_whatever_the_topic_does(caller, elsewhere, admin, topic, group):
    admin.create_topic(topic, 2, broker="broker-a")
    asked = {"topic": {"name": topic}, "group": {"name": group}}
    asked["endpoints"] = {"scheme": "IPv4", "addresses": [{"host": "127.0.0.1", "port": 1}]}
    before = ok(caller.call("QueryAssignment", **asked)).assignments
    admin.create_topic(topic, 4, broker="broker-b")
    assert len(before) == 1
    assert ok(elsewhere.call("QueryAssignment", **asked)).assignments == before


def test_a_consumer_is_a_member_with_its_true_lag_until_it_shuts_down(site, caller, admin, topic, group):
    for _ in range(5):
        ok(caller.send(topic, tag="paid"))
    caller.telemetry().as_consumer(group, topic, expression="paid")
    paid = {"type": "TAG", "expression": "paid"}
    _, done = caller.take(group, topic, count=2, invisible_s=None, filter_expression=paid)
    ok(caller.ack(group, done))
    wait_until(lambda: site.on_loop(lambda: all(group in each.clients.consumers for each in brokers(site))))
    online = admin.members(group)
    assert [(each.client_id, each.language) for each in online.members] == [(caller.id, "JAVA")]
    assert (online.subscriptions, online.conflicts, admin.lag(group).lag) == ({topic: "paid"}, [], 4)
    ok(caller.call("NotifyClientTermination", group={"name": group}))
    wait_until(lambda: not admin.members(group).members, interval_s=0.02)
    site.advance(2)
    back = [each for _ in range(2) for each in caller.take(group, topic)]
    assert [each.system_properties.delivery_attempt for each in back] == [1] * 4


def test_a_consumer_that_dies_goes_offline_and_its_messages_return(
    site, connect, caller, admin, topic, group
):
    ok(caller.send(topic))
    with contextlib.closing(connect(site.grpc_address)) as dying:
        ok(dying.call("Heartbeat", group={"name": group}, client_type="PUSH_CONSUMER"))
        dying.take(group, topic, invisible_s=None)
        wait_until(lambda: site.on_loop(lambda: all(group in b.clients.consumers for b in brokers(site))))
    wait_until(lambda: site.advance(2) or not admin.members(group).members, interval_s=0.02)
    site.advance(31)
    assert caller.take(group, topic)[0].system_properties.delivery_attempt == 2
