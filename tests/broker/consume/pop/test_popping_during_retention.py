"""A message that is popped at any point in a round of retention comes back if it is not acknowledged."""

import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper, bodies
from harness.inprocess.rig import DAY, EVERY_HOUR


@pytest.mark.parametrize("is_acknowledged", [False, True])
@pytest.mark.parametrize("ticks", [1, 2])
def test_a_pop_made_in_the_midst_of_a_round_outlasts_it(rig, ticks, is_acknowledged):
    rig.restart("stop", delete_when=EVERY_HOUR)
    rig.client.send("orders", b"old")
    rig.fill_segments(2)
    rig.clock.advance(10 * DAY)
    for _ in range(ticks):
        rig.ticker.tick()
    popper = Popper(rig)
    [message] = popper.receive()
    rig.advance(ticks=8)
    assert rig.store.log.start > message.record.log_offset
    if is_acknowledged:
        popper.ack(message)
    rig.advance(INVISIBLE_MS + 1000)
    assert bodies(popper.receive()) == ([] if is_acknowledged else [b"old"])
