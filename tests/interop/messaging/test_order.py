import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import EVERY, JAVA, message, numbered, numbers, texts, with_clients

KEYS = [f"order-{number}" for number in range(8)]


@with_clients(*EVERY)
def test_each_key_is_consumed_in_order_through_failures(client, topic):
    steps = numbers(25)
    client.producer().send(
        *[
            message(topic, step, order_key=key, properties={"order": key, "failures": 2 * (step == "0007")})
            for step in steps
            for key in KEYS
        ]
    )

    got = client.consumer(topic, orderly=True).wait_for(len(KEYS) * (len(steps) + 2))

    assert len({each.queue for each in got}) > 1
    for key in KEYS:
        assert texts(each for each in got if each.properties["order"] == key) == sorted(steps + ["0007"] * 2)


@with_clients(*JAVA)
def test_a_lock_keeps_a_second_member_out_until_the_holder_leaves(client, line, group):
    options = {"group": group, "orderly": True, "claim_every_queue": True}
    producer, holder = client.producer(), client.consumer(line, **options)
    wait_until(holder.queues)
    rival = client.consumer(line, instance=f"{group}-rival", **options)
    client.client_id(group, f"{group}-rival")
    rival.rebalance()
    producer.send(*numbered(line, 50))

    assert texts(holder.wait_for(50)) == numbers(50)
    assert (rival.queues(), rival.received()) == ([], [])

    holder.close()
    rival.rebalance()
    producer.send(message(line, "handed over"))
    assert texts(rival.wait_for(1)) == ["handed over"]


@pytest.mark.liftmq_only
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_restart_does_not_free_a_locked_queue(own_server, connect, group, ending):
    server = own_server()
    java = connect("java5", server)
    line = java.admin().new_topic(queues=1)
    options = {"group": group, "orderly": True, "claim_every_queue": True}
    holder = java.consumer(line, **options)
    wait_until(holder.queues)

    getattr(server, ending)()
    server.start()
    rival = java.consumer(line, instance=f"{group}-rival", **options)
    java.client_id(group, f"{group}-rival")
    rival.rebalance()

    assert (holder.queues(), rival.queues()) == ([0], [])
