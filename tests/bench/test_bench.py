"""What the benchmark counts and checks. Nothing here is timed."""

import base64
import hmac
import importlib
import json
import pkgutil
import re
import socketserver
import struct
import threading
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from xml.etree import ElementTree

import pytest

import bench
from bench import admin
from bench.chart import svg
from bench.deferred_loads import DelayedSends, Firing, Transactions
from bench.lineup import Choices, Contender, Lineup, contenders
from bench.loads import Drain, Sends
from bench.measure import check_stored
from bench.model import BenchError, Outcome, Result, Round, Series, Server
from bench.report import markdown
from bench.servers import liftmq_server
from bench.workloads import WORKLOADS
from liftmq.protocol.remoting.frames import FrameReader


class Responder(socketserver.StreamRequestHandler):
    def handle(self):
        reader = FrameReader()
        while data := self.request.recv(1 << 16):
            reader.feed(data)
            while (request := reader.next()) is not None:
                self.server.requests.append(request)
                code, fields = self.server.answer(request.fields)
                header = {"code": code, "extFields": fields, "flag": 1, "opaque": request.opaque}
                reply = json.dumps(header).encode()
                self.wfile.write(struct.pack(">ii", 4 + len(reply), len(reply)) + reply)


@pytest.fixture
def broker():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Responder) as fake:
        fake.requests = []
        fake.target = Server("fake", fake.server_address[1])
        threading.Thread(target=fake.serve_forever, args=[0.01]).start()
        yield fake
        fake.shutdown()


