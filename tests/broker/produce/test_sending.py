import struct

import pytest

from harness.inprocess.rig import SEGMENT, batch_request, log_offset_of, refused, send_request
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.message.hosts import parse_offset_message_id
from liftmq.protocol.message.properties import MAX_SENT_PROPERTIES
from liftmq.protocol.message.record import Message, encode_record
from liftmq.protocol.remoting.command import ONE_WAY, Command


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("message_id", ["ABC123", 'q"uote\\中'])
def test_a_send_is_stored_as_sent(rig, binary, message_id):
    request = send_request(
        "orders", b"a\0b", 2, {"UNIQ_KEY": message_id, "TAGS": "付", "x": "y"}, h=-7, f=0x331, g=12
    )
    request.binary = binary
    reply = rig.client.ask(request)
    (record,) = rig.client.drain("orders", 2)
    assert reply.binary == binary
    assert reply.fields == {
        "msgId": record.offset_id(),
        "queueId": "2",
        "queueOffset": "0",
        "transactionId": message_id,
        "MSG_REGION": "DefaultRegion",
        "TRACE_ON": "true",
    }
    assert (record.body, record.flag, record.sys_flag, record.born_time_ms) == (b"a\0b", -7, 0x301, 12)
    assert record.store_time_ms == rig.clock.now_ms()
    stamp = {"CLUSTER": "DefaultCluster", "MSG_REGION": "DefaultRegion", "TRACE_ON": "true"}
    assert record.properties() == {"UNIQ_KEY": message_id, "TAGS": "付", "x": "y"} | stamp


def test_long_field_names(rig):
    fields = {"topic": "orders", "defaultTopic": "TBW102", "defaultTopicQueueNums": 2, "queueId": 1}
    assert rig.client.call(Request.SEND_MESSAGE, b"go", **fields).code == Status.SUCCESS
    assert rig.client.bodies("orders", 1) == [b"go"]


def test_pipelined_sends_keep_their_order_and_wait_for_the_write(rig):
    client = rig.client
    opaques = [client.post(send_request("orders", b"%d" % number)) for number in range(100)]
    assert client.reply_to(opaques[0]) is None
    rig.settle()
    assert [client.reply_to(each).fields["queueOffset"] for each in opaques] == [str(n) for n in range(100)]
    assert client.bodies("orders") == [b"%d" % number for number in range(100)]


def test_a_one_way_send_is_stored_and_not_answered(rig):
    request = send_request("orders")
    request.flag = ONE_WAY
    assert rig.client.ask(request) is None
    assert rig.client.bodies("orders") == [b"body"]


def test_the_broker_picks_queues_in_turn(rig):
    assert {rig.client.send("orders", queue=-1).fields["queueId"] for _ in range(4)} == set("0123")


def test_messages_without_an_id_get_distinct_ones(rig):
    rig.client.ask(batch_request("orders", [(b"a", {}), (b"b", {})]))
    rig.restart()
    rig.client.send("orders")
    assert len({record.properties()["UNIQ_KEY"] for record in rig.client.drain("orders")}) == 3


def test_a_consumed_message_sent_again_carries_no_stale_stamp(rig):
    rig.client.send("orders", **{"CLUSTER": "other", "POP_CK": "1", "__CRC32#": "0000000000"})
    (record,) = rig.client.drain("orders")
    assert [record.encoded_properties.count(name) for name in (b"CLUSTER", b"POP_CK", b"__CRC32#")] == [
        1,
        0,
        1,
    ]


def test_auto_creation_takes_the_smaller_queue_count(make_rig):
    rig = make_rig(default_topic_queue_nums=6)
    rig.client.ask(send_request("few", d=2))
    rig.client.ask(send_request("many", d=64))
    assert [rig.broker.topics.get(name).write_count for name in ("few", "many")] == [2, 6]


def test_with_auto_creation_off(make_rig):
    rig = make_rig(auto_create_topic_enable=False, auto_create_subscription_group=False)
    for template in ("TBW102", "DefaultCluster"):
        refused(
            rig.client.ask(send_request("orders", c=template)), Status.TOPIC_NOT_EXIST, "topic create orders"
        )
    rig.create_topic("orders")
    rig.client.send("orders")
    refused(rig.client.pull("orders"), Status.SUBSCRIPTION_GROUP_NOT_EXIST, "group create readers")
    assert rig.client.bodies("orders") == [b"body"]


@pytest.mark.parametrize(
    "name", ["", "..", "../x", "a/b", "a\\b", "a\0", "a\n", "主题", "t" * 128, "%RETRY%../x"]
)
def test_bad_names_are_refused_and_reach_no_path(rig, name):
    before = set(rig.settings.store_path_root_dir.parent.rglob("*"))
    refused(rig.client.ask(send_request(name)), Status.INVALID_PARAMETER, "name")
    created = rig.client.call(
        Request.UPDATE_AND_CREATE_TOPIC, topic=name, readQueueNums=1, writeQueueNums=1, perm=6
    )
    refused(created, Status.INVALID_PARAMETER, "name")
    refused(rig.client.call(Request.DELETE_TOPIC_IN_BROKER, topic=name), Status.INVALID_PARAMETER, "name")
    rig.checkpoint()
    added = set(rig.settings.store_path_root_dir.parent.rglob("*")) - before
    assert {path.name for path in added if path.is_dir()} <= {"rmq_sys_liftmq_journal", "0"}


