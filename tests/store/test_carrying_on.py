"""Retention copies on leases, timers and half messages, each at its own cost."""

from harness.inprocess.popping import Popper
from harness.inprocess.rig import HOUR


def test_the_lease_books_are_not_gone_through_again_for_each_few_timers(rig, monkeypatch):
    rig.client.send("orders", b"leased meanwhile")
    Popper(rig, group="early").drain()
    for _ in range(600):
        rig.client.send("later", TIMER_DELAY_SEC=3600)
    passes, books = [], rig.broker.leases.all
    monkeypatch.setattr(rig.broker.leases, "all", lambda: passes.append(1) or books())
    end = rig.store.log.end
    assert not rig.broker.state.carry_on(end)
    Popper(rig, invisible=HOUR).receive()
    while not rig.broker.state.carry_on(end):
        rig.settle()
    assert len(passes) == 2
    assert len(rig.broker.leases.book("readers", "orders", 0).copies) == 1
