import pytest

from harness.inprocess.rig import DAY, EVERY_HOUR, SECOND, bodies, log_offset_of, pull_request, refused
from liftmq.broker.consume.pull import MAX_BYTES
from liftmq.protocol.codes import Request, Status


def outcome(reply):
    return reply.code, *(int(reply.fields[name]) for name in ("nextBeginOffset", "minOffset", "maxOffset"))


def test_each_position(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR)
    client = rig.client
    rig.create_topic("orders")
    assert outcome(client.pull("orders", 0)) == (Status.PULL_NOT_FOUND, 0, 0, 0)
    assert outcome(client.pull("orders", 5)) == (Status.PULL_OFFSET_MOVED, 0, 0, 0)
    client.send("orders")
    rig.fill_segments(2)
    client.send("orders", TAGS="a")
    client.send("orders", TAGS="a")
    rig.run_retention(4 * DAY)
    client = rig.client
    assert outcome(client.pull("orders", 0)) == (Status.PULL_OFFSET_MOVED, 1, 1, 3)
    assert outcome(client.pull("orders", 1, maxMsgNums=1)) == (Status.SUCCESS, 2, 1, 3)
    assert outcome(client.pull("orders", 1, expression="b")) == (Status.PULL_RETRY_IMMEDIATELY, 3, 1, 3)
    assert outcome(client.pull("orders", 3)) == (Status.PULL_NOT_FOUND, 3, 1, 3)
    assert outcome(client.pull("orders", 4)) == (Status.PULL_OFFSET_MOVED, 3, 1, 3)


@pytest.mark.parametrize(
    ("settings", "count"), [({}, 32), ({"max_transfer_count_on_message_in_memory": 99}, 50)]
)
def test_a_reply_holds_no_more_than_the_setting_allows(make_rig, settings, count):
    rig = make_rig(**settings)
    for _ in range(60):
        rig.client.send("orders")
    assert len(bodies(rig.client.pull("orders", maxMsgNums=50))) == count


def test_a_reply_is_bounded_but_never_empty(make_rig):
    rig = make_rig(mapped_file_size_commit_log=4 * 2**20)
    for size in (MAX_BYTES + 1, 100_000, 100_000, 100_000):
        rig.client.send("orders", b"x" * size)
    assert [len(bodies(rig.client.pull("orders", offset))) for offset in (0, 1)] == [1, 2]


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [("*", "01234"), ("", "01234"), ("Aa", "0"), (" BB || 已付 ", "12"), ("😀", "3"), ("none", "")],
)
def test_tag_filters_are_exact(rig, expression, wanted):
    for number, tag in enumerate(["Aa", "BB", "已付", "😀", ""]):  # The first two share a hash.
        rig.client.send("orders", b"%d" % number, TAGS=tag)
    assert b"".join(rig.client.bodies("orders", expression=expression)).decode() == wanted


def test_sql_filters(rig):
    for amount in (5, 50, "many"):
        rig.client.send("orders", str(amount).encode(), amount=amount, TAGS="paid")
    assert rig.client.bodies(
        "orders", expression="amount > 10 AND TAGS = 'paid'", expressionType="SQL92"
    ) == [b"50"]
    refused(
        rig.client.pull("orders", expression="amount >", expressionType="SQL92"),
        Status.SUBSCRIPTION_PARSE_FAILED,
    )
    rig.restart(enable_property_filter=False)
    reply = rig.client.pull("orders", expression="a = 1", expressionType="SQL92")
    refused(reply, Status.SYSTEM_ERROR, "enablePropertyFilter")


def test_a_held_pull_is_woken_by_the_send_itself(rig):
    rig.create_topic("orders", 2)
    consumer = rig.connect()
    held = consumer.post(pull_request("orders", expression="paid", hold_ms=15 * SECOND))
    rig.client.send("orders", b"other queue", 1, TAGS="paid")
    rig.client.send("orders", b"other tag", TAGS="new")
    assert consumer.reply_to(held) is None
    assert consumer.call(Request.GET_MAX_OFFSET, topic="orders", queueId=0).fields == {"offset": "1"}
    rig.client.send("orders", b"wanted", TAGS="paid")
    reply = consumer.reply_to(held)
    assert (bodies(reply), reply.fields["nextBeginOffset"]) == ([b"wanted"], "2")


def test_a_held_pull_ends_at_its_deadline_and_commits_only_on_arrival(rig):
    rig.client.send("orders")
    held = rig.client.post(pull_request("orders", 1, hold_ms=15 * SECOND, commitOffset=0))
    rig.client.commit("orders", 1)
    rig.advance(15 * SECOND - 1)
    assert rig.client.reply_to(held) is None
    rig.advance(250)
    assert outcome(rig.client.reply_to(held)) == (Status.PULL_NOT_FOUND, 1, 0, 1)
    assert rig.client.committed("orders") == 1


def test_held_pulls_go_with_their_connection(rig):
    rig.create_topic("orders")
    rig.client.ask(pull_request("orders", hold_ms=15 * SECOND))
    assert rig.broker.pulls.held.held_count == 1
    rig.client.close()
    rig.advance(250)
    assert rig.broker.pulls.held.held_count == 0


def test_a_consumer_that_is_not_reading_is_sent_nothing_more(rig):
    rig.create_topic("orders")
    consumer = rig.connect()
    held = consumer.post(pull_request("orders", hold_ms=15 * SECOND))
    consumer.connection.set_write_paused(True)
    later = consumer.post(pull_request("orders"))
    rig.client.send("orders")
    rig.advance(20)
    assert (consumer.reply_to(held), consumer.reply_to(later), consumer.wire.is_reading) == (
        None,
        None,
        False,
    )
    consumer.connection.set_write_paused(False)
    rig.advance(20)
    assert bodies(consumer.reply_to(held)) == bodies(consumer.reply_to(later)) == [b"body"]
    assert consumer.wire.is_reading


def test_a_pull_without_a_subscription_uses_the_heartbeats(rig):
    for tag in "ab":
        rig.client.send("orders", tag.encode(), TAGS=tag)
    refused(rig.client.pull("orders", expression=None), Status.SUBSCRIPTION_NOT_EXIST)
    rig.client.heartbeat("c1", "readers", {"orders": "b"}, version=5)
    refused(rig.client.pull("orders", expression=None, subVersion=6), Status.SUBSCRIPTION_NOT_LATEST)
    assert bodies(rig.client.pull("orders", expression=None, subVersion=5)) == [b"b"]


def test_search_by_time(rig):
    start = rig.clock.now_ms()
    for step in (0, 10, 0, 10):
        rig.advance(step)
        rig.client.send("orders")

    def search(time, **fields):
        reply = rig.client.call(
            Request.SEARCH_OFFSET_BY_TIMESTAMP, topic="orders", queueId=0, timestamp=start + time, **fields
        )
        return int(reply.fields["offset"])

    assert [search(time) for time in (-1, 0, 1, 10, 20, 21)] == [0, 0, 1, 1, 3, 4]
    assert search(10, boundaryType="UPPER") == 2
    earliest = rig.client.call(Request.GET_EARLIEST_MSG_STORETIME, topic="orders", queueId=0)
    assert earliest.fields == {"timestamp": str(start)}


def test_view_by_id(rig):
    for properties in ({}, {"DELAY": 3}):
        offset = log_offset_of(rig.client.send("orders", b"seen", **properties))
        assert bodies(rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=offset)) == [b"seen"]
    for wrong in (offset + 1, -1, 2**62):
        refused(rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=wrong), Status.SYSTEM_ERROR, "no message")
