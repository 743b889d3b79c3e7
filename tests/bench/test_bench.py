"""What the benchmark counts and checks. Nothing here is timed."""

import importlib
import json
import pkgutil
import re
import socketserver
import struct
import threading
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest

import bench
from bench.chart import svg
from bench.loads import Drain, Sends
from bench.measure import check_stored
from bench.model import BenchError, Outcome, Result, Round, Series, Server
from bench.report import markdown


class Responder(socketserver.StreamRequestHandler):
    def handle(self):
        while sizes := self.rfile.read(8):
            size, header_size = struct.unpack(">ii", sizes)
            header = json.loads(self.rfile.read(header_size))
            self.server.requests.append((header, self.rfile.read(size - 4 - header_size)))
            code, fields = self.server.answer(header["extFields"])
            reply = json.dumps(
                {"code": code, "extFields": fields, "flag": 1, "opaque": header["opaque"]}
            ).encode()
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
        h["extFields"]["i"] if batch == 1 else b.decode("latin-1") for h, b in broker.requests
    )
    assert len(set(re.findall("UNIQ_KEY\x01([0-9A-F]{32})\x02", properties))) == 240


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
    assert broker.requests[0][0]["extFields"]["subscription"] == "TagA"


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
