import pytest

from harness.servers.processes import LiftmqBroker, LiftmqNamesrv, wait_until
from tests.interop.clients import EVERY, message, now, numbered, numbers, succeeds, texts

pytestmark = pytest.mark.liftmq_only

MILLION = 1_000_000


def test_running_clients_carry_on_after_a_restart(own_server, connect):
    server = own_server(flushDiskType="SYNC_FLUSH")
    admin = connect("java5", server).admin()
    topic = admin.new_topic()
    producers = {name: connect(name, server).producer() for name in EVERY}
    consumers = {name: connect(name, server).consumer(topic) for name in EVERY}
    for name, producer in producers.items():
        producer.send(message(topic, f"{name} before"))
    for consumer in consumers.values():
        consumer.wait_for(len(EVERY))

    assert server.stop() == 0
    server.start()

    for name, producer in producers.items():
        producer.send(message(topic, f"{name} after"))
    expected = sorted(f"{name} {when}" for name in EVERY for when in ("before", "after"))
    # Go's and Aliyun's consumers subscribe again with their next heartbeat, up to 30 s later.
    got = {name: sorted(texts(each.wait_for(len(expected), timeout=60))) for name, each in consumers.items()}
    assert got == dict.fromkeys(EVERY, expected)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_messages_keys_and_timers_outlive_the_process(own_server, connect, group, ending):
    server = own_server()
    java = connect("java5", server)
    admin = java.admin()
    line, timers = admin.new_topic(queues=1), admin.new_topic(queues=1)
    producer = java.producer()
    receipts = producer.send(*[message(line, text, keys=[f"key-{text}"]) for text in numbers(100)])
    due = now() + 3000
    producer.send(*numbered(timers, 100, deliver_at=due), message(timers, "last", deliver_at=due + 1))

    getattr(server, ending)()
    server.start()

    assert texts(java.consumer(line).wait_for(100)) == numbers(100)
    assert texts(admin.query(topic=line, key="key-0099")) == ["0099"]
    assert admin.view(topic=line, id=receipts[42].offset_id).body == b"0042"
    assert producer.send(message(line, "next"))[0].offset == 100
    assert sorted(texts(java.consumer(timers).wait_for(101))) == [*numbers(100), "last"]
    assert admin.stored(timers) == 101


def test_a_clean_stop_keeps_a_groups_offsets(own_server, connect, group):
    server = own_server()
    java = connect("java4", server)
    admin, producer = java.admin(), java.producer()
    line = admin.new_topic(queues=1)
    producer.send(*numbered(line, 10))
    consumer = java.consumer(line, group=group)
    consumer.wait_for(10)
    consumer.close()
    admin.wait_for_committed(group, line, [10])

    server.restart()

    producer.send(message(line, "new"))
    assert texts(java.consumer(line, group=group).wait_for(1)) == ["new"]


def test_routes_return_after_a_name_server_restart_and_drop_a_dead_broker(launch, connect, tmp_path):
    namesrv = launch(LiftmqNamesrv(tmp_path / "namesrv"))
    _, second = [
        launch(LiftmqBroker(tmp_path / name, namesrv.address, {"brokerName": name})) for name in "ab"
    ]
    java = connect("java5", namesrv)
    admin = java.admin()
    wait_until(lambda: len(admin.brokers()) == 2)
    topic = admin.new_topic(queues=2)

    namesrv.kill()
    namesrv.start()

    # Brokers register unprompted only every 30 s.
    wait_until(lambda: succeeds(lambda: admin.route(topic=topic)) and len(admin.route(topic=topic)) == 2, 15)
    for name in EVERY:
        connect(name, namesrv).producer().send(*numbered(topic, 4))
    assert admin.offsets(topic=topic) == [[0, len(EVERY)]] * 4
    assert sorted(texts(java.consumer(topic).wait_for(16))) == sorted(numbers(4) * len(EVERY))

    second.kill()
    wait_until(lambda: admin.route(topic=topic) == {"a": 2}, 15)


def test_a_group_consumes_a_million_messages_across_a_kill(own_server, connect):
    server = own_server()
    admin = connect("java5", server).admin()
    topic = admin.new_topic(queues=8)
    flood = connect("java5-optimised", server).open("flood", {"topic": topic}, count=MILLION)
    wait_until(lambda: sorted(map(len, flood.queues())) == [4, 4])

    flood.start()
    wait_until(lambda: flood.books()["acknowledged"] >= 400_000, timeout_s=300, interval_s=0.2)
    server.kill()
    assert flood.books()["acknowledged"] < MILLION, "the kill came too late to test anything"
    server.start()

    def finished():
        books = flood.books()
        return books["acknowledged"] == books["consumed"] == MILLION

    try:
        wait_until(finished, timeout_s=300, interval_s=0.5)
    finally:
        print(books := flood.books())
    assert (books["damaged"], books["reused_offsets"]) == (0, 0)
    assert books["failed_sends"] > 0
    assert min(books["deliveries"]) > MILLION // 3
    assert MILLION <= admin.stored(topic) <= MILLION + books["failed_sends"]
