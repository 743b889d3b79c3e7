"""The SDK behind a bad network, and beside brokers that refuse, vanish and restart."""

import asyncio
import contextlib
import logging
import time
from types import SimpleNamespace

import pytest

from harness.servers.processes import wait_until
from liftmq import (
    Batching,
    ClientError,
    Consumer,
    Producer,
    SendRefusedError,
    SendUnconfirmedError,
    ServerError,
    UnreachableError,
    aio,
)
from liftmq.client.runner import Runner
from liftmq.config.settings import BrokerSettings
from liftmq.net import channel
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.remoting.command import ONE_WAY, Command
from liftmq.server import start_broker
from liftmq.testing import EmbeddedServer
from tests.client.relay import Relay
from tests.client.support import PATIENCE, Cluster, numbers, take, texts

SENDS = (Request.SEND_MESSAGE_V2, Request.SEND_BATCH_MESSAGE)
TIMEOUT = 1.0


def is_send(request):
    return request.code in SENDS


def refusing(codes, status):
    return lambda request: request.reply(status=status, remark="no") if request.code in codes else None


@pytest.fixture
def net(monkeypatch):
    """`direct` reaches the server itself, and `far` through the relays `names` and `broker`."""
    monkeypatch.setattr(channel, "SILENCE_S", TIMEOUT / 2)
    with EmbeddedServer() as server, contextlib.ExitStack() as cleanup:
        names, broker = Relay(server.address), Relay(server.broker_address)
        cleanup.callback(names.close)
        cleanup.callback(broker.close)
        names.rewrites[server.broker_address] = broker.address
        direct, far = Cluster(server.address), Cluster(names.address)
        cleanup.enter_context(direct.cleanup)
        cleanup.enter_context(far.cleanup)
        topic = direct.topic(1)
        yield SimpleNamespace(**locals())


@pytest.fixture
def second(net, tmp_path):
    """A second broker, named to sort after the first, and `topic` on both."""
    settings = BrokerSettings(
        broker_name="second",
        namesrv_addr=(net.server.address,),
        listen_port=0,
        store_path_root_dir=tmp_path,
        mapped_file_size_commit_log=8 << 20,
        max_hash_slot_num=1000,
        max_index_num=10_000,
        disk_min_free_bytes=0,
    )
    runner = Runner()
    running = runner.call(start_broker(settings))
    wait_until(lambda: len(net.direct.admin.cluster()) == 2)
    topic = net.direct.topic(1)
    wait_until(lambda: len(net.direct.admin.topic_status(topic).queues) == 2)
    yield SimpleNamespace(topic=topic, stop=lambda: runner.call(running.stop()))
    runner.call(running.stop())
    runner.stop()


def stored(net, topic=None):
    return net.direct.admin.topic_status(topic or net.topic).messages


def test_a_lost_reply_is_unconfirmed_and_the_same_id_can_be_sent_again(net):
    producer = net.far.producer(timeout=TIMEOUT)
    net.broker.lose_reply = is_send
    with pytest.raises(SendUnconfirmedError, match="may have been stored") as raised:
        producer.send(net.topic, "x")
    assert raised.value.may_be_stored
    net.direct.producer().send(net.topic, "x", message_id=raised.value.message_id)
    assert [it.id for it in take(net.direct.consumer(net.topic), 2)] == [raised.value.message_id] * 2


def test_a_broker_that_cannot_be_reached_refuses(net):
    net.broker.close()
    with pytest.raises(SendRefusedError, match=f"not stored: cannot connect to {net.broker.address}"):
        net.far.producer(retries=0).send(net.topic, "x")
    with pytest.raises(UnreachableError, match=net.broker.address):
        net.far.consumer(net.topic)


@pytest.mark.parametrize(
    ("status", "error", "attempts"),
    [
        (Status.SYSTEM_BUSY, SendRefusedError, 2),
        (Status.SERVICE_NOT_AVAILABLE, SendRefusedError, 2),
        (Status.MESSAGE_ILLEGAL, SendRefusedError, 1),
        (Status.SYSTEM_ERROR, SendUnconfirmedError, 2),
        (Status.FLUSH_DISK_TIMEOUT, SendUnconfirmedError, 1),
        (Status.SLAVE_NOT_AVAILABLE, SendUnconfirmedError, 1),
        (Status.FLUSH_SLAVE_TIMEOUT, SendUnconfirmedError, 1),
    ],
)
def test_each_answer_is_told_as_refused_or_unconfirmed(net, status, error, attempts):
    net.broker.answer = refusing(SENDS, status)
    with pytest.raises(error) as raised:
        net.far.producer(retries=1).send(net.topic, "x")
    assert (raised.value.status, net.broker.count(*SENDS)) == (status, attempts)


