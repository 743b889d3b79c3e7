import pytest

from liftmq import Consumer
from tests.cli.client_support import HOSTILE, HOSTILE_SHOWN, liftmq


@pytest.fixture
def behind(server, producer, topic, group):
    """The group has consumed three of five messages."""
    producer.send_batch(topic, list("abcde"))
    with Consumer(server.address, group=group, topics=topic, start="earliest") as consumer:
        for _ in range(3):
            consumer.receive(10).ack()


def test_create_list_and_delete(admin, group):
    liftmq("group", "create", group)
    assert "exists already" in liftmq("group", "create", group, status=1).err
    liftmq("group", "create", group, "--if-not-exists")
    assert "--yes" in liftmq("group", "delete", group, status=2).err
    assert {"name": group} in liftmq("group", "list", "--json").json
    assert liftmq("group", "delete", group, "-y", "--json").json == {"group": group, "deleted": True}
    assert group not in admin.groups()


def test_lag(behind, topic, group):
    assert liftmq("group", "lag", group).rows[-1][:6] == [topic, "embedded", "0", "3", "5", "2"]
    found = liftmq("group", "lag", group, topic, "--json").json
    assert (found["lag"], found["members"], found["queues"][0]["committed_offset"]) == (2, 0, 3)
    assert "there is no group" in liftmq("group", "lag", "typo", topic, status=1).err


def test_members_names_the_clients_that_disagree(server, topic, group):
    with (
        Consumer(server.address, group=group, topics={topic: "paid"}),
        Consumer(server.address, group=group, topics={topic: HOSTILE}),
    ):
        found = liftmq("group", "members", group, "--json").json
        shown = liftmq("group", "members", group).out
    assert len(found["members"]) == 2
    assert all(each["client_id"] in " ".join(found["conflicts"]) for each in found["members"])
    assert "Conflict" in shown and HOSTILE_SHOWN in shown and shown.replace("\n", "").isprintable()


def test_reset_previews_asks_and_then_moves(behind, admin, topic, group):
    reset = ("group", "reset", group, topic)
    assert ["embedded", "0", "3", "0", "replay 3"] in liftmq(*reset, "--to", "1h ago", "--preview").rows
    assert "skip 2 messages" in liftmq(*reset, "--to", "latest", status=2).err
    assert admin.lag(group).lag == 2
    assert liftmq(*reset, "--to", "earliest", "--yes", "--json").json == {
        "group": group,
        "topic": topic,
        "applied": True,
        "replayed": 3,
        "skipped": 0,
        "queues": [{"broker": "embedded", "queue": 0, "old_offset": 3, "new_offset": 0}],
    }
    assert admin.lag(group).lag == 5
    liftmq(*reset, "--queue", 0, "--offset", 4, stdin=b"yes\n", terminal=True)
    assert liftmq("consume", topic, "-g", group, "--count", 1, "--format", "raw").out == "e\n"
    assert "--queue" in liftmq(*reset, "--offset", 1, "-y", status=2).err
    assert "say where to" in liftmq(*reset, "-y", status=2).err


def test_an_ordered_group_and_its_lag_when_it_pops(server, producer, topic, group):
    liftmq("group", "create", group, "--ordered")
    producer.send_batch(topic, list("abc"))
    with Consumer(server.address, group=group, topics=topic, start="earliest", lease=60) as consumer:
        first = consumer.receive(10)
        assert consumer.receive(0.1) is None
        (queue,) = liftmq("group", "lag", group, topic, "--json").json["queues"]
        assert (queue["lag"], queue["in_flight"], queue["retrying"]) == (3, 1, 0)
        assert "In flight" in liftmq("group", "lag", group, topic).out
        first.ack()
