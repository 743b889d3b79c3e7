"""Where a request goes after its master has failed it."""

import asyncio
from types import SimpleNamespace

import pytest

from liftmq.client.failover import FailoverWait, Retry


def follow(if_unchanged, *, moves_at_ms, patience_ms=1000):
    """Each look at the name servers takes 100 ms. Returns the decision, and how many looks it took."""
    looks = []
    wait = FailoverWait(SimpleNamespace(monotonic_ms=lambda: 100 * len(looks)), patience_ms, 0)

    async def has_new_master():
        looks.append(100 * len(looks) >= moves_at_ms)
        return looks[-1]

    return asyncio.run(wait.follow(has_new_master, if_unchanged=if_unchanged)), len(looks)


@pytest.mark.parametrize("if_unchanged", Retry)
def test_a_new_master_is_tried_at_once_unless_the_time_is_up(if_unchanged):
    assert follow(if_unchanged, moves_at_ms=0) == (Retry.ON_NEW_MASTER, 1)
    assert follow(if_unchanged, moves_at_ms=0, patience_ms=0) == (Retry.NEVER, 0)


@pytest.mark.parametrize(
    ("if_unchanged", "looks"), [(Retry.NEVER, 1), (Retry.ON_SAME_MASTER, 1), (Retry.ON_NEW_MASTER, 4)]
)
def test_the_caller_chooses_what_happens_while_the_master_is_unchanged(if_unchanged, looks):
    assert follow(if_unchanged, moves_at_ms=300) == (if_unchanged, looks)


def test_the_wait_for_a_new_master_ends_with_its_patience():
    assert follow(Retry.ON_NEW_MASTER, moves_at_ms=5000) == (Retry.NEVER, 10)
