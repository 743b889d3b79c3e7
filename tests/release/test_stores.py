"""A store that a release wrote opens whole, and all that was pending in it goes on.

harness/write_stores.py has the history, and `stores.json` what the release itself said of the result.
"""

import json
import shutil
import tarfile
import time

import pytest

from harness import insides
from harness.inprocess.clock import ManualClock
from harness.inprocess.popping import Popper, attempts
from harness.inprocess.rig import DAY, EVERY_HOUR, HOUR, Rig, bodies, end_request
from harness.insides import COMMIT, ROLLBACK, Request, Status
from tests.release.releases import COMMITS, HERE, unpack

ROUNDS = ("early", "late")


@pytest.fixture(params=COMMITS)
def version(request):
    return request.param


@pytest.fixture
def facts(version):
    return json.loads((HERE / version / "stores.json").read_text())


@pytest.fixture(params=["stopped", "killed"])
def store(request, version, tmp_path):
    with tarfile.open(HERE / version / f"{request.param}.tar.xz") as archive:
        unpack(archive, tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def open_store(store, facts):
    """At the moment when the release left it, whatever today's date is."""
    rig = Rig(store, started=False)
    rig.clock = ManualClock(facts["now"])
    yield lambda: rig.start() or rig
    rig.stop()


@pytest.fixture(params=["as left", "without snapshots"])
def rig(request, store, open_store):
    if request.param == "without snapshots":
        shutil.rmtree(store / "liftmq" / "snapshots")
    return open_store()


def wait(rig, duration_ms):
    """Long work takes several ticks."""
    rig.advance(duration_ms, ticks=5)


def assert_holds_every_message(rig, facts):
    for place, expected in facts["queues"].items():
        topic, queue_id = place.split()
        end = rig.client.call(Request.GET_MAX_OFFSET, topic=topic, queueId=queue_id).fields["offset"]
        records = map(insides.plain, rig.client.drain(topic, int(queue_id)))
        found = [f"{it.queue_offset} {it.log_offset} {it.store_time_ms} {it.body[:32]!r}" for it in records]
        assert {"end": int(end), "messages": found} == expected, place
    for name in ROUNDS:
        topic = f"orders-{name}"
        assert rig.client.by_key(topic, "o-7") == [b"order 7"]
        assert rig.client.bodies(topic, expression="sent") == [b"order %d" % it for it in range(1, 25, 2)]
        assert insides.plain(rig.client.drain(topic, 1)[0]).properties["région"] == "北"
        assert rig.client.bodies(f"reborn-{name}") == [b"second life"]


def settings_of(config):
    """0.1.0 kept the sign with which a group's attribute was set."""
    return config | {"attributes": {key.lstrip("+"): it for key, it in config.get("attributes", {}).items()}}


def test_it_opens_whole(rig, facts):
    assert insides.store_id(rig) == facts["store_id"]
    assert insides.log_start(rig) == facts["log"][0] and insides.log_end(rig) >= facts["log"][1]
    assert not insides.damage(rig)
    assert insides.epoch_history(rig) == facts["epochs"]
    for how in ("kill", "stop", None):
        assert_holds_every_message(rig, facts)
        for code, table, expected in (
            (Request.GET_ALL_TOPIC_CONFIG, "topicConfigTable", facts["topics"]),
            (Request.GET_ALL_SUBSCRIPTION_GROUP_CONFIG, "subscriptionGroupTable", facts["groups"]),
        ):
            found = insides.json_in(rig.client.call(code))[table]
            for name, config in expected.items():
                assert settings_of(found[name]).items() >= settings_of(config).items()
            assert not found.keys() & {"deleted-early", "deleted-late"}
        if how:
            rig.restart(how)
    assert rig.client.send("expired").fields["queueOffset"] == "3"


def test_the_log_has_every_kind_of_journal_record(open_store, facts):
    rig = open_store()
    rig.settle()
    assert insides.journal_tags(rig) >= set(facts["journal_kinds"])


def test_its_snapshot_is_used(store, open_store, facts):
    """The other tests would pass on a build that fell back on the log, which takes long on a real store."""
    first = min((store / "commitlog").iterdir())
    first.write_bytes(bytes(first.stat().st_size))  # It has the rewritten journal.
    rig = open_store()
    assert rig.client.send("expired").fields["queueOffset"] == "3"
    assert rig.client.committed("orders-early", "billing-early") == 20


def test_the_store_commands_find_no_damage(store, facts):
    found = insides.describe_store(store)
    assert (found["last_used_by"], found["damaged_records"]) == ("liftmq", [])
    assert found["log_end"] >= facts["log"][1]


@pytest.mark.parametrize("zone", ["WEST+12", "EAST-14"])
def test_it_opens_in_any_time_zone(zone, open_store, facts):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            rig = open_store()
            assert_holds_every_message(rig, facts)
            for _ in range(6):  # Enough for another index file, which is named by local time.
                rig.client.send("fresh", KEYS=" ".join(f"key-{number}" for number in range(100)))
            rig.restart("stop")
            assert_holds_every_message(rig, facts)
            assert len(rig.client.by_key("fresh", "key-99")) == 6
    finally:
        time.tzset()


def test_offsets_locks_and_request_modes_hold(rig):
    for name in ROUNDS:
        topic = f"orders-{name}"
        offsets = [
            rig.client.committed(topic, f"{each}-{name}") for each in ("billing", "rewound", "deleted")
        ]
        assert offsets == [20, 5, None]
        assert bodies(rig.client.pull(topic, 20, group=f"billing-{name}"))[0] == b"order 20"
        assert rig.client.lock("rival", topic, [0, 1], f"lockers-{name}") == [1]
        assert rig.client.lock("holder", topic, [0], f"lockers-{name}") == [0]
        assert insides.is_in_pop_mode(rig, f"billing-{name}", topic)


def test_timers_fire_once_and_on_time(rig, facts):
    due = sorted((at, name, body) for name in ROUNDS for body, at in facts[name]["timers"]["due"].items())
    expected = {name: [b"fired"] for name in ROUNDS}
    for name in ROUNDS:
        handle = facts[name]["timers"]["recall_handle"]
        reply = rig.client.call(Request.RECALL_MESSAGE, topic=f"timers-{name}", recallHandle=handle)
        assert reply.code == Status.SUCCESS, reply
    for at, name, body in due:
        wait(rig, at - 1 - insides.now_ms(rig))
        assert rig.client.bodies(f"timers-{name}") == expected[name]
        wait(rig, 1)
        expected[name].append(body.encode())
        assert rig.client.bodies(f"timers-{name}") == expected[name]
        if body == "timer 5":
            rig.restart()
    for _ in range(2):
        wait(rig, 2 * DAY)
        assert rig.client.bodies("carried") == [b"timer"]
        for name in ROUNDS:
            assert rig.client.bodies(f"timers-{name}") == expected[name]
            assert rig.client.bodies(f"reborn-{name}") == [b"second life"]
        rig.restart()


def test_retries_come_back_and_dead_letters_stay(rig):
    assert rig.client.bodies("%RETRY%billing-late") == []
    wait(rig, 120_001)
    for name in ROUNDS:
        (retry,) = map(insides.plain, rig.client.drain(f"%RETRY%billing-{name}"))
        assert (retry.body, retry.reconsume_times) == (b"order 0", 1)
        assert retry.properties["RETRY_TOPIC"] == f"orders-{name}"
        assert rig.client.bodies(f"%DLQ%billing-{name}") == [b"order 1"]
        assert rig.client.bodies(f"%DLQ%workers-{name}") == [b"buried"]


def test_half_messages_end_by_their_old_receipts_or_by_a_check_back(rig, facts):
    def end(fields, outcome):
        return rig.client.ask(end_request(insides.reply_with(fields), outcome)).code

    assert end(facts["carried_half"], COMMIT) == Status.SUCCESS
    assert rig.client.bodies("carried") == [b"half"]
    for name in ROUNDS:
        halves = facts[name]["halves"]
        assert end(halves["to commit"], COMMIT) == Status.SUCCESS
        assert end(halves["to roll back"], ROLLBACK) == Status.SUCCESS
        assert end(halves["rolled back"], COMMIT) != Status.SUCCESS
        end(halves["committed"], COMMIT)
    producer = rig.connect()
    producer.heartbeat("producer", producer="producers")
    wait(rig, 31_000)
    checks = producer.requests(Request.CHECK_TRANSACTION_STATE)
    asked = [insides.record_in(each) for each in checks]
    assert [(it.body, it.properties["TRANSACTION_CHECK_TIMES"]) for it in asked] == [(b"to check", "2")] * 2
    assert [end(each.fields, COMMIT) for each in checks] == [Status.SUCCESS] * 2
    rig.restart()
    for name in ROUNDS:
        assert rig.client.bodies(f"halves-{name}") == [b"committed", b"to commit", b"to check"]


def test_in_flight_messages_stay_invisible_and_return(rig, facts):
    poppers = [Popper(rig, f"jobs-{name}", f"workers-{name}") for name in ROUNDS]
    for name, popper in zip(ROUNDS, poppers, strict=True):
        popper.ack(insides.receipt_handle(facts[name]["leases"]["to ack"]))
        assert attempts(popper.drain()) == [(b"unseen", 1)]
    assert attempts(Popper(rig, "carried", "carriers").drain()) == [(b"leased", 2)]
    for returned in ([(b"to lapse", 2)], [(b"renewed", 2)], [(b"retried", 2)], [(b"released", 1)], []):
        wait(rig, 2 * HOUR)
        assert [attempts(each.drain()) for each in poppers] == [returned] * 2


def test_ordered_pops_keep_each_key_in_order(rig, facts):
    poppers = [Popper(rig, f"steps-{name}", f"steppers-{name}", ordered=True) for name in ROUNDS]
    for name, popper in zip(ROUNDS, poppers, strict=True):
        assert popper.receive() == []
        popper.ack(insides.receipt_handle(facts[name]["leases"]["a1"]))
        assert attempts(popper.drain()) == [(b"a2", 1)]
    wait(rig, 2 * HOUR)
    for popper in poppers:
        assert attempts(popper.drain(max_count=1)) == [(b"b1", 2), (b"b2", 1)]


@pytest.mark.parametrize("name", ROUNDS)
def test_the_growth_goes_on_with_keys_in_order(rig, name):
    client, topic, group = rig.client, f"growing-{name}", f"growers-{name}"

    def confer():
        insides.coordinate_growth(rig, topic)
        return insides.growth_phase(rig, topic)

    def pull(queue_id, offset):
        client.pull(topic, offset, queue_id, group)
        confer()
        return bodies(client.pull(topic, offset, queue_id, group))

    assert insides.growth_phase(rig, f"abandoned-{name}") is None
    assert confer() == insides.SWITCHING
    assert client.send(topic, b"also funnelled", 1).fields["queueId"] == "0"
    wait(rig, 40_000)
    assert [confer(), confer()] == [insides.OPEN, insides.DONE]
    assert client.send(topic, b"newer", 1).fields["queueId"] == "1"
    assert client.lock("member", topic, [0, 1], group) == [0, 1]
    assert pull(0, 0) == [b"older", b"funnelled", b"also funnelled"]
    client.commit(topic, 2, group)
    assert pull(1, 0) == []
    client.commit(topic, 3, group)
    assert pull(1, 0) == [b"newer"]


def test_what_is_pending_outlives_the_releases_segments(rig, facts):
    rig.restart("stop", delete_when=EVERY_HOUR, file_reserved_time=0)
    rig.fill_segments(2)
    rig.run_retention()
    assert insides.log_start(rig) > facts["log"][1]
    rig.restart(delete_when=frozenset())
    for name in ROUNDS:
        half = insides.reply_with(facts[name]["halves"]["to commit"])
        assert rig.client.end_transaction(half, COMMIT).code == Status.SUCCESS
        assert rig.client.bodies(f"halves-{name}") == [b"to commit"]
        assert rig.client.committed(f"orders-{name}", f"billing-{name}") >= 20
    wait(rig, 3 * DAY)
    for name in ROUNDS:
        due = facts[name]["timers"]["due"]
        expected = [*sorted(due, key=due.get), "recallable"]
        assert [each.decode() for each in rig.client.bodies(f"timers-{name}")] == expected