def test_a_refusal_after_a_doubtful_attempt_is_still_unconfirmed(net):
    statuses = [Status.MESSAGE_ILLEGAL, Status.SYSTEM_ERROR]
    net.broker.answer = lambda request: request.reply(status=statuses.pop()) if is_send(request) else None
    with pytest.raises(SendUnconfirmedError):
        net.far.producer().send(net.topic, "x")
    assert statuses == []


def test_every_call_ends_when_the_network_falls_silent_and_works_once_it_is_back(net):
    producer = net.far.producer(timeout=TIMEOUT)
    consumer = net.far.consumer(net.topic, timeout=TIMEOUT)
    receipt = producer.send(net.topic, "delayed", delay=60)
    producer.send(net.topic, "before")
    [held] = take(consumer, 1, ack=False)
    net.names.silence()
    net.broker.silence()
    held.ack()
    calls = [
        lambda: producer.send(net.topic, "x"),
        lambda: producer.send("unknown", "x", order_key="k"),
        lambda: producer.submit(net.topic, "x").result(),
        lambda: producer.recall(receipt),
        lambda: producer.transaction(net.topic, "x").__enter__(),
        lambda: producer.request(net.topic, "x", timeout=TIMEOUT),
        consumer.commit,
        lambda: consumer.seek("latest"),
        lambda: net.far.consumer(net.topic, timeout=TIMEOUT),
    ]

    async def all_at_once():
        return await asyncio.wait_for(
            asyncio.gather(*map(asyncio.to_thread, calls), return_exceptions=True), PATIENCE
        )

    assert [isinstance(outcome, ClientError) for outcome in asyncio.run(all_at_once())] == [True] * len(calls)
    net.names.heal()
    net.broker.heal()
    wait_until(lambda: producer.submit(net.topic, "after").exception() is None)
    assert texts(take(consumer, 1)) == ["after"]


def test_closing_ends_when_the_network_is_silent(net):
    producer = net.far.producer(timeout=TIMEOUT)
    consumer = net.far.consumer(net.topic, timeout=TIMEOUT, orderly=True)
    producer.send(net.topic, "x")
    [held] = take(consumer, 1, ack=False)
    net.broker.silence()
    held.dead_letter()
    future = producer.submit(net.topic, "y")
    consumer.close()
    producer.close()
    assert isinstance(future.exception(0), SendUnconfirmedError)
    assert net.direct.committed(consumer._settings.group, net.topic) in ([0], [])


def test_a_silent_or_dead_name_server_is_passed_over(net):
    dead = Relay(net.server.address)
    dead.close()
    net.names.silence()
    with Producer([dead.address, net.names.address, net.server.address], timeout=3) as producer:
        assert producer.send(net.topic, "x").offset == 0
    with pytest.raises(UnreachableError, match=f"no name server answers.*{dead.address}"):
        Producer(dead.address).start()


def test_a_send_moves_to_another_broker_and_then_avoids_the_silent_one(net, second):
    producer = net.far.producer(timeout=2 * TIMEOUT)
    net.broker.silence()
    assert {producer.send(second.topic, text).queue.broker_name for text in numbers(6)} == {"second"}
    assert net.broker.count(*SENDS) == 1


def test_an_ordered_message_fails_rather_than_move_even_once_its_broker_has_left_the_route(net, second):
    producer = net.far.producer(retries=0)
    keys = {producer.send(second.topic, "x", order_key=key).queue.broker_name: key for key in "ab"}
    second.stop()
    wait_until(lambda: len(net.direct.admin.cluster()) == 1)
    routes = net.names.count(Request.GET_ROUTEINFO_BY_TOPIC)
    while net.names.count(Request.GET_ROUTEINFO_BY_TOPIC) < routes + 3:
        with pytest.raises(SendRefusedError):
            producer.send(second.topic, "x", order_key=keys["second"])
    assert producer.send(second.topic, "x", order_key=keys["embedded"]).queue.broker_name == "embedded"
    assert stored(net, second.topic) == 2


def test_ordered_messages_behind_a_failed_one_are_not_sent(net):
    producer = net.far.producer(timeout=TIMEOUT, batching=Batching(max_messages=1))
    net.broker.lose_reply = is_send
    futures = [producer.submit(net.topic, text, order_key="k") for text in numbers(3)]
    errors = [type(future.exception(PATIENCE)) for future in futures]
    assert errors == [SendUnconfirmedError, SendRefusedError, SendRefusedError]
    assert (net.broker.count(*SENDS), stored(net)) == (1, 1)


