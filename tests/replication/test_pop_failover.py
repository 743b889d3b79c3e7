"""A slave learns leases from the log, and honours them once it is the master."""

import pytest

from harness.inprocess.popping import INVISIBLE_MS, Popper, attempts, popped_in
from harness.inprocess.replicas import FAILOVER, Tie, promote
from harness.inprocess.rig import HOUR, refused, send_request
from liftmq.protocol.codes import Status
from liftmq.protocol.extensions import pop


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("rewrites", [False, True])
def test_pops_and_acks_survive_a_failover(make_rig, ordered, rewrites):
    old, new = make_rig(**FAILOVER), make_rig(**FAILOVER)
    promote(old, "slave")
    tie = Tie(old, new).sync()
    old.create_topic("orders")
    before, after = Popper(old, ordered=ordered), Popper(new, ordered=ordered)

    def ask(request):
        opaque = old.client.post(request)
        old.settle()
        assert old.client.reply_to(opaque) is None, "it was answered before the slave had it"
        tie.sync()
        return old.client.reply_to(opaque)

    def settle(action, message, delay=0):
        assert pop.decode(ask(before.ack_request(action, [message], delay)).body, list[bool]) == [True]

    for body in (b"acked", b"held", b"failed", b"timed out", b"hidden behind the held one"):
        ask(send_request("orders", body, properties={"__SHARDINGKEY": body[:1].decode()}))
    acked, held, failed, _ = popped_in(ask(before.request(4)))
    settle("ack", acked)
    settle("renew", held, HOUR)
    settle("retry", failed, 3 * INVISIBLE_MS)
    if rewrites:
        old.broker.state.rewrite_state()
        tie.sync()
    refused(new.client.ask(after.request()), Status.SERVICE_NOT_AVAILABLE)
    refused(new.client.ask(after.ack_request("ack", [held])), Status.SERVICE_NOT_AVAILABLE)
    assert new.client.committed("orders") == 1

    old.kill()
    new.clock.advance(old.clock.now_ms() - new.clock.now_ms())
    promote(new)

    last = [(b"hidden behind the held one", 1)]
    assert attempts(after.drain()) == ([] if ordered else last)
    new.advance(INVISIBLE_MS)
    assert attempts(after.drain()) == [(b"timed out", 2)]
    after.ack(held)
    assert attempts(after.drain()) == (last if ordered else [])
    new.advance(HOUR)
    assert attempts(after.drain()) == [(b"failed", 2)]
    assert new.client.committed("orders") == 5