@pytest.mark.parametrize(
    "name", ["rmq_sys_liftmq_journal", "SCHEDULE_TOPIC_XXXX", "RMQ_SYS_TRANS_HALF_TOPIC"]
)
def test_internal_topics_are_closed(rig, name):
    refused(rig.client.ask(send_request(name)), Status.NO_PERMISSION, "own")
    assert rig.client.pull(name).code == Status.TOPIC_NOT_EXIST
    refused(rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=0), Status.SYSTEM_ERROR, "no message")


def test_permissions(make_rig):
    rig = make_rig()
    rig.create_topic("read-only", perm=4)
    rig.create_topic("write-only", perm=2)
    refused(rig.client.ask(send_request("read-only")), Status.NO_PERMISSION, "not writable")
    refused(rig.client.pull("write-only"), Status.NO_PERMISSION, "not readable")
    rig.restart(broker_permission=4)
    refused(rig.client.ask(send_request("write-only")), Status.NO_PERMISSION, "brokerPermission")


def test_limits(make_rig):
    rig = make_rig(max_message_size=1000)
    rig.client.send("orders", b"x" * 1000)
    refused(
        rig.client.ask(send_request("orders", b"x" * 1001)), Status.MESSAGE_ILLEGAL, "1001", "maxMessageSize"
    )
    refused(rig.client.ask(send_request("orders", queue=4)), Status.INVALID_PARAMETER, "no queue 4")
    too_long = {"p": "x" * MAX_SENT_PROPERTIES}
    refused(rig.client.ask(send_request("orders", properties=too_long)), Status.MESSAGE_ILLEGAL, "properties")
    refused(rig.client.ask(send_request("orders", h="x")), Status.INVALID_PARAMETER, "field h")
    refused(rig.client.ask(Command(9999)), Status.REQUEST_CODE_NOT_SUPPORTED, "9999")
    rig.restart(max_message_size=2 * SEGMENT)
    refused(
        rig.client.ask(send_request("orders", b"x" * SEGMENT)),
        Status.MESSAGE_ILLEGAL,
        "mappedFileSizeCommitLog",
    )
    assert len(rig.client.drain("orders")) == 1


def test_a_batch_lies_side_by_side_in_one_segment(rig):
    rig.client.send("orders", b"x" * (SEGMENT - 5000))
    reply = rig.client.ask(batch_request("orders", [(b"%d" % n * 1000, {"TAGS": f"t{n}"}) for n in range(5)]))
    records = rig.client.drain("orders")[1:]
    assert reply.fields["queueOffset"] == "1"
    assert reply.fields["msgId"].split(",") == [record.offset_id() for record in records]
    assert parse_offset_message_id(records[0].offset_id())[1] == SEGMENT
    assert [record.properties()["TAGS"] for record in records] == [f"t{n}" for n in range(5)]


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        ({"p": "x" * 32_100}, "properties take"),
        ({"DELAY": "2"}, "delayed"),
        ({"TRAN_MSG": "true"}, "transactional"),
    ],
    ids=["long", "delayed", "transactional"],
)
def test_one_bad_entry_refuses_the_whole_batch(rig, properties, reason):
    reply = rig.client.ask(batch_request("orders", [(b"a", {}), (b"b", properties)]))
    refused(reply, Status.MESSAGE_ILLEGAL, "entry 2", reason)
    assert rig.client.bodies("orders") == []


@pytest.mark.parametrize("length", [32_768, 70_000])
def test_a_batch_entry_whose_properties_overflow_their_length(rig, length):
    request = batch_request("orders", [(b"a", {})])
    properties = b"p\1" + b"x" * (length - 2)
    request.body += (
        struct.pack(">iqii", 23 + length, 0, 0, 1) + b"b" + struct.pack(">H", length & 0xFFFF) + properties
    )
    refused(rig.client.ask(request), Status.MESSAGE_ILLEGAL, "entry 2", str(length), "32767")
    assert rig.client.bodies("orders") == []


def test_a_body_that_imitates_a_record_cannot_be_viewed(rig):
    rig.client.send("payments")
    rig.create_topic("orders")
    forged_at = rig.store.log.end + 88
    forged = encode_record(rig.store.writer, Message(b"forged", b""), b"payments", 0, 0, forged_at, 0)
    assert log_offset_of(rig.client.send("orders", forged)) + 88 == forged_at
    refused(rig.client.call(Request.VIEW_MESSAGE_BY_ID, offset=forged_at), Status.SYSTEM_ERROR, "no message")
