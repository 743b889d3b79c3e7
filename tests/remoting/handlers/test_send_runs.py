"""Sends that arrive together are taken in runs. No client, and nothing in the store, may tell."""

import pytest

from harness.accounts import PLAIN_ACL
from harness.inprocess.rig import Rig, batch_request, send_request
from liftmq.acl.control import AccessControl
from liftmq.protocol.codes import Status
from liftmq.protocol.remoting.command import ONE_WAY
from liftmq.protocol.remoting.frames import encode_frame
from liftmq.protocol.remoting.signature import sign
from liftmq.remoting.guard import BrokerGuard


def send(number, topic="orders", body=b"body", queue=None, **properties):
    properties = {"UNIQ_KEY": f"ID{number}", "KEYS": f"a{number} 订单", "TAGS": "标签"} | properties
    return send_request(topic, body, number % 3 if queue is None else queue, properties)


def ask_together(rig, requests):
    for opaque, request in enumerate(requests):
        request.opaque = opaque
    client = rig.connect()
    client.connection.receive(b"".join(map(encode_frame, requests)))
    rig.settle()
    return {reply.opaque: (reply.code, reply.remark, reply.fields) for reply in client.all_replies()}


def mixed_traffic():
    """It fills more than a segment and more than an index file."""
    requests = [send(number, body=b"x" * 200) for number in range(300)]
    requests[10] = send(10, queue=9)
    requests[30] = send(30, queue=-1)
    requests[40] = send(40, DELAY="1")
    requests[50] = send(50, "made-on-send")
    requests[60] = send(60, body=b"x" * 9000)
    requests[70] = send(70, UNIQ_KEY="x" * 129)
    requests[80] = batch_request("orders", [(b"a", {"UNIQ_KEY": "A"}), (b"b", {"UNIQ_KEY": "B"})])
    requests[90].binary = requests[91].binary = True
    requests[100].flag = requests[101].flag = ONE_WAY
    return requests


def test_runs_store_and_answer_as_single_sends_do(tmp_path):
    def outcome(takes_runs):
        rig = Rig(tmp_path / str(takes_runs), max_message_size=8000)
        try:
            rig.create_topic("orders", 3)
            rig.front.runs = rig.front.runs if takes_runs else None
            replies = ask_together(rig, mixed_traffic())
            stored = [shown(record) for queue in range(3) for record in rig.client.drain("orders", queue)]
            found = [len(list(rig.store.search("orders", key))) for key in ("ID299", "a1", "订单")]
            return replies, stored, found, rig.broker.topics.get("orders").bytes_in
        finally:
            rig.stop()

    def shown(record):
        return record.log_offset, record.queue_offset, record.body, record.properties()

    in_runs = outcome(True)
    assert in_runs == outcome(False)
    assert sorted(opaque for opaque, reply in in_runs[0].items() if reply[0] != Status.SUCCESS) == [
        10,
        60,
        70,
    ]
    assert (len(in_runs[0]), in_runs[2]) == (298, [1, 1, 294])


@pytest.mark.parametrize("at", [0, 2])
def test_no_send_rides_on_the_rights_of_its_neighbours(make_rig, at):
    rig = make_rig(acl_file=PLAIN_ACL)
    for topic in ("orders", "payments"):
        rig.create_topic(topic, 3)
    access = AccessControl(rig.settings, rig.clock)
    rig.front._guard = BrokerGuard(access, rig.settings, rig.broker.lookup.topic_at)
    forged, altered, forbidden, other = send(1), send(2), send(3, "payments"), send(4)
    sign(forged, "shop", "a guess")
    sign(altered, "shop", "00123456")
    altered.body = b"other"
    sign(forbidden, "shop", "00123456")
    sign(other, "reports", "00123456")
    requests, codes = [], []
    for intruder in (forged, altered, forbidden, other, send(5)):
        neighbours = [send(number) for number in range(4)]
        for each in neighbours:
            sign(each, "shop", "00123456")
        requests += [*neighbours[:at], intruder, *neighbours[at:]]
        codes += [Status.NO_PERMISSION if place == at else Status.SUCCESS for place in range(5)]
    replies = ask_together(rig, requests)
    assert [replies[opaque][0] for opaque in range(len(requests))] == codes
    assert sum(queue.end for queue in rig.broker.topics.get("orders").queues()) == 20


def test_each_send_of_a_run_is_told_that_the_slaves_lack_it(make_rig):
    rig = make_rig()
    rig.create_topic("orders", 3)
    rig.broker.ack_policy.copied_offset = rig.store.log.end
    replies = ask_together(rig, [send(number) for number in range(4)])
    told = [(code, fields["transactionId"], fields["queueOffset"]) for code, _, fields in replies.values()]
    assert told == [(Status.SLAVE_NOT_AVAILABLE, f"ID{number}", str(number // 3)) for number in range(4)]
