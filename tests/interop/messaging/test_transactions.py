import pytest

from harness.servers.processes import wait_until
from tests.interop.clients import EVERY, message, now, texts, with_clients
from tests.interop.drivers import ClientError


def half(topic, body, local, check="unknown", **properties):
    return message(topic, body, tag="t", properties={"local": local, "check": check, **properties})


@with_clients(*EVERY)
def test_only_a_commit_publishes(client, admin, line):
    producer = client.producer()
    producer.send_in_transaction(message=half(line, "undecided", "unknown"))
    if client.name == "ons":
        with pytest.raises(ClientError, match="transaction rollback"):
            producer.send_in_transaction(message=half(line, "rolled back", "rollback"))
    else:
        producer.send_in_transaction(message=half(line, "rolled back", "rollback"))
    receipt = producer.send_in_transaction(message=half(line, "committed", "commit"))

    [got] = client.consumer(line).wait_for(1)

    assert (got.id, got.body, got.tag, got.offset) == (receipt.id, b"committed", "t", 0)
    assert admin.stored(line) == 1


@pytest.mark.liftmq_only  # with checks this frequent, Apache publishes a commit more than once
@with_clients(*EVERY)
def test_the_broker_asks_about_an_unknown_outcome(client, admin, line):
    producer = client.producer()
    sent = {
        answer: producer.send_in_transaction(message=half(line, answer, "unknown", check=answer)).id
        for answer in ("rollback", "commit", "unknown")
    }

    wait_until(lambda: texts(producer.received()).count("unknown") >= 3, what="three checks")

    checks = producer.received()
    assert {each.body.decode(): each.properties["UNIQ_KEY"] for each in checks} == sent
    assert {each.topic for each in checks} == {line}
    assert texts(client.consumer(line).wait_for(1)) == ["commit"]
    assert admin.stored(line) == 1


@pytest.mark.liftmq_only
def test_checks_go_round_the_producers_of_a_group(own_server, connect, group):
    java = connect("java5", own_server())
    line = java.admin().new_topic(queues=1)
    producers = [java.producer(group=group) for _ in range(2)]
    producers[0].send(message(line, "plain"))
    producers[1].send_in_transaction(message=half(line, "open", "unknown"))
    assert [texts(each.wait_for(1))[0] for each in producers] == ["open"] * 2


@pytest.mark.liftmq_only  # with checks this frequent, Apache publishes a commit more than once
@pytest.mark.parametrize(
    ("client", "spelling"),
    [
        ("java5", "CHECK_IMMUNITY_TIME_IN_SECONDS"),
        ("ons", "CheckImmunityTimeInSeconds"),
    ],
    indirect=["client"],
)
def test_no_check_comes_within_the_immunity_time(client, line, spelling):
    producer = client.producer()
    producer.send_in_transaction(message=half(line, "usual", "unknown", "commit"))
    producer.wait_for(1)
    sent = now()
    producer.send_in_transaction(message=half(line, "immune", "unknown", "commit", **{spelling: 3}))

    assert texts(client.consumer(line).wait_for(2)) == ["usual", "immune"]
    assert min(each.received_at for each in producer.received() if each.body == b"immune") >= sent + 3000


@pytest.mark.liftmq_only
def test_another_producer_of_the_group_is_asked_after_a_crash(own_server, connect, group):
    server = own_server()
    java = connect("java5", server)
    line = java.admin().new_topic(queues=1)
    first = java.producer(group=group)
    receipt = first.send_in_transaction(
        message=half(line, "orphan", "unknown", "commit", CHECK_IMMUNITY_TIME_IN_SECONDS=2)
    )
    first.close()
    server.kill()
    server.start()

    second = connect("java4", server).producer(group=group)
    second.send(message(line, "plain"))

    assert second.wait_for(1)[0].properties["UNIQ_KEY"] == receipt.id
    assert sorted(texts(java.consumer(line).wait_for(2))) == ["orphan", "plain"]


@pytest.mark.liftmq_only
def test_an_abandoned_transaction_is_kept_for_the_operator(own_server, connect):
    java = connect("java5", own_server(transactionCheckMax=2))
    admin = java.admin()
    line, producer = admin.new_topic(queues=1), java.producer()
    producer.send_in_transaction(message=half(line, "abandoned", "unknown"))

    admin.wait_for_topic("TRANS_CHECK_MAX_TIME_TOPIC")

    assert texts(java.pull_consumer("TRANS_CHECK_MAX_TIME_TOPIC").wait_for(1)) == ["abandoned"]
    assert texts(producer.received()) == ["abandoned"] * 2
    assert admin.stored(line) == 0
