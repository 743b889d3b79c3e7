"""liftmq on stores that Apache RocketMQ's brokers wrote, and Apache RocketMQ on stores that liftmq wrote."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.inprocess.rig import log_offset_of
from harness.servers.processes import LOOPBACK, free_port, wait_until, write_conf
from harness.wire.link import Link, succeeded
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.message.record import decode_records
from tests.interop.clients import message, texts
from tests.interop.migration.histories import (
    DEAD_LETTERS,
    GROUPS,
    OFFSETS,
    ORDINARY,
    QUEUES,
    RETRIES,
    History,
    Stock,
    keyed_send,
    text_of,
    texts_in,
    write_apache_store,
)
from tests.interop.migration.sites import SEGMENT, SOON_SECONDS, Site, widespread_paths

pytestmark = pytest.mark.liftmq_only

STORES = ["4-stop", "4-kill", "5-stop", "5-kill"]
WITH_EXPIRY = ["4-kill", "5-stop"]
PARKED = [topic for topic in QUEUES if topic not in ORDINARY]
RECORD_FIELDS = [
    *("topic", "queue_id", "queue_offset", "log_offset", "body", "flag", "sys_flag", "reconsume_times"),
    *("born_time_ms", "born_host", "store_time_ms", "store_host", "source"),
]


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    """Apache writes the stores that the chosen tests need, all at once: most of that is waiting."""
    needed = {item.callspec.params.get("old") for item in request.session.items if hasattr(item, "callspec")}

    def write(name, site):
        history, stock = write_apache_store(site, name[2:], name in WITH_EXPIRY)
        shutil.copytree(site.root, site.home / "pristine")
        return SimpleNamespace(site=site, history=history, stock=stock)

    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(len(STORES)) as pool:
        writing = {}
        for name in filter(needed.__contains__, STORES):
            home = tmp_path_factory.mktemp(name)
            site = Site(home, name[0], **(widespread_paths(home / "store") if name == "4-stop" else {}))
            cleanup.callback(shutil.rmtree, home / "pristine", ignore_errors=True)
            cleanup.callback(shutil.rmtree, site.root, ignore_errors=True)
            cleanup.enter_context(site.namesrv)
            writing[name] = pool.submit(write, name, site)
        yield {name: each.result() for name, each in writing.items()}


@pytest.fixture(params=STORES)
def old(request, written):
    """A store as Apache left it."""
    old = written[request.param]
    shutil.rmtree(old.site.root)
    shutil.copytree(old.site.home / "pristine", old.site.root)
    return old


@pytest.fixture
def new_site(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def make(major, **settings):
            site = Site(tmp_path, major, **settings)
            cleanup.callback(shutil.rmtree, site.root, ignore_errors=True)
            cleanup.enter_context(site.namesrv)
            return site

        yield make


@contextlib.contextmanager
def serving(site):
    """liftmq, which must have no error to report and must stop cleanly."""
    with site.liftmq() as broker, site.link() as link:
        yield link
        assert broker.stop() == 0
    assert not any(word in broker.output for word in ("ERROR", "CRITICAL", "Traceback")), broker.output


def comparable(record):
    return {name: getattr(record, name) for name in RECORD_FIELDS} | {"properties": record.properties()}


def assert_serves(link, stock, growing=()):
    """The queues of the topics in `growing` may have gained messages."""
    found = Stock.take(link, {topic: QUEUES[topic] for topic, _ in stock.records})
    assert (found.topics, found.groups, found.offsets) == (stock.topics, stock.groups, stock.offsets)
    for (topic, queue), records in stock.records.items():
        served = found.records[topic, queue][: len(records) if topic in growing else None]
        assert list(map(comparable, served)) == list(map(comparable, records)), (topic, queue)
        assert topic in growing or found.bounds[topic, queue] == stock.bounds[topic, queue], (topic, queue)
        for record in records:
            viewed = succeeded(link.call(Request.VIEW_MESSAGE_BY_ID, offset=record.log_offset, topic=topic))
            assert list(map(comparable, decode_records(viewed.body))) == [comparable(record)]


def assert_finds_by_key(link, stock):
    for (topic, _), records in stock.records.items():
        for record in records:
            properties = record.properties()
            for key in [properties["UNIQ_KEY"], *properties["KEYS"].split()]:
                assert link.by_key(topic, key).count(record.body) == 1, (topic, key)


def expected(topic, *ledgers):
    return sorted(text for ledger in ledgers for text in ledger.get(topic, []))


def wait_for_soon(link, history):
    for topic in PARKED:
        count = len(expected(topic, history.arrived, history.soon))
        wait_until(lambda topic=topic, count=count: len(texts_in(link, topic)) >= count, SOON_SECONDS + 30)


def test_messages_keys_topics_groups_and_offsets_are_all_there(old):
    for _ in ("as it moves in", "after a restart"):
        with serving(old.site) as link:
            assert_serves(link, old.stock, growing=PARKED)
            assert_finds_by_key(link, old.stock)
            paid = [each for each in old.stock.records["orders", 1] if each.properties()["TAGS"] == "已发货"]
            assert link.bodies("orders", 1, expression="已发货") == [each.body for each in paid] != []


def test_deleted_messages_stay_deleted_even_when_the_queues_are_rebuilt(old):
    for _ in ("as it moves in", "after a rebuild"):
        with serving(old.site) as link:
            assert link.pull("deleted").code == Status.TOPIC_NOT_EXIST
            assert texts_in(link, "reborn") == [f"reborn-new-{number}" for number in range(5)]
            assert link.by_key("reborn", "reborn-old-0") == link.by_key("deleted", "deleted-old-0") == []
            for _, reply in old.history.gone:
                assert link.call(Request.VIEW_MESSAGE_BY_ID, offset=log_offset_of(reply)).code != 0
            assert_serves(link, old.stock, growing=PARKED)
        shutil.rmtree(old.site.root / "liftmq/snapshots")


def test_each_queue_goes_on_from_its_old_end_and_survives_a_kill(old):
    queues = [(topic, queue) for topic in ("expired", "orders", "reborn") for queue in range(QUEUES[topic])]
    with old.site.liftmq() as broker, old.site.link() as link:
        replies = [succeeded(link.ask(keyed_send(topic, "new", queue, 20_000))) for topic, queue in queues]
        assert link.ask(keyed_send("read-only", "new")).code == Status.NO_PERMISSION
        broker.kill()

    with serving(old.site) as link:
        assert_serves(link, old.stock, growing=QUEUES)
        for queue, reply in zip(queues, replies, strict=True):
            last = link.drain(*queue)[-1]
            assert (text_of(last), last.offset_id()) == ("new", reply.fields["msgId"])
            assert last.queue_offset == int(reply.fields["queueOffset"]) == old.stock.bounds[queue][1]


def test_what_was_pending_arrives_once_and_what_was_settled_never_again(old):
    history = old.history
    with old.site.liftmq() as broker:
        broker.kill()
    with serving(old.site) as link:
        wait_for_soon(link, history)
        # Any that was wrongly taken for pending is overdue too, and has come by the second round of checks.
        link.heartbeat("producer", producer="producers")
        rounds = []
        wait_until(
            lambda: (
                rounds.append(history.checks(link))
                or all(sum(text in each for each in rounds) >= 2 for text in history.undecided)
            ),
            SOON_SECONDS + 30,
        )
        checks = {text: check for each in rounds for text, check in each.items()}
        assert checks.keys() - set(history.barely_rolled_back) == history.undecided.keys()
        for topic in PARKED:
            assert texts_in(link, topic) == expected(topic, history.arrived, history.soon)
        for text, check in checks.items():
            is_commit = text in history.undecided and text != "undecided-0"
            succeeded(link.end_transaction(check, SysFlag.COMMIT if is_commit else SysFlag.ROLLBACK))

    committed = {"settled": history.undecided.keys() - {"undecided-0"}}
    with old.site.embedded() as server, Link(server.broker_address) as link:
        link.heartbeat("producer", producer="producers")
        for hours, far in [(19, {}), (32, history.far)]:
            server.advance(hours * 3600)
            assert history.checks(link) == {}
            for topic in PARKED:
                assert texts_in(link, topic) == expected(topic, history.arrived, history.soon, committed, far)


def test_a_producer_may_still_commit_by_the_receipt_that_apache_gave_it(old):
    with serving(old.site) as link:
        for text, receipt in old.history.undecided.items():
            succeeded(link.end_transaction(receipt, SysFlag.COMMIT))
            link.end_transaction(receipt, SysFlag.COMMIT)
            assert texts_in(link, "settled").count(text) == 1


def test_a_java_group_carries_on_where_it_was(old, connect):
    with serving(old.site):
        java = connect(f"java{old.site.major}", old.site)
        admin = java.admin()
        admin.wait_for_topic("orders")
        consumer = java.consumer("orders", group="billing")
        unread = {
            record.body
            for (_, topic, queue), offset in OFFSETS.items()
            for record in old.stock.records[topic, queue]
            if topic == "orders" and record.queue_offset >= offset
        }

        def first_deliveries():
            return [each.body for each in consumer.received() if each.retries == 0]

        wait_until(lambda: len(first_deliveries()) >= len(unread))
        assert sorted(first_deliveries()) == sorted(unread)
        consumer.close()
        compressed = old.stock.records["bulk", 1][-1]
        assert admin.view(topic="bulk", id=compressed.offset_id()).body == b"compressed".ljust(100_000, b".")
        assert [text.rstrip(".") for text in texts(admin.query(topic=DEAD_LETTERS, key="order-239"))] == [
            "order-239"
        ]
        assert java.producer().send(message("empty", "new", queue=2))[0].offset == 0


def test_inspect_previews_the_store_and_changes_no_byte(old):
    before = old.site.fingerprint()

    table, machine = old.site.run("store", "inspect"), old.site.run("store", "inspect", "--json")

    assert (table.returncode, machine.returncode) == (0, 0), table.stderr + machine.stderr
    assert old.site.fingerprint() == before
    assert "Apache RocketMQ" in table.stdout
    found, history = json.loads(machine.stdout), old.history
    assert (found["segment_size"], found["queue_file_size"], found["damaged_records"]) == (SEGMENT, 400, [])
    assert {*QUEUES, "deleted"} & set(found["topics"]) == set(QUEUES)
    assert set(GROUPS) <= set(found["groups"])
    assert found["offsets"] == len(OFFSETS)
    pending = {topic: len(expected(topic, history.soon, history.far)) for topic in PARKED}
    assert found["pending_delayed_messages"] == pending["delayed"] + pending[RETRIES]
    assert found["pending_timer_messages"] == pending["timed"]
    assert 0 <= found["pending_half_messages"] - len(history.undecided) <= len(history.barely_rolled_back)


@pytest.mark.parametrize(("major", "kind"), [("4", "DLedger"), ("5", "RocksDB")])
def test_another_kind_of_store_is_refused_by_name_and_left_untouched(new_site, major, kind):
    peers = {"dLegerGroup": "broker-a", "dLegerSelfId": "n0", "dLegerPeers": f"n0-{LOOPBACK}:{free_port()}"}
    keys = {"enableDLegerCommitLog": True, **peers} if kind == "DLedger" else {"storeType": "defaultRocksDB"}
    site = new_site(major, **keys)
    with site.apache() as broker, site.link() as link:
        wait_until(lambda: link.ask(keyed_send("orders", "first")).code == 0, what="Apache to elect itself")
        wait_until(lambda: link.drain("orders"))
        broker.kill()
    before = site.fingerprint()
    settings = dict(line.split("=", 1) for line in site.conf.read_text().splitlines())

    # The second file does not give the kind away.
    for conf in (settings, {key: value for key, value in settings.items() if key not in keys}):
        write_conf(site.conf, conf)
        for command in (["store", "inspect"], ["broker"]):
            result = site.run(*command)
            assert result.returncode == 1
            assert kind in result.stderr and "Traceback" not in result.stderr
            assert site.fingerprint() == before


def write_more(link, text):
    """Past a segment's end, with a new topic and a new offset."""
    link.create_topic(text)
    for topic in (text, "orders", "expired"):
        for number in range(4):
            succeeded(link.ask(keyed_send(topic, f"{text}-{number}", size=8000)))
    wait_until(lambda: f"{text}-3" in texts_in(link, "expired"))
    succeeded(link.commit("orders", link.bounds("orders")[1], "billing"))


