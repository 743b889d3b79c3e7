"""The rules of failover, with no I/O.

A master acknowledges only what every replica of the in-sync set has, and that set changes only by a
compare-and-swap in etcd. A new master comes from the set and stops following before it writes. So a deposed
master can acknowledge nothing more, whatever its clock or its lease say: leases decide only when to elect.
"""

import msgspec

# How long the others leave a vacancy to the best candidate. A vacancy is a term whose master is gone.
GRACE_MS = 1500
# Put before the token of a master that has stepped down, so that no member holds the term.
LEFT = "left-"


class Term(msgspec.Struct, frozen=True):
    """Who is master in the current epoch, and the in-sync set. It is a broker name's key `term` in etcd."""

    epoch: int
    holder: str  # The master's token.
    in_sync: frozenset[str]  # Replica ids, the master's among them.
    successor: str = ""  # The replica that a planned switch-over has chosen.
    is_doubtful: bool = False  # The master was forced, or had lost the end of its log.
    format: int = 1


class Member(msgspec.Struct, frozen=True):
    """A running broker's key `members/ID`, which ends with its lease. ID is its brokerId as a slave."""

    replica: str  # Its replica id, which lasts as long as its store.
    token: str  # New each time that the store is opened.
    address: str
    link_address: str
    store_id: str
    is_whole: bool  # See `ReplicaState`.
    is_damaged: bool
    # The rest is updated only during a vacancy, when the log no longer moves.
    vacancy: str | None  # The last holder of the term that is vacant.
    epoch: int
    log_end: int
    high_watermark: int = msgspec.field(name="confirmed")


def master_of(term: Term | None, members: list[Member]) -> Member | None:
    return next((each for each in members if term is not None and each.token == term.holder), None)


def obstacle(candidate: Member, term: Term | None, members: list[Member]) -> str | None:
    """Why a member may not become the master, or None if it is eligible."""
    if any(each.epoch > (term.epoch if term else 0) for each in members):
        return "etcd has lost the latest epoch"
    if term is None:
        return "another broker has a longer log" if _is_outdone(candidate, members) else None
    if candidate.replica not in term.in_sync:
        return "it is not in the in-sync set"
    same_store = [each for each in members if each.store_id == candidate.store_id]
    if any(each.high_watermark > candidate.log_end for each in same_store):
        return "another replica holds acknowledged messages that it lacks"
    if candidate.is_whole:
        return None
    in_sync = [each for each in same_store if each.replica in term.in_sync and each.vacancy == term.holder]
    if len(in_sync) < len(term.in_sync):
        return "a power cut may have shortened its log, and not every in-sync replica is back to compare"
    if any(each.is_whole for each in in_sync) or _is_outdone(candidate, in_sync):
        return "a power cut may have shortened its log, and another replica's is better"
    return None


def _is_outdone(candidate: Member, members: list[Member]) -> bool:
    return any((each.epoch, each.log_end) > (candidate.epoch, candidate.log_end) for each in members)


def is_turn_of(candidate: Member, term: Term | None, members: list[Member], vacant_for_ms: int) -> bool:
    """Any eligible member would be safe. This only lets the best one go first."""
    if term is None or vacant_for_ms >= GRACE_MS:
        return True
    if candidate.replica == term.successor:
        return True
    if any(each.vacancy != term.holder or each.replica == term.successor for each in members):
        return False
    eligible = [each for each in members if obstacle(each, term, members) is None]
    best = max(eligible, key=lambda each: (not each.is_damaged, each.epoch, each.log_end, each.token))
    return candidate == best


def next_term(candidate: Member, term: Term | None, members: list[Member], min_in_sync: int) -> Term:
    """The new in-sync set is the old one without the absent, as far as minInSyncReplicas allows."""
    epoch = max(term.epoch if term else 0, *(each.epoch for each in members)) + 1
    is_eligible = term is not None and obstacle(candidate, term, members) is None
    before = term.in_sync if term is not None and is_eligible else frozenset({candidate.replica})
    absent = before - {each.replica for each in members if term is None or term.holder != LEFT + each.token}
    absent -= {candidate.replica}
    # A doubtful master may have died before its epoch, which records the doubt, reached this log.
    inherits_doubt = term is not None and term.is_doubtful and candidate.epoch < term.epoch
    is_doubtful = inherits_doubt or not (is_eligible and candidate.is_whole)
    return Term(epoch, candidate.token, without(before, absent, min_in_sync), is_doubtful=is_doubtful)


def successor_for(term: Term, members: list[Member], min_in_sync: int) -> Member | None:
    """An in-sync replica to replace a master that cannot serve, if enough members would be left."""
    others = [each for each in members if each.token != term.holder]
    eligible = (each for each in others if each.replica in term.in_sync and each.is_whole)
    return next(eligible, None) if len(others) >= min_in_sync else None


def without(in_sync: frozenset[str], leaving: frozenset[str] | set[str], min_in_sync: int) -> frozenset[str]:
    """The in-sync set less those that are leaving, but never shrunk below `min_in_sync`."""
    return in_sync.difference(sorted(leaving & in_sync)[: max(len(in_sync) - min_in_sync, 0)])
