import random

import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper, attempts, bodies, popped_in
from harness.inprocess.rig import DAY, HOUR, SECOND, refused
from liftmq.broker.consume.pop import held_pops, picker
from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.extensions import pop
from liftmq.protocol.extensions.pop import PopResult
from liftmq.protocol.remoting.command import Command


@pytest.fixture
def reader(rig):
    rig.create_topic("orders", queues=4)
    return Popper(rig)


def send(rig, *texts, topic="orders", queue=0, **properties):
    for text in texts:
        rig.client.send(topic, text, queue, **properties)


def test_consumers_share_a_queue_and_an_unacknowledged_message_returns(rig, reader):
    send(rig, b"a", b"b", b"c")
    (a,), (b, c) = reader.receive(1), reader.receive()
    assert attempts([a, b, c]) == [(b"a", 1), (b"b", 1), (b"c", 1)]
    reader.ack(a, c)
    rig.advance(INVISIBLE_MS - 1)
    assert reader.receive() == []
    rig.advance(1)
    assert attempts(reader.drain()) == [(b"b", 2)]
    rig.advance(DAY)
    assert reader.receive() == []


def test_one_pop_covers_all_queues_and_none_starves(rig, reader):
    for queue in range(4):
        send(rig, *[b"%d" % queue] * 10, queue=queue)
    assert {reader.receive(1)[0].body for _ in range(4)} == {b"0", b"1", b"2", b"3"}
    assert bodies(reader.receive(queue_id=2)) == [b"2"] * 9
    assert len(reader.receive()) == 27


