import asyncio
import base64

import pytest

from harness.accounts import PLAIN_ACL
from harness.inprocess.popping import Popper
from harness.inprocess.rig import DAY, SECOND, bodies, refused
from liftmq.acl.control import AccessControl
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.admin import ConsumeStats, PopProgress, by_queue
from liftmq.protocol.bodies.pop import AssignmentQuery, Assignments, ModeSetting
from liftmq.protocol.bodies.routes import QueueData, TopicRoute
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.extensions.pop import ReceiptHandle
from liftmq.protocol.message.record import decode_records
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.signature import sign
from liftmq.remoting.guard import BrokerGuard


def command(code, body=b"", **fields):
    return Command(code, {name: str(value) for name, value in fields.items()}, body)


def pop(topic="orders", group="readers", **fields):
    fields = {"queueId": -1, "maxMsgNums": 32, "invisibleTime": 10 * SECOND, "initMode": 0} | fields
    return command(Request.POP_MESSAGE, consumerGroup=group, topic=topic, **fields)


def about(code, popped, offset, topic="orders", group="readers", **fields):
    """With the handle that Java makes from a reply."""
    handle = "0 {popTime} {invisibleTime} {reviveQid} 0 broker-a 0 ".format(**popped.fields) + str(offset)
    return command(
        code, consumerGroup=group, topic=topic, queueId=0, offset=offset, extraInfo=handle, **fields
    )


def batch_ack(popped, bits, start=0, topic="orders", group="readers"):
    run = {"c": group, "t": topic, "r": "0", "so": start, "q": 0, "b": base64.b64encode(bits).decode()}
    run |= {"rq": int(popped.fields["reviveQid"]), "pt": int(popped.fields["popTime"]), "it": 1}
    return command(Request.BATCH_ACK_MESSAGE, fastjson.encode({"brokerName": "broker-a", "acks": [run]}))


def set_mode(mode, topic="orders", group="readers"):
    return command(Request.SET_MESSAGE_REQUEST_MODE, fastjson.encode(ModeSetting(topic, group, mode)))


def query(client_id, strategy="AVG", topic="orders", group="readers"):
    return command(
        Request.QUERY_ASSIGNMENT, fastjson.encode(AssignmentQuery(topic, group, client_id, strategy))
    )


def test_a_changed_handle_acknowledges_and_a_stale_one_does_not(rig):
    ask = rig.client.ask
    for body in (b"a", b"b"):
        rig.client.send("orders", body)
    popped = ask(pop())
    assert (bodies(popped), popped.fields["popTime"]) == ([b"a", b"b"], str(rig.clock.now_ms()))
    changed = ask(about(Request.CHANGE_MESSAGE_INVISIBLETIME, popped, 0, invisibleTime=20 * SECOND))
    rig.advance(10 * SECOND)
    again = rig.client.ask(pop())
    assert [(each.body, each.reconsume_times) for each in decode_records(again.body)] == [(b"b", 1)]
    refused(ask(about(Request.ACK_MESSAGE, popped, 1)), Status.NO_MESSAGE)
    assert ask(about(Request.ACK_MESSAGE, changed, 0)).code == Status.SUCCESS
    assert ask(about(Request.ACK_MESSAGE, again, 1)).code == Status.SUCCESS
    rig.advance(DAY)
    assert rig.client.ask(pop()).code == Status.POLLING_TIMEOUT


def test_an_ordered_pop_counts_the_deliveries_of_those_behind_the_first_too(rig):
    for body in (b"a", b"b"):
        rig.client.send("orders", body)
    for count in range(3):
        popped = rig.client.ask(pop(order="true"))
        assert [each.reconsume_times for each in decode_records(popped.body)] == [count, count]
        rig.restart("stop")
        rig.advance(10 * SECOND)


