from harness.inprocess.rig import HOUR, SECOND, SEGMENT, batch_request, refused, send_request
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.message.properties import MAX_SENT_PROPERTIES, encode_properties
from liftmq.protocol.names import MAX_GROUP_LENGTH, MAX_TOPIC_LENGTH

RETRY, DEAD = "%RETRY%readers", "%DLQ%readers"


def test_retries_wait_longer_each_time_and_end_in_the_dead_letter_queue(rig):
    rig.client.send("orders", b"failing", UNIQ_KEY="ID1", TAGS="a")
    (record,) = rig.client.drain("orders")
    for attempt, delay in enumerate(rig.settings.message_delay_level[2:]):
        assert rig.client.send_back(record).code == Status.SUCCESS
        rig.restart()
        rig.advance(delay - 1)
        assert len(rig.client.drain(RETRY)) == attempt
        rig.advance(2)
        record = rig.client.drain(RETRY)[attempt]
    assert record.reconsume_times == 16
    rig.client.send_back(record)
    (dead,) = rig.client.drain(DEAD)
    assert (dead.body, dead.reconsume_times) == (b"failing", 17)
    expected = {"UNIQ_KEY": "ID1", "ORIGIN_MESSAGE_ID": "ID1", "RETRY_TOPIC": "orders", "TAGS": "a"}
    assert dead.properties().items() >= expected.items()


def test_the_consumer_chooses_the_level_and_the_limit(rig):
    rig.client.send("orders")
    (record,) = rig.client.drain("orders")
    rig.client.send_back(record, level=1)
    rig.advance(SECOND + 1)
    (retried,) = rig.client.drain(RETRY)
    rig.client.send_back(retried, maxReconsumeTimes=1)
    rig.client.send_back(record, level=-1)
    assert [each.reconsume_times for each in rig.client.drain(DEAD)] == [2, 1]


def test_a_copy_keeps_property_bytes_that_are_not_utf8(rig):
    request = batch_request("orders", [(b"body", {"p": "ab", "UNIQ_KEY": "ab"})])
    request.body = request.body.replace(b"\1ab", b"\1\xff\xfe")
    rig.client.ask(request)
    rig.client.send_back(rig.client.drain("orders")[0])
    rig.advance(HOUR)
    assert b"p\1\xff\xfe\2" in rig.client.drain(RETRY)[0].encoded_properties


def test_send_back_needs_a_message(rig):
    for offset in (0, 5, 10**12):
        reply = rig.client.call(Request.CONSUMER_SEND_MSG_BACK, group="readers", offset=offset, delayLevel=0)
        refused(reply, Status.SYSTEM_ERROR, "no message")


def test_a_retry_sent_as_an_ordinary_message(rig):
    properties = {"DELAY": "3", "TRAN_MSG": "true", "RETRY_TOPIC": "orders"}
    for body, times in ((b"retried", 2), (b"spent", 3)):
        assert rig.client.ask(send_request(RETRY, body, 0, properties, j=times, l=2)).code == Status.SUCCESS
    assert (rig.client.bodies(RETRY), rig.client.bodies(DEAD)) == ([], [b"spent"])
    rig.advance(11 * SECOND)
    assert rig.client.bodies(RETRY) == [b"retried"]


def test_what_an_orderly_consumer_gives_up_on_is_dead_lettered_at_once(rig):
    rig.create_topic("orders")
    rig.client.lock("c1", "orders")
    rig.client.ask(send_request(RETRY, b"stuck", 0, {"DELAY": "5"}, j=2, l=2))
    assert rig.client.bodies(DEAD) == [b"stuck"]


def test_the_largest_message_that_is_accepted_goes_all_the_way(make_rig):
    rig = make_rig(broker_cluster_name="c" * 100)
    topic, group = "t" * MAX_TOPIC_LENGTH, "g" * MAX_GROUP_LENGTH
    properties = {
        "TRAN_MSG": "true",
        "PGROUP": "producers",
        "TIMER_DELAY_SEC": "1",
        "UNIQ_KEY": "i" * 56,
        "p": "x",
    }
    properties["p"] *= MAX_SENT_PROPERTIES - len(encode_properties(properties)) + 1
    size = SEGMENT - MAX_SENT_PROPERTIES
    while (half := rig.client.ask(send_request(topic, b"x" * size, 0, properties))).code != Status.SUCCESS:
        refused(half, Status.MESSAGE_ILLEGAL, "mappedFileSizeCommitLog")
        size -= 16
    assert rig.client.end_transaction(half, SysFlag.COMMIT).code == Status.SUCCESS
    rig.advance(HOUR)
    assert rig.client.send_back(rig.client.drain(topic)[0], group).code == Status.SUCCESS
    rig.advance(HOUR)
    assert (
        rig.client.send_back(rig.client.drain("%RETRY%" + group)[0], group, level=-1).code == Status.SUCCESS
    )
    assert rig.client.bodies("%DLQ%" + group) == [b"x" * size]