def test_acknowledging_a_random_half_of_each_batch_ends_with_all_acknowledged(rig, reader):
    chance = random.Random(7)
    for number in range(300):
        send(rig, b"%d" % number, queue=number % 4)
    done = set()
    while len(done) < 300:
        batch = reader.receive()
        assert done.isdisjoint(bodies(batch))
        half = chance.sample(batch, (len(batch) + 1) // 2)
        reader.ack(*half)
        done.update(bodies(half))
        rig.advance(SECOND if batch else INVISIBLE_MS)
    rig.advance(DAY)
    assert reader.receive() == []
    assert [rig.client.committed("orders", queue=queue) for queue in range(4)] == [75] * 4


def test_a_message_acknowledged_after_a_change_of_its_time_never_returns(rig, reader):
    send(rig, b"a")
    (message,) = reader.receive()
    assert reader.act("renew", message, delay_ms=2 * INVISIBLE_MS) == [True]
    rig.advance(INVISIBLE_MS + SECOND)
    assert reader.receive() == []
    reader.ack(message)
    rig.advance(2 * INVISIBLE_MS)
    assert reader.receive() == []


@pytest.mark.parametrize(
    "pairs", [[("a_b", "c"), ("a", "b_c")], [("g" * 120, "t" * 70)]], ids=["alike", "long"]
)
def test_each_group_gets_back_only_its_own_whatever_the_names(rig, pairs):
    readers = [Popper(rig, topic, group) for group, topic in pairs]
    for each in readers:
        send(rig, each.topic.encode(), topic=each.topic)
        assert len(each.receive()) == 1
    rig.advance(INVISIBLE_MS)
    for each in readers:
        assert attempts(each.receive()) == [(each.topic.encode(), 2)]


def test_a_handle_holds_only_for_its_own_delivery_group_and_topic(rig, reader):
    send(rig, b"a")
    (first,) = reader.receive()
    other = Popper(rig, group="others")
    other.receive()
    assert other.act("ack", first) == [False]
    assert Popper(rig, "elsewhere").act("ack", first) == [False]
    assert (
        reader.act("ack", first.receipt._replace(offset=1), first.receipt._replace(queue_id=9)) == [False] * 2
    )
    reader.act("retry", first)
    (second,) = reader.receive()  # In the same millisecond.
    for action in ("ack", "renew", "retry", "release", "bury"):
        assert reader.act(action, first) == [False]
    assert reader.act("ack", second, second) == [True, True]
    assert reader.act("renew", second, delay_ms=SECOND) == [False]


def test_a_late_ack_counts_unless_the_handle_names_its_end(rig, reader):
    send(rig, b"a", b"b")
    a, b = reader.receive()
    strict = a.receipt._replace(expires_ms=rig.clock.now_ms() + INVISIBLE_MS)
    rig.advance(INVISIBLE_MS)
    assert reader.act("ack", strict, b) == [False, True]
    assert bodies(reader.drain()) == [b"a"]
    assert reader.act("ack", strict) == [False]


def test_a_renewal_does_not_undo_a_retry_and_a_release_costs_no_attempt(rig, reader):
    send(rig, b"a", b"b")
    a, b = reader.receive()
    reader.act("retry", a, delay_ms=5 * SECOND)
    reader.act("release", b)
    reader.act("release", b)
    assert reader.act("renew", a, b, delay_ms=HOUR) == [False, False]
    assert attempts(reader.drain()) == [(b"b", 1)]
    rig.advance(5 * SECOND)
    assert attempts(reader.receive()) == [(b"a", 2)]


@pytest.mark.parametrize("how", ["timeout", "retry"])
def test_a_message_is_a_dead_letter_at_the_groups_limit(rig, reader, how):
    rig.broker.groups.update(GroupConfig("readers", retry_max_times=2))
    send(rig, b"bad", TAGS="t", KEYS="k", UNIQ_KEY="ID1", colour="red")
    for attempt in (1, 2, 3):
        (message,) = reader.receive()
        assert message.attempt == attempt
        assert rig.client.bodies("%DLQ%readers") == []
        if how == "retry":
            assert reader.act("retry", message, delay_ms=INVISIBLE_MS) == [True]
        rig.advance(INVISIBLE_MS)
    assert reader.receive() == []
    (dead,) = rig.client.drain("%DLQ%readers")
    wanted = {"TAGS": "t", "KEYS": "k", "colour": "red", "RETRY_TOPIC": "orders", "ORIGIN_MESSAGE_ID": "ID1"}
    assert (dead.body, dead.reconsume_times) == (b"bad", 3)
    assert wanted.items() <= dead.properties().items()
    assert rig.client.committed("orders") == 1


def test_burying_twice_makes_one_dead_letter(rig, reader):
    send(rig, b"bad")
    (message,) = reader.receive()
    assert reader.act("bury", message, message) + reader.act("bury", message) == [True] * 3
    assert rig.client.bodies("%DLQ%readers") == [b"bad"]


def test_a_spent_message_stays_while_no_dead_letter_can_be_stored(rig, reader):
    send(rig, b"bad")
    reader.receive(max_retries=0)
    send(rig, b"good")
    rig.advance(INVISIBLE_MS)
    rig.store.disk_problem = "the disk is full"
    assert bodies(reader.drain(max_retries=0)) == [b"good"]
    rig.store.disk_problem = None
    assert reader.receive(max_retries=0) == []
    assert rig.client.bodies("%DLQ%readers") == [b"bad"]


def test_what_the_retry_topic_holds_comes_with_its_own_topic(rig, reader):
    """Retries from when the group pulled, and dead letters that an operator sends back."""
    send(rig, b"order")
    send(rig, b"refund", topic="refunds")
    for topic in ("orders", "refunds"):
        rig.client.send_back(rig.client.drain(topic)[0])
        rig.client.commit(topic, 1)
    reply = reader.hold()
    rig.advance(11 * SECOND)
    (order,) = popped_in(reply())
    assert (order.body, order.attempt) == (b"order", 2)
    reader.ack(order)
    assert bodies(Popper(rig, "refunds").drain()) == [b"refund"]
    rig.advance(DAY)
    assert reader.receive() == []
    assert [each.lag for each in rig.broker.progress.each_queue("readers", "%RETRY%readers")] == [0]


@pytest.mark.parametrize(("kind", "expression"), [("TAG", "red || blue"), ("SQL92", "size > 5")])
def test_filters_pass_over_messages_and_the_offset_follows(rig, reader, kind, expression):
    reply = reader.hold(expression_type=kind, expression=expression)
    length = rig.broker.journal.length
    send(rig, *[b"no"] * 20, TAGS="green", size=1)
    assert reply() is None and rig.broker.journal.length == length
    rig.advance(SECOND)
    assert rig.client.committed("orders") == 20
    send(rig, b"yes", TAGS="blue", size=9)
    assert bodies(popped_in(reply())) == [b"yes"]


def test_a_held_pop_looks_through_a_long_stretch_that_the_filter_rules_out(rig, reader):
    send(rig, *[b"no"] * 1700, size=1)
    send(rig, b"yes", size=9)
    assert bodies(reader.receive(wait_ms=SECOND, expression_type="SQL92", expression="size > 5")) == [b"yes"]


def test_a_held_pop_wakes_for_new_due_expired_and_retried_messages(rig, reader):
    reply = reader.hold()
    send(rig, b"new", queue=3)
    assert attempts(popped_in(reply())) == [(b"new", 1)]
    reply = reader.hold(wait_ms=60 * SECOND)
    rig.advance(INVISIBLE_MS)
    (again,) = popped_in(reply())
    reply = reader.hold()
    reader.act("retry", again)
    (third,) = popped_in(reply())
    assert third.attempt == 3
    reader.ack(third)
    send(rig, b"due", TIMER_DELAY_SEC=5)
    reply = reader.hold()
    rig.advance(5001)
    assert bodies(popped_in(reply())) == [b"due"]


def test_held_pops_take_turns_and_end_empty(rig, reader):
    gone = rig.connect()
    gone.post(reader.request(wait_ms=20 * SECOND))
    first, second = reader.hold(), reader.hold()
    gone.close()
    send(rig, b"a")
    assert attempts(popped_in(first())) == [(b"a", 1)]
    rig.advance(20 * SECOND - 1)
    assert second() is None
    rig.advance(100)
    assert popped_in(second()) == []
    assert rig.broker.held_pops.held_count == 0


def test_a_probe_tells_of_a_wanted_message_and_takes_nothing(rig, reader):
    reply = reader.hold(0, expression="red")
    send(rig, b"yes", TAGS="red")
    assert pop.decode(reply().body, PopResult) == PopResult([], has_more=True)
    assert attempts(reader.receive(expression="red")) == [(b"yes", 1)]


@pytest.mark.parametrize("tag", ["red", "green"])
def test_a_probe_that_outlives_its_consumer_decides_nothing_for_the_next_filter(rig, reader, tag):
    reader.hold(0, expression="red")
    send(rig, tag.encode(), TAGS=tag)
    assert bodies(reader.drain(expression="green")) == [b"green"] * (tag == "green")
    reader.hold(0, expression="green")


def test_renewals_take_no_more_memory_than_their_messages(rig, reader):
    send(rig, *[b"x"] * 64)
    held = reader.receive(64)
    for step in range(100):
        reader.act("renew", *held, delay_ms=HOUR + step)
    assert rig.broker.pop_state.expiries.size < 8 * len(held)
    rig.advance(HOUR + 100)
    assert len(reader.receive(64)) == 64


def test_a_repeated_attempt_id_gets_the_same_messages(rig, reader):
    send(rig, b"a", b"b", b"c")
    lost = reader.receive(2, attempt_id="x")
    rig.advance(INVISIBLE_MS - 1)
    again = reader.receive(2, attempt_id="x")
    assert [each[:3] for each in again] == [each[:3] for each in lost]
    rig.advance(SECOND)
    assert bodies(reader.drain(attempt_id="y")) == [b"c"]
    reader.ack(*again)
    assert reader.receive(attempt_id="x") == []


def test_where_a_new_group_starts(rig, reader):
    send(rig, b"old")
    rig.advance(HOUR)
    between = rig.clock.now_ms()
    send(rig, b"new")
    starts = {pop.EARLIEST: 2, pop.EARLIEST_IF_YOUNG: 2, between: 1, pop.LATEST: 0}
    for start, count in starts.items():
        assert len(Popper(rig, group=f"g{start}").drain(start=start)) == count
    rig.create_topic("orders", queues=5)
    send(rig, b"in a queue added since", queue=4)
    assert len(Popper(rig, group=f"g{pop.LATEST}").drain(start=pop.LATEST)) == 1


def test_a_group_can_go_from_pulling_to_popping_and_back(rig, reader):
    send(rig, b"a", b"b", b"c", b"d", b"e")
    rig.client.commit("orders", 1)
    b, c = reader.receive(2)
    reader.ack(b)
    assert (c.body, rig.client.committed("orders")) == (b"c", 2)
    rig.client.commit("orders", 4)
    reader.ack(c)
    assert rig.client.committed("orders") == 4
    assert bodies(reader.drain()) == [b"e"]


def test_a_reset_voids_in_flight_messages_and_wakes_a_held_pop(rig, reader):
    send(rig, b"a", b"b")
    a, b = reader.receive()
    reader.ack(a)
    reply = reader.hold()
    rig.client.call(
        Request.INVOKE_BROKER_TO_RESET_OFFSET, group="readers", topic="orders", timestamp=0, isForce="true"
    )
    again = popped_in(reply())
    assert attempts(again) == [(b"a", 1), (b"b", 1)]
    assert reader.act("ack", b) == [False]
    reader.ack(*again)
    rig.restart()
    rig.advance(DAY)
    assert reader.receive() == [] and rig.client.committed("orders") == 2


def test_in_flight_messages_go_with_their_topic(rig, reader):
    send(rig, b"old")
    (old,) = reader.receive()
    reply = reader.hold()
    rig.broker.topics.delete("orders")
    rig.settle()
    refused(reply(), Status.TOPIC_NOT_EXIST)
    assert rig.broker.pop_state.usage.messages == 0
    send(rig, b"new")
    assert attempts(reader.receive()) == [(b"new", 1)]
    assert reader.act("ack", old) == [False]


@pytest.mark.parametrize(("with_offsets", "left"), [(True, [(b"a", 1), (b"b", 1)]), (False, [(b"a", 2)])])
def test_in_flight_messages_go_with_their_groups_offsets(rig, reader, with_offsets, left):
    send(rig, b"a", b"b")
    reader.ack(reader.receive()[1])
    rig.broker.groups.delete("readers", with_offsets)
    rig.advance(INVISIBLE_MS)
    assert attempts(reader.receive()) == left


def test_progress_counts_what_is_truly_left(rig, reader):
    stored = rig.clock.now_ms()
    send(rig, *[b"x"] * 10)
    failed, _, *done = reader.receive(7)
    reader.ack(*done)
    reader.act("retry", failed, delay_ms=HOUR)
    first = next(rig.broker.progress.each_queue("readers", "orders"))
    assert (first.committed, first.pulled, first.lag, first.oldest_stored_ms) == (0, 7, 5, stored)
    assert (first.pops.in_flight, first.pops.retrying) == (1, 1)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"max_count": 257}, Status.INVALID_PARAMETER, "256"),
        ({"invisible_ms": 0}, Status.INVALID_PARAMETER, "invisible"),
        ({"invisible_ms": 13 * HOUR}, Status.INVALID_PARAMETER, "12 hours"),
        ({"queue_id": 4}, Status.INVALID_PARAMETER, "no queue 4"),
        ({"queue_id": -2}, Status.INVALID_PARAMETER, "no queue -2"),
        ({"attempt_id": "x" * 129}, Status.INVALID_PARAMETER, "128"),
        ({"expression_type": "SQL92", "expression": "a >"}, Status.SUBSCRIPTION_PARSE_FAILED, ""),
    ],
)
def test_an_ask_out_of_bounds_is_refused(rig, reader, options, status, words):
    refused(rig.client.ask(reader.request(**options)), status, words)