@pytest.mark.parametrize("batch", [1, 3])
def test_only_successes_count_and_every_key_is_distinct(broker, monkeypatch, batch):
    monkeypatch.setattr("bench.loads.ROUND_BYTES", 260 * 240)
    broker.answer = lambda fields: (2 if fields["e"] == "1" else 0, {})

    outcome = Sends(body_size=10, connections=2, in_flight=8, batch=batch).run(broker.target, "orders", 60)

    assert outcome.acknowledged == (60, 0, 60, 60)
    assert (outcome.messages, outcome.failures) == (180, {"2": 60 // batch})
    properties = "".join(
        it.fields["i"] if batch == 1 else it.body.decode("latin-1") for it in broker.requests
    )
    assert len(set(re.findall("UNIQ_KEY\x01([0-9A-F]{32})\x02", properties))) == 240


@pytest.mark.parametrize("dialect", ["java", "go", "binary"])
def test_each_dialect_carries_fresh_keys_and_a_true_signature(broker, dialect):
    broker.answer = lambda fields: (0, {})
    sends = Sends(128, connections=1, in_flight=4, dialect=dialect, keyed=True, signed=True)

    assert sends.generate(broker.target.broker_port, "orders", 60, 20).messages == 20

    seen = []
    for request in broker.requests:
        assert (request.code, request.language) == ((10, "GO") if dialect == "go" else (310, "JAVA"))
        signature = request.fields.pop("Signature")
        text = "".join(value for _, value in sorted(request.fields.items())).encode() + request.body
        assert base64.b64decode(signature) == hmac.digest(
            admin.PRODUCER_KEYS["secret"].encode(), text, "sha1"
        )
        listed = request.fields["properties" if dialect == "go" else "i"]
        properties = dict(each.split("\x01") for each in listed.split("\x02")[:-1])
        assert properties["TAGS"] == "订单已支付"
        assert re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-01", properties["traceparent"])
        order, _user = properties["KEYS"].split()
        seen += [order, properties["traceparent"], properties["UNIQ_KEY"]]
    assert len(set(seen)) == 60
    orders = {tuple(request.fields) for request in broker.requests}
    assert len(orders) == (20 if dialect == "go" else 1)


def test_timers_transactions_and_the_sql_filter_work_on_a_real_broker(monkeypatch):
    monkeypatch.setattr("bench.loads.ROUND_BYTES", 260 * 40)
    shape = {"body_size": 10, "connections": 2, "in_flight": 4}
    delayed, firing = DelayedSends(**shape), Firing(Sends(**shape), count=40)
    sql = Drain(10, connections=1, in_flight=4, batch=32, one_in=4, sql=True, backlog=800)
    with liftmq_server({"mappedFileSizeCommitLog": 1 << 20}) as server:
        outcomes = {}
        for topic, load in {
            "later": delayed,
            "due": firing,
            "paid": Transactions(**shape),
            "east": sql,
        }.items():
            admin.create_topic(server, topic, 4)
            load.prepare(server, topic)
            load.stage(server, topic, is_warm_up=False)
            outcomes[topic] = load.run(server, topic, 0.01 if load is sql else 60)
            assert not outcomes[topic].failures

        assert [admin.max_offsets(server, topic, 4) for topic in ("due", "paid")] == [[10] * 4] * 2
        assert outcomes["east"].messages > 0
        delayed.check(server, "later", [outcomes["later"]])
        with pytest.raises(BenchError, match="acknowledged 80 delayed sends but holds 40"):
            delayed.check(server, "later", [outcomes["later"]] * 2)
        with pytest.raises(BenchError, match="delivered 40 delayed messages early"):
            delayed.check(server, "due", [])


def test_a_server_starts_once_and_stops_after_its_last_workload(monkeypatch):
    events = []

    @contextmanager
    def start(key, *behind):
        events.append(("start", key))
        yield key
        events.append(("stop", key))

    def faked(real):
        behind = real.behind and faked(real.behind)
        return Contender(real.key, partial(start, (real.key, real.behind)), behind)

    monkeypatch.setattr("bench.lineup.contenders", lambda *given: list(map(faked, contenders(*given))))
    most_jvms = 0
    with Lineup(WORKLOADS, Choices()) as lineup:
        for workload in lineup.workloads():
            lineup.servers(workload)
            jvms = [event for event, (key, _) in events if key[0] == "Apache"]
            most_jvms = max(most_jvms, jvms.count("start") - jvms.count("stop"))
    assert most_jvms == 1
    assert jvms.count("start") == 4  # plain, SYNC_FLUSH, with a slave, and with a proxy in Local mode
    assert len(set(events)) == len(events) == 2 * sum(event == "start" for event, _ in events)


def test_a_pull_that_skips_messages_stops_the_run(broker, capfd):
    broker.answer = lambda fields: (0, {"nextBeginOffset": "32", "maxOffset": "64"})
    with pytest.raises(BenchError):
        Drain(body_size=10, connections=1, in_flight=1, batch=32, queues=1).run(broker.target, "orders", 60)
    assert "returned 0 records and moved to 32" in capfd.readouterr().err


def test_a_filtered_pull_that_passes_a_match_stops_the_run(broker, capfd):
    broker.answer = lambda fields: (0, {"nextBeginOffset": "4", "maxOffset": "64"})
    with pytest.raises(BenchError):
        Drain(10, connections=1, in_flight=1, batch=32, queues=1, one_in=4).run(broker.target, "orders", 60)
    assert "returned 0 records and moved to 4" in capfd.readouterr().err
    assert broker.requests[0].fields["subscription"] == "TagA"


def rounds(*counts, jit_seconds=0):
    return [Round(Outcome(count, 1, 0.1, acknowledged=(count,)), 1, jit_seconds, 0, True) for count in counts]


def test_a_queue_must_hold_all_that_was_acknowledged(broker):
    series = Series(broker.target, warm_up=rounds(1), rounds=rounds(2, 3))
    broker.answer = lambda fields: (0, {"offset": "6"})
    check_stored("orders", series)
    broker.answer = lambda fields: (0, {"offset": "5"})
    with pytest.raises(BenchError, match="acknowledged 6 sends to queue 0 but holds 5"):
        check_stored("orders", series)


def test_the_report_pairs_rounds_and_names_its_doubts():
    series = {
        "liftmq": Series(Server("liftmq", 1), rounds=rounds(8000, 9000, 4000)),
        "Apache": Series(Server("Apache", 2), rounds=rounds(2000, 3000, 4000, jit_seconds=0.5)),
    }
    report = markdown("setup", [Result("row", "Row", {}, 10_000, series)])
    assert "| Row | 8 k (4-9) | 3 k (2-4) | 3.00x (1.00-4.00) | 125.00 | 333.33 |" in report
    assert "Apache was not warm" in report
    assert "the client may be what limits liftmq" in report
    assert "limits Apache" not in report


def test_a_goal_is_judged_by_the_median_ratio_and_workers_have_their_own_table():
    def result(title, other, goal):
        ours, theirs = rounds(8000, 9000, 4000), rounds(2000, 3000, 4000)
        series = {
            "liftmq": Series(Server("liftmq", 1), rounds=ours),
            other: Series(Server(other, 2), rounds=theirs),
        }
        return Result(title, title, {}, None, series, goals={other: goal})

    rows = markdown(
        "", [result("A", "Apache", 3), result("B", "Apache", 3.1), result("C", "one worker", 1.6)]
    )
    assert re.search(r"^\| A .* 333.33 \| 3x \|$", rows, re.MULTILINE)
    assert re.search(r"^\| B .* 333.33 \| 3.1x, missed \|$", rows, re.MULTILINE)
    assert re.search(r"^\| C .* 3.00x .* \| 1.6x \| within 10% \|$", rows, re.MULTILINE)
    against = markdown("", [result("D", "other build", 10)])
    assert "3.00x (1.00-4.00)" in against
    assert "Goal" not in against


def test_rivals_and_latencies_have_their_own_tables_and_bars():
    def series(name, count, protocol="remoting", **timings):
        (done,) = rounds(count)
        done = replace(done, outcome=replace(done.outcome, **timings))
        return {name: Series(Server(name, 1, protocol=protocol), rounds=[done])}

    def timed(name, micros):
        return series(name, 1000, latency={"p99": micros}, send_delay={"p99": 7})

    sends = series("liftmq", 4000) | series("Apache", 2000) | series("Kafka", 16_000, "kafka")
    results = [
        Result("sends", "A <row>", {}, 10_000, sends),
        Result("latency", "Held", {}, None, timed("liftmq", 300) | timed("Apache", 1200)),
    ]

    report = markdown("setup", results)
    assert "| A <row> | Kafka | 16 k (16-16) | 0.25x (0.25-0.25) | 62.50 |" in report
    assert "| Held: p99 | 300 µs (300-300) | 1,200 µs (1,200-1,200) | 0.25x (0.25-0.25) |" in report
    assert "limits Kafka" not in report

    outdated = Result("sends", "Old", {}, None, series("liftmq", 1))
    chart = ElementTree.fromstring(
        svg([{"results": list(map(asdict, run))} for run in ([outdated], results)])
    )
    _page, *bars = chart.findall("{*}rect")
    assert [float(bar.get("width")) for bar in bars] == [90, 45, 360, 90, 360]


def test_every_benchmark_can_be_imported():
    """No test runs most of them, so a rename in liftmq would go unnoticed."""
    names = [each.name for each in pkgutil.walk_packages(bench.__path__, "bench.")]
    assert "bench.scale.pauses" in names
    for name in names:
        importlib.import_module(name)