def test_messages_share_requests_and_one_too_large_does_not_sink_the_rest():
    async def main(address):
        async with aio.Producer(address) as producer:
            bodies = [b"a" * 600, b"b" * 3000, b"c" * 600]
            return await asyncio.gather(
                *(producer.send("t", body) for body in bodies), return_exceptions=True
            )

    with EmbeddedServer(max_message_size=1000) as server:
        first, large, last = asyncio.run(main(server.address))
    assert (first.topic, last.topic, type(large)) == ("t", "t", SendRefusedError)


def test_batching_is_automatic_and_a_full_buffer_holds_the_sender_back(net):
    async def main():
        batching = Batching(max_messages=100, buffer_bytes=100_000)
        async with aio.Producer(net.names.address, batching=batching, timeout=PATIENCE) as producer:
            await asyncio.gather(*[await producer.submit(net.topic, text) for text in numbers(300)])
            assert net.broker.count(*SENDS) <= 6
            net.broker.lose_reply = is_send
            futures = []
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.3):
                    while True:
                        futures.append(await producer.submit(net.topic, b"x" * 1000))
            assert 80 < len(futures) <= 100
            net.broker.heal()
            net.broker.cut()
            await asyncio.gather(*futures)

    asyncio.run(main())


def test_a_failed_submit_that_nobody_reads_is_logged(net, caplog):
    net.broker.answer = refusing(SENDS, Status.MESSAGE_ILLEGAL)
    producer = net.far.producer()
    producer.submit(net.topic, "x")
    producer.close()
    assert "nobody looked" in caplog.text


def test_a_timer_is_refused_for_a_broker_that_would_ignore_it(net):
    def as_release_4(request):
        if request.code == Request.HEART_BEAT:
            reply = request.reply()
            reply.version = 409
            return reply

    net.broker.answer = as_release_4
    with pytest.raises(SendRefusedError, match="use delay_level"):
        net.far.producer().send(net.topic, "x", delay=60)
    assert net.broker.count(*SENDS) == 0


def test_a_lost_commit_is_made_good_from_memory(net):
    asked = []
    producer = net.far.producer(group="shop", checker=asked.append, timeout=TIMEOUT)
    net.broker.lose_request = lambda request: request.fields.get("fromTransactionCheck") == "false"
    with producer.transaction(net.topic, "x"):
        pass
    wait_until(lambda: net.server.advance(60) or stored(net) == 1)
    assert asked == []


def test_a_lost_commit_raises_when_there_is_no_checker(net):
    producer = net.far.producer(timeout=TIMEOUT)
    net.broker.lose_request = lambda request: request.code == Request.END_TRANSACTION
    with pytest.raises(SendUnconfirmedError, match="commit"), producer.transaction(net.topic, "x"):
        pass


def test_a_failed_message_that_the_broker_does_not_take_back_holds_the_offset(net):
    net.direct.producer().send_batch(net.topic, ["fails", "fine"])
    net.broker.answer = refusing([Request.CONSUMER_SEND_MSG_BACK], Status.SERVICE_NOT_AVAILABLE)
    consumer = net.far.consumer(net.topic, group="g")
    fails, fine = take(consumer, 2, ack=False)
    fails.retry()
    fine.ack()
    [again] = take(consumer, 1, ack=False)
    consumer.commit()
    assert (again.text, net.direct.committed("g", net.topic)) == ("fails", [0])
    again.ack()


def test_an_error_in_place_of_the_offset_is_not_taken_for_a_new_group(net):
    producer = net.direct.producer()
    net.direct.consumer(net.topic, group="g", start="latest").close()
    producer.send(net.topic, "sent while away")
    net.broker.answer = refusing([Request.QUERY_CONSUMER_OFFSET], Status.SYSTEM_ERROR)
    consumer = net.far.consumer(net.topic, group="g", start="latest")
    wait_until(lambda: net.broker.count(Request.QUERY_CONSUMER_OFFSET) > 3)
    net.broker.heal()
    assert texts(take(consumer, 1)) == ["sent while away"]


def test_an_orderly_consumer_hands_out_nothing_while_its_lock_is_in_doubt(net):
    net.direct.producer().send_batch(net.topic, numbers(3))
    consumer = net.far.consumer(net.topic, orderly=True)
    [first] = take(consumer, 1, ack=False)
    net.broker.answer = lambda it: it.reply(body=b"{}") if it.code == Request.LOCK_BATCH_MQ else None
    locks = net.broker.count(Request.LOCK_BATCH_MQ)
    net.broker.cut()
    wait_until(lambda: net.broker.count(Request.LOCK_BATCH_MQ) > locks + 2)
    first.ack()
    assert consumer.receive(0.1) is None
    net.broker.heal()
    assert texts(take(consumer, 2)) == numbers(2, 1)


