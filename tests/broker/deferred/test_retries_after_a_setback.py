"""After a short step back the store's stamps stay ahead. A retry made then still waits its whole time."""

import pytest

from harness.inprocess.pending import set_calendar
from harness.inprocess.popping import Popper
from harness.inprocess.rig import SECOND

MINUTE = 60 * SECOND


def copy_an_in_flight_message(rig):
    Popper(rig, invisible_ms=10 * MINUTE).receive()
    end = rig.store.log.end
    while not rig.broker.state.rewrite_pending(end):
        rig.settle()


def send_a_delayed_retry(rig):
    rig.client.send("%RETRY%readers", TIMER_DELAY_SEC=600)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("schedule", [copy_an_in_flight_message, send_a_delayed_retry])
def test_a_retry_that_is_scheduled_after_a_short_step_back_is_not_early(rig, schedule, restarts):
    rig.client.send("orders")
    set_calendar(rig, -30 * MINUTE)
    schedule(rig)
    rig.settle()
    if restarts:
        rig.restart()
    rig.advance(SECOND)
    rig.advance(9 * MINUTE)
    assert rig.client.bodies("%RETRY%readers") == []
    rig.advance(MINUTE)
    assert rig.client.bodies("%RETRY%readers") == [b"body"]
