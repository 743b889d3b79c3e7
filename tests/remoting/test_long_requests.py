"""Requests whose work takes several turns are answered like any other."""

import itertools

import pytest

from harness.inprocess.rig import batch_request
from liftmq.broker.core import jobs
from liftmq.broker.produce import sending
from liftmq.protocol.codes import Status
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.long_requests import answer_when_done

LONG = 9999


def hurry(rig, monkeypatch):
    """Each look at the clock finds it a millisecond on."""
    ticks = itertools.count(rig.clock.monotonic_ms())
    monkeypatch.setattr(rig.clock, "monotonic_ms", lambda: next(ticks))


def add_long_request(rig, steps, writes=False):
    def handle(connection, request):
        def job():
            yield from [None] * steps
            return request.reply()

        answer_when_done(rig.broker.jobs, connection, request, job(), writes=writes)

    rig.handlers[LONG] = handle


@pytest.mark.parametrize("writes", [False, True])
def test_a_client_that_has_stopped_sending_gets_its_answer(rig, monkeypatch, writes):
    add_long_request(rig, 100, writes)
    hurry(rig, monkeypatch)
    client = rig.connect()
    asked = client.post(Command(LONG, {}))
    rig.turn.finish()
    assert client.wire.is_reading
    client.connection.end_input()
    rig.settle()
    assert client.reply_to(asked).code == Status.SUCCESS
    assert client.wire.is_closed


def test_many_long_batches_wait_their_turn_and_leave_room_for_other_jobs(rig, monkeypatch):
    rig.create_topic("orders")
    monkeypatch.setattr(jobs, "MAX_JOBS", 4)
    monkeypatch.setattr(sending, "_LONG_BATCH", 10)
    monkeypatch.setattr(sending, "_CHECKED_PER_STEP", 1)
    add_long_request(rig, 10)
    hurry(rig, monkeypatch)
    crowd = [rig.connect() for _ in range(12)]
    asked = [each.post(batch_request("orders", [(b"batch", {})] * 30)) for each in crowd]
    for _ in range(10):
        rig.turn.finish()
    assert crowd[-1].connection.buffered() > 30 * len(b"batch")
    assert rig.client.call(LONG).code == Status.SUCCESS
    assert [each.reply_to(opaque).code for each, opaque in zip(crowd, asked, strict=True)] == [0] * 12
    assert rig.client.bodies("orders") == [b"batch"] * 360