def test_an_ack_request_out_of_bounds_is_refused(rig, reader):
    send(rig, b"a")
    held = reader.receive()
    for request in (
        reader.ack_request("ack", held * 257),
        reader.ack_request("renew", held, delay_ms=13 * HOUR),
        reader.ack_request("retry", held, delay_ms=-1),
        reader.ack_request("forget", held),
        Command(Request.ACK_POPPED, body=b"\xc1"),
    ):
        refused(rig.client.ask(request), Status.INVALID_PARAMETER)


def test_a_pop_is_bounded_in_bytes_but_always_takes_one(rig, reader):
    send(rig, *[b"x" * 3000] * 4)
    assert [len(reader.receive(max_bytes=size)) for size in (10, 7000)] == [1, 2]


def test_unacknowledged_messages_and_held_pops_are_bounded(rig, reader, monkeypatch):
    monkeypatch.setattr(picker, "MAX_TRACKED_PER_POP_TOPIC", 3)
    monkeypatch.setattr(held_pops, "MAX_HELD", 1)
    reader.hold(queue_id=1)
    refused(rig.client.ask(reader.request(wait_ms=SECOND)), Status.FLOW_CONTROL, "wait")
    send(rig, *[b"x"] * 5)
    held = reader.receive()
    assert len(held) == 3
    refused(rig.client.ask(reader.request()), Status.FLOW_CONTROL, "unacknowledged")
    reader.ack(held[1])
    assert len(reader.receive()) == 1


def test_a_batch_costs_the_log_little(rig, reader):
    send(rig, *[b"x"] * 33)
    reader.receive(1)
    end = rig.store.log.end
    reader.ack(*reader.receive())
    assert rig.store.log.end - end < 32 * 30
