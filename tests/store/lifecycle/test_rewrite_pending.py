"""Retention rewrites in-flight messages, timers and half messages, each at its own cost."""

from harness.inprocess.popping import Popper
from harness.inprocess.rig import HOUR


def test_the_pop_queues_are_not_gone_through_again_for_each_few_timers(rig, monkeypatch):
    rig.client.send("orders", b"popped meanwhile")
    Popper(rig, group="early").drain()
    for _ in range(600):
        rig.client.send("later", TIMER_DELAY_SEC=3600)
    passes, pop_queues = [], rig.broker.pop_state.all
    monkeypatch.setattr(rig.broker.pop_state, "all", lambda: passes.append(1) or pop_queues())
    end = rig.store.log.end
    assert not rig.broker.state.rewrite_pending(end)
    Popper(rig, invisible_ms=HOUR).receive()
    while not rig.broker.state.rewrite_pending(end):
        rig.settle()
    assert len(passes) == 2
    assert len(rig.broker.pop_state.pop_queue("readers", "orders", 0).copies) == 1
