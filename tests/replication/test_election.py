import pytest

from liftmq.replication.election import GRACE_MS, LEFT, Member, Term, is_turn_of, next_term, obstacle, without

TERM = Term(3, "dead", frozenset("abc"))


def member(name, log_end=100, epoch=3, is_whole=True, is_damaged=False, high_watermark=0, vacancy="dead"):
    return Member(
        name,
        f"token-{name}",
        name,
        name,
        "store",
        is_whole,
        is_damaged,
        vacancy,
        epoch,
        log_end,
        high_watermark,
    )


def fit(term, *members):
    return [each.replica for each in members if obstacle(each, term, list(members)) is None]


def first(term, *members):
    return [
        name
        for name in fit(term, *members)
        if is_turn_of(*[m for m in members if m.replica == name], term, list(members), 0)
    ]


def test_only_an_in_sync_replica_is_promoted():
    assert fit(TERM, member("b"), member("d", log_end=999)) == ["b"]
    assert fit(TERM, member("d")) == []


def test_after_a_power_cut_a_replica_waits_for_the_whole_set_and_the_longest_log_wins():
    a, b, c = (member(name, end, is_whole=False) for name, end in (("a", 80), ("b", 100), ("c", 90)))
    assert fit(TERM, a, b) == []
    assert fit(TERM, a, b, c) == ["b"]
    assert fit(TERM, a, b, member("c", 90)) == ["c"]
    assert fit(TERM, a, b, member("c", 90, is_whole=False, vacancy=None)) == []
    assert fit(TERM, member("a", 999, epoch=2, is_whole=False), b, c) == ["b"]


def test_the_last_in_sync_replica_may_not_be_master_with_less_than_another_knows_was_acknowledged():
    alone = Term(3, "dead", frozenset("a"))
    assert fit(alone, member("a", 80, is_whole=False), member("b", 100, high_watermark=90)) == []
    assert fit(alone, member("a", 95, is_whole=False), member("b", 100, high_watermark=90)) == ["a"]


def test_nobody_is_elected_from_an_etcd_that_has_lost_its_data():
    assert fit(None, member("a"), member("b", 0, epoch=0)) == []
    assert fit(Term(2, "dead", frozenset("ab")), member("a", epoch=2), member("b")) == []
    assert fit(None, member("a", 0, epoch=0), member("b", 100, epoch=0)) == ["b"]


def test_the_best_candidate_goes_first_and_the_others_after_the_grace():
    short, long, damaged = member("a", 90), member("b", 95), member("c", 100, is_damaged=True)
    assert first(TERM, short, long, damaged) == ["b"]
    assert first(Term(3, "dead", TERM.in_sync, successor="a"), short, long) == ["a"]
    assert first(TERM, short, member("b", vacancy=None)) == []
    assert is_turn_of(short, TERM, [short, long], GRACE_MS)


@pytest.mark.parametrize(("least", "in_sync"), [(1, "bc"), (2, "bc"), (3, "abc")])
def test_a_new_term_keeps_those_that_are_there_or_needed(least, in_sync):
    members = [member("b"), member("c"), member("d")]
    assert next_term(members[0], TERM, members, least) == Term(4, "token-b", frozenset(in_sync))


def test_a_new_term_does_not_wait_for_the_master_that_handed_over():
    term = Term(3, LEFT + "token-a", frozenset("ab"), successor="b")
    assert next_term(member("b"), term, [member("a"), member("b")], 1).in_sync == {"b"}


def test_a_forced_master_vouches_for_nobody_else():
    assert next_term(member("d"), TERM, [member("b", epoch=7), member("d")], 1) == Term(
        8, "token-d", {"d"}, is_doubtful=True
    )


def test_the_set_never_shrinks_below_its_least_size():
    assert without(frozenset("abc"), {"b", "c"}, 2) == {"a", "c"}
    assert without(frozenset("ab"), {"b"}, 3) == {"a", "b"}


def test_doubt_passes_to_a_successor_that_lacks_the_doubtful_epoch():
    forced = Term(4, "dead", frozenset("a"), is_doubtful=True)
    for epoch, is_doubtful in ((3, True), (4, False)):
        again = member("a", epoch=epoch)
        assert next_term(again, forced, [again], 1).is_doubtful == is_doubtful