def test_a_batch_ack_counts_its_bits_from_the_start_offset(rig):
    for number in range(12):
        rig.client.send("orders", b"%d" % number)
    rig.client.commit("orders", 2)
    popped = rig.client.ask(pop())
    assert rig.client.ask(batch_ack(popped, bytes([0b11111101, 0b01]), start=2)).code == Status.SUCCESS
    refused(rig.client.ask(batch_ack(popped, b"\xff" * 513)), Status.INVALID_PARAMETER, "4096")
    reply = rig.client.call(Request.GET_CONSUME_STATS, consumerGroup="readers")
    first = next(iter(by_queue(fastjson.decode(reply.body, ConsumeStats).offset_table).values()))
    assert (first.consumer_offset, first.pull_offset, first.leases) == (3, 12, PopProgress(2, 2, 0))
    rig.advance(10 * SECOND)
    assert bodies(rig.client.ask(pop())) == [b"3", b"11"]


def test_a_handle_that_makes_no_sense_is_refused(rig):
    request = command(Request.ACK_MESSAGE, consumerGroup="g", topic="t", queueId=0, offset=0, extraInfo="0 x")
    refused(rig.client.ask(request), Status.INVALID_PARAMETER, "not a pop handle")


def test_assignments_cover_every_broker_and_follow_the_mode(rig):
    async def route_of(topic):
        return TopicRoute(queue_datas=[QueueData(name, 2, 2, 6) for name in ("broker-b", "broker-a")])

    def assigned(*arguments, **options):
        async def ask():
            opaque = rig.client.post(query(*arguments, **options))
            await asyncio.sleep(0)
            rig.settle()
            return rig.client.reply_to(opaque)

        rig.front._handlers[Request.QUERY_ASSIGNMENT].__self__._route_of = route_of
        reply = asyncio.run(ask())
        if reply.code != Status.SUCCESS:
            return reply.remark
        found = fastjson.decode(reply.body, Assignments).message_queue_assignments
        return found and [f"{e.mode} {e.message_queue.broker_name} {e.message_queue.queue_id}" for e in found]

    rig.create_topic("orders", queues=2)
    member = rig.connect()
    member.heartbeat("one", "readers", {"orders": "*"})
    rig.connect().heartbeat("two", "readers", {"orders": "*"})
    assert assigned("two") == ["PULL broker-b 0", "PULL broker-b 1"]
    assert assigned("two", "AVG_BY_CIRCLE") == ["PULL broker-a 1", "PULL broker-b 1"]
    assert "clientRebalance" in assigned("two", "MACHINE_ROOM")
    assert assigned("stranger") is None
    member.requests(Request.NOTIFY_CONSUMER_IDS_CHANGED)
    assert rig.client.ask(set_mode("POP")).code == Status.SUCCESS
    assert len(member.requests(Request.NOTIFY_CONSUMER_IDS_CHANGED)) == 1
    refused(rig.client.ask(set_mode("POP", "%RETRY%readers")), Status.NO_PERMISSION)
    for how in ("kill", "stop"):
        rig.restart(how)
        assert assigned("one") == ["POP broker-a -1", "POP broker-b -1"]
    rig.restart(default_message_request_mode="POP")
    assert assigned("one", group="others") == ["POP broker-a -1", "POP broker-b -1"]
    assert assigned("one", topic="%RETRY%readers") is None


@pytest.mark.parametrize(
    ("group", "topic", "is_allowed"),
    [("billing", "stock", True), ("other", "stock", False), ("billing", "orders", False)],
)
def test_every_pop_request_needs_the_group_and_the_topic(make_rig, group, topic, is_allowed):
    rig = make_rig(acl_file=PLAIN_ACL)
    rig.client.send(topic)
    names = {"topic": topic, "group": group}
    popped, popper = rig.client.ask(pop(**names)), Popper(rig, **names)
    access = AccessControl(rig.settings, rig.clock)
    rig.front._guard = BrokerGuard(access, rig.settings, rig.broker.lookup.topic_at)

    def is_denied(request):
        sign(request, "shop", "00123456")
        return rig.client.ask(request).code == Status.NO_PERMISSION

    requests = [
        pop(**names),
        about(Request.CHANGE_MESSAGE_INVISIBLETIME, popped, 0, invisibleTime=1, **names),
        about(Request.ACK_MESSAGE, popped, 0, **names),
        batch_ack(popped, b"\1", **names),
        popper.request(),
        popper.ack_request("ack", [ReceiptHandle(0, 0, 0)]),
    ]
    assert [is_denied(each) for each in requests] == [not is_allowed] * len(requests)
    assert is_allowed or is_denied(query("one", **names))
    assert is_denied(set_mode("POP", **names))
