from harness.inprocess.popping import Popper
from liftmq.broker.core import journal


def test_a_pop_that_is_replayed_after_a_later_setback_keeps_its_length(rig):
    """A snapshot is encoded over several turns, so it can know of a setback that follows the next record."""
    rig.client.send("orders")
    [message] = Popper(rig).receive()
    state = rig.broker.pop_state
    pop_queue = state.pop_queue("readers", "orders", 0)
    now_ms, until_ms = state.clock.now_ms(), pop_queue.messages[0].until_ms
    earlier = [
        state.popped_change(pop_queue, [0], message.receipt.pop_id, until_ms),
        state.invisible_change(pop_queue, [0], until_ms),
    ]
    state.apply(journal.InFlightRewritten("readers", "orders", 0, [], 40_000))
    for change in earlier:
        state.apply(change)
        assert (pop_queue.messages[0].until_ms, state.clock.latest_ms) == (until_ms, now_ms)