@pytest.mark.parametrize("orderly", [False, True])
def test_clients_carry_on_over_a_restart(net, orderly, caplog):
    producer, consumer = net.direct.producer(), net.direct.consumer(net.topic, orderly=orderly)
    producer.send(net.topic, "before")
    take(consumer, 1)
    net.server.restart()
    producer.send(net.topic, "after")
    assert texts(take(consumer, 1)) == ["after"]
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_a_reset_pushed_as_rocketmq_4_does_moves_the_consumer(net):
    net.direct.producer().send_batch(net.topic, numbers(3))
    consumer = net.far.consumer(net.topic, group="g")
    queue = take(consumer, 3)[0].queue
    body = fastjson.encode({"offsetTable": fastjson.bare_keys({queue: 1})})
    fields = {"topic": net.topic, "group": "g", "timestamp": "0", "isForce": "true"}
    net.broker.push(Command(Request.RESET_CONSUMER_CLIENT_OFFSET, fields, body, flag=ONE_WAY))
    assert texts(take(consumer, 2)) == numbers(2, 1)
    net.broker.push(Command(Request.GET_CONSUMER_STATUS_FROM_CLIENT, fields, opaque=77))
    [reply] = wait_until(lambda: [it for it in net.broker.requests if it.is_response and it.opaque == 77])
    assert reply.body == fastjson.encode({"messageQueueTable": fastjson.bare_keys({queue: 3})})


def test_a_damaged_compressed_body_fails_in_the_handler_and_is_dead_lettered(net):
    def damage(request):
        if is_send(request):
            request.body = request.body[:-9]

    net.broker.answer = damage
    net.far.producer().send(net.topic, b"x" * 10_000)
    net.direct.running(net.direct.consumer(net.topic, group="g", max_retries=0), lambda message: message.body)
    take(net.direct.consumer("%DLQ%g"), 1)


def test_a_handler_that_never_awaits_does_not_starve_the_commits(net):
    net.direct.producer().send_batch(net.topic, numbers(2000))
    consumer = aio.Consumer(net.names.address, group="g", topics=net.topic, start="earliest")
    seen = []

    async def handler(message):
        seen.append(message)
        time.sleep(0.002)
        if any(
            it.code == Request.UPDATE_CONSUMER_OFFSET and it.fields["commitOffset"] != "0"
            for it in net.broker.requests
        ):
            consumer.stop()

    asyncio.run(consumer.run(handler))
    assert len(seen) < 1000


def test_something_else_on_the_port_is_named():
    async def main():
        server = await asyncio.start_server(
            lambda _, writer: writer.write(b"HTTP/1.1 400 Bad\r\n"), "127.0.0.1", 0
        )
        with contextlib.closing(server):
            await aio.Producer(f"127.0.0.1:{server.sockets[0].getsockname()[1]}").send("t", "x")

    with pytest.raises(SendRefusedError, match="does not speak RocketMQ's Remoting protocol"):
        asyncio.run(main())


def test_a_missing_topic_is_named_when_brokers_create_none():
    with (
        EmbeddedServer(auto_create_topic_enable=False) as server,
        Producer(server.address) as producer,
        pytest.raises(SendRefusedError, match="the topic absent does not exist"),
    ):
        producer.send("absent", "x")


def test_a_missing_group_is_named_when_brokers_create_none():
    with EmbeddedServer(auto_create_subscription_group=False) as server, Producer(server.address) as producer:
        producer.send("t", "x")
        with pytest.raises(ServerError, match="absent") as raised:
            Consumer(server.address, group="absent", topics="t").start()
    assert raised.value.status == Status.SUBSCRIPTION_GROUP_NOT_EXIST


def test_a_consumer_that_failed_to_start_can_try_again(net):
    consumer = Consumer(net.names.address, group="g", topics=net.topic, timeout=TIMEOUT)
    net.names.silence()
    with pytest.raises(UnreachableError):
        consumer.start()
    net.names.heal()
    with consumer:
        assert len(consumer.queues()) == 1


@pytest.mark.parametrize("is_connected", [True, False])
def test_a_request_whose_time_has_run_out_is_not_sent(net, is_connected):
    async def ask():
        pool, address = channel.ChannelPool(), net.names.address
        if is_connected:
            await pool.get(address, PATIENCE)
        with pytest.raises(UnreachableError, match="time has run out"):
            await pool.request(address, Command(Request.GET_KV_CONFIG), -0.23)
        await pool.call(address, Command(Request.GET_BROKER_CLUSTER_INFO), PATIENCE)
        await pool.close()

    asyncio.run(ask())
    assert net.names.count(Request.GET_KV_CONFIG) == 0
