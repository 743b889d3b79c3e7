"""An in-flight message that retention has copied is still its holder's."""

import pytest

from harness.inprocess.popping import RESTARTS, Popper, attempts, bodies, step_calendar
from harness.inprocess.rig import DAY, EVERY_HOUR, HOUR, SECOND

INVISIBLE_MS = 12 * HOUR


@pytest.fixture
def rig(make_rig):
    rig = make_rig(delete_when=EVERY_HOUR, file_reserved_time=1)
    rig.create_topic("orders")
    return rig


def expire_all(rig):
    """It takes two hours and a little."""
    end = rig.store.log.end
    rig.fill_segments(2)
    rig.run_retention(2 * HOUR)
    assert rig.store.log.start >= end


@pytest.fixture
def reader(rig):
    return Popper(rig, invisible_ms=INVISIBLE_MS)


@pytest.fixture
def held(rig, reader):
    rig.client.send("orders", b"a", UNIQ_KEY="ID1")
    (message,) = reader.receive()
    expire_all(rig)
    return message


def after(rig, reader, millis):
    rig.advance(millis)
    return reader.drain()


@pytest.mark.parametrize(
    "then", [lambda rig: None, expire_all, *RESTARTS.values()], ids=["-", "again", *RESTARTS]
)
def test_an_ack_in_time_counts(rig, reader, held, then):
    then(rig)
    assert reader.act("ack", held.receipt._replace(pop_id=held.receipt.pop_id - 1)) == [False]
    reader.ack(held)
    then(rig)
    assert after(rig, reader, DAY) == [] and rig.broker.pop_state.usage.messages == 0


def test_a_renewal_keeps_it_hidden(rig, reader, held):
    assert reader.act("renew", held, delay_ms=INVISIBLE_MS) == [True]
    assert after(rig, reader, INVISIBLE_MS - 1) == []
    reader.ack(held)
    assert after(rig, reader, DAY) == []


@pytest.mark.parametrize(("action", "attempt"), [("renew", 2), ("retry", 2), ("release", 1)])
def test_it_returns_once_and_on_time_with_its_attempts_and_id(rig, reader, held, action, attempt):
    assert reader.act(action, held, delay_ms=5 * SECOND) == [True]
    assert after(rig, reader, 5 * SECOND - 1) == []
    (again,) = after(rig, reader, 1)
    assert (again.body, again.attempt, again.record.properties()["UNIQ_KEY"]) == (b"a", attempt, "ID1")
    assert after(rig, reader, DAY) == []


@pytest.mark.parametrize(("action", "options"), [("bury", {}), ("retry", {"max_retries": 0})])
def test_it_can_be_made_a_dead_letter(rig, reader, held, action, options):
    assert reader.act(action, held, **options) == [True]
    assert rig.client.bodies("%DLQ%readers") == [b"a"]
    assert after(rig, reader, DAY) == [] and rig.broker.timers.pending_count == 0


def test_a_late_ack_is_not_a_success(rig, reader, held):
    rig.advance(INVISIBLE_MS)
    assert reader.act("ack", held) == [False]
    assert attempts(reader.drain()) == [(b"a", 2)]


@pytest.mark.parametrize("what", ["topic", "group"])
def test_it_goes_with_its_topic_or_group(rig, reader, held, what):
    if what == "topic":
        rig.broker.topics.delete("orders")
    else:
        rig.broker.groups.delete("readers", with_offsets=True)
    rig.advance()
    rig.create_topic("orders")
    assert reader.act("ack", held) == [False]
    assert after(rig, reader, DAY) == []


def test_a_last_attempt_is_a_dead_letter_only_if_its_holder_fails(rig, reader):
    for body in (b"done", b"dropped"):
        rig.client.send("orders", body)
    for _ in range(16):
        reader.act("retry", *reader.receive())
    done, _ = reader.receive()
    expire_all(rig)
    reader.ack(done)
    assert after(rig, reader, INVISIBLE_MS) == []
    assert rig.client.bodies("%DLQ%readers") == [b"dropped"]


@pytest.mark.parametrize("restart", [lambda rig: None, *RESTARTS.values()], ids=["running", *RESTARTS])
def test_a_copy_made_while_the_clock_was_ahead_returns_on_time(rig, reader, restart):
    step_calendar(rig, 365 * DAY)
    rig.client.send("orders", b"a")
    reader.receive()
    expire_all(rig)
    step_calendar(rig, -365 * DAY)
    restart(rig)
    assert after(rig, reader, 0) == []
    assert bodies(after(rig, reader, INVISIBLE_MS)) == [b"a"]
