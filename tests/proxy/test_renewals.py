"""The table of push consumers' in-flight messages, over the rig's broker."""

import asyncio
from types import SimpleNamespace

import pytest

from harness.inprocess.popping import Popper, fill
from harness.inprocess.rig import SECOND
from liftmq.proxy.backend import renewals
from liftmq.proxy.backend.renewals import INVISIBLE_MS, RENEW_AFTER_MS, Renewals
from liftmq.proxy.codec.failures import Failure

SCOPE = ("broker-a", "readers", "orders")


class Online:
    is_online = True
    closed = False

    def may_consume(self, group, topic):
        return True


@pytest.fixture
def table(rig):
    """It holds ten receives of one message each, five for each of two clients."""

    async def ack(request):
        return rig.broker.pop_acks.apply(request)

    brokers = SimpleNamespace(link=lambda name: SimpleNamespace(ack=ack))
    spawned = []
    table = Renewals(brokers, rig.clock, spawned.append)
    clients = [Online(), Online()]
    fill(rig, 10)
    for client in clients * 5:
        table.add(client, client, SCOPE, [Popper(rig).receive(1, invisible_ms=INVISIBLE_MS)[0].receipt])

    def run():
        while spawned:
            asyncio.run(spawned.pop())

    return table, clients, run


def test_a_round_of_renewals_takes_several_ticks_and_misses_none(rig, table, monkeypatch):
    table, _, run = table
    monkeypatch.setattr(renewals, "_POPS_PER_TICK", 4)
    rig.advance(RENEW_AFTER_MS)
    assert [table.tick() for _ in range(3)] == [True, True, False]
    run()
    rig.advance(INVISIBLE_MS - 1)
    assert Popper(rig).receive() == []


def test_a_shutdown_gives_back_only_that_clients_messages(rig, table):
    table, clients, run = table
    table.give_back_all(clients[0])
    run()
    rig.advance(SECOND)
    assert [(each.receipt.offset, each.attempt) for each in Popper(rig).receive()] == [
        (offset, 1) for offset in range(0, 10, 2)
    ]
    assert table.count == 5


def test_one_group_may_hold_half(table, monkeypatch):
    table, clients, run = table
    monkeypatch.setattr(renewals, "MAX_RENEWED", 20)
    with pytest.raises(Failure, match="half"):
        table.require_room("readers")
    table.require_room("others")
    table.give_back_all(clients[0])
    run()
    table.require_room("readers")
