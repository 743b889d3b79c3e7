"""The SDK's consumer that pops, against brokers that are killed and added."""

import contextlib

import pytest

from harness.servers.processes import LiftmqBroker, wait_until
from harness.servers.replica_set import SMALL, ReplicaSet
from liftmq import ClientError
from liftmq.client import waiting
from tests.client.support import Cluster, numbers, take, texts

pytestmark = pytest.mark.system


def test_a_consumer_keeps_its_leases_over_a_failover_and_follows_a_new_broker(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "_REFRESH_EVERY_S", 0.5)
    with ReplicaSet(tmp_path, 2, {"etcdLeaseSeconds": 2}) as replicas, contextlib.ExitStack() as later:
        cluster = Cluster(replicas.address)
        with cluster.cleanup:

            def is_finished():
                with contextlib.suppress(ClientError):
                    return cluster.admin.lag("workers", topic).lag == 0

            topic = cluster.topic(queues=2)
            consumer = cluster.consumer(topic, group="workers", start="latest", lease=600)
            cluster.producer().send_batch(topic, numbers(50))
            acked, held = take(consumer, 30), take(consumer, 5, ack=False)
            consumer.commit()

            replicas.settled().kill()
            for message in held:
                message.ack()

            assert sorted(texts(acked + held + take(consumer, 15))) == numbers(50)
            wait_until(is_finished)

            settings = SMALL | {"brokerName": "broker-b"}
            later.enter_context(LiftmqBroker(tmp_path / "b", replicas.address, settings))
            cluster.admin.create_topic(topic, 2, broker="broker-b")
            producer = cluster.producer()
            brokers = {producer.send(topic, text).queue.broker_name for text in numbers(8, start=50)}

            assert brokers == {"broker-a", "broker-b"}
            assert sorted(texts(take(consumer, 8))) == numbers(8, start=50)