def go_back_and_return(site):
    with serving(site) as link:
        write_more(link, "under-liftmq")
        ours = Stock.take(link)

    with site.apache(), site.link() as link:
        wait_until(lambda: link.bounds("expired") == ours.bounds["expired", 0], what="Apache to load")
        assert_serves(link, ours, growing=PARKED)
        assert len(link.drain("under-liftmq")) == 4
        write_more(link, "under-apache")
        theirs = Stock.take(link)
    assert not (site.root / "abort").exists()
    assert theirs.bounds["orders", 0][1] == ours.bounds["orders", 0][1] + 4

    with serving(site) as link:
        assert_serves(link, theirs, growing=PARKED)
        assert_finds_by_key(link, theirs)
        assert len(link.drain("under-liftmq")) == len(link.drain("under-apache")) == 4
        assert link.pull("deleted").code == Status.TOPIC_NOT_EXIST
        return {topic: texts_in(link, topic) for topic in PARKED}


@pytest.mark.parametrize("major", ["4", "5"])
def test_apache_serves_a_store_that_liftmq_made_and_hands_it_back(new_site, major):
    site, history = new_site(major), History(has_timers=True)
    with serving(site) as link:
        history.write_ordinary(link)
        history.write_settled(link, wave=1)
        history.wait_for_arrivals(link)

    assert go_back_and_return(site) == {topic: expected(topic, history.arrived) for topic in PARKED}


@pytest.mark.parametrize("old", ["4-stop", "5-kill"], indirect=True)
def test_apache_takes_back_a_store_that_moved_in_and_repeats_no_delivery(old):
    history = old.history
    with serving(old.site) as link:
        wait_for_soon(link, history)

    assert go_back_and_return(old.site) == {
        topic: expected(topic, history.arrived, history.soon) for topic in PARKED
    }
