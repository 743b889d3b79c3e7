"""Apache's Java client and mqadmin, against a broker with two workers."""

import pytest

from liftmq import Admin
from tests.interop.clients import numbered, numbers, texts

pytestmark = pytest.mark.liftmq_only


def test_a_topic_made_on_one_worker_is_written_and_read_on_both(own_server, connect, group):
    server = own_server(brokerWorkers=2, autoCreateSubscriptionGroup=False)
    java, first = connect("java5", server), ("-b", server.broker_address)
    assert "success" in java.mqadmin("updateTopic", *first, "-t", "orders", "-r", 2, "-w", 2)
    assert "success" in java.mqadmin("updateSubGroup", *first, "-g", group)
    java.producer().send(*numbered("orders", 8))
    assert sorted(texts(java.consumer("orders", group=group).wait_for(8))) == sorted(numbers(8))
    with Admin(server.address) as admin:
        stored = [(each.queue.broker_name, each.max_offset) for each in admin.topic_status("orders").queues]
    assert sorted(stored) == [("broker-a", 2)] * 2 + [("broker-a-w2", 2)] * 2
