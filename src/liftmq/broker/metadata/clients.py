"""Who is online: the producers and consumers that heartbeats announce, and what they subscribe to."""

import hashlib
import heapq
import itertools
import logging
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from liftmq.acl.rules import Account, Right
from liftmq.broker.filter.filters import tags_of
from liftmq.broker.filter.sql92 import MAX_LENGTH
from liftmq.broker.metadata.groups import Groups
from liftmq.clock import Clock
from liftmq.limited_log import LimitedLog
from liftmq.protocol.bodies.common import ConsumerData, Heartbeat, Subscription
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.message.record import Record
from liftmq.protocol.names import RETRY_PREFIX

SILENCE_LIMIT_MS = 120_000
MAX_CLIENT_ID = 255
MAX_GROUPS_PER_PEER = 4096
# In characters of names and expressions, over all clients.
MAX_SUBSCRIPTIONS_SIZE = 128 * 1024 * 1024
_MEMBER_SIZE = 512
_MAX_CONFLICTS = 20
_MEMBERS_PER_STEP = 1000

log = logging.getLogger(__name__)


class Peer(Protocol):
    """A client's connection, in whichever protocol."""

    @property
    def address(self) -> str: ...

    def ask_to_rebalance(self, group: str) -> None: ...

    def check_back(self, half: Record, encoded: bytes) -> bool:
        """Ask whether to commit or roll back a half message. False if it cannot be asked just now."""


class ConsumerPeer(Peer, Protocol):
    """A peer whose consumers pull. They keep their own positions, so they must be told of a reset."""

    def tell_reset(self, group: str, topic: str, offsets: dict[int, int], language: str) -> None: ...


@dataclass(slots=True)
class OnlineClient:
    """One connection's membership of one group, as its last heartbeat described it."""

    peer: Peer
    client_id: str
    language: str
    version: int
    last_seen: int
    size: int = _MEMBER_SIZE  # What it counts towards MAX_SUBSCRIPTIONS_SIZE.
    consumer: ConsumerData | None = None
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    # What all of a group's members must agree on, by subject. Both are worded for a warning.
    choices: dict[str, str] = field(default_factory=dict)
    account: Account | None = None  # None without access control.

    @property
    def is_broadcasting(self) -> bool:
        return self.consumer is not None and self.consumer.message_model == "BROADCASTING"

    @property
    def is_pushed_to(self) -> bool:
        """Its client library does the pulling, at offsets that it takes from the broker."""
        return self.consumer is not None and self.consumer.consume_type == "CONSUME_PASSIVELY"

    @property
    def label(self) -> str:
        return f"{quoted(self.client_id)} at {self.peer.address}"


OnlineClients = dict[Peer, OnlineClient]


def check_client_id(client_id: str) -> None:
    if not 0 < len(client_id) <= MAX_CLIENT_ID:
        raise Refusal(Status.INVALID_PARAMETER, f"a client id has from 1 to {MAX_CLIENT_ID} characters")


class Clients:
    """Owns the members of every producer and consumer group. None of this is journalled.

    A member stays until it leaves, its connection closes, or it sends no heartbeat for `SILENCE_LIMIT_MS`.
    The text that members keep in memory is bounded, by `MAX_SUBSCRIPTIONS_SIZE`.
    """

    def __init__(self, groups: Groups, clock: Clock) -> None:
        self.producers: dict[str, OnlineClients] = {}
        self.consumers: dict[str, OnlineClients] = {}
        self.has_changes = False  # `announce_changes` has work.
        self._groups = groups
        self._clock = clock
        self._refusals_log = LimitedLog(log, clock)
        self._conflicts_log = LimitedLog(log, clock)
        self._size = 0
        self._memberships: dict[Peer, set[tuple[bool, str]]] = {}  # Whether as a consumer, and the group.
        self._reported: dict[str, list[str]] = {}  # Each group's conflicts that have been logged.
        self._changed: dict[str, None] = {}  # The groups that have yet to be told to rebalance.
        self._announcing: Iterator[None] | None = None
        self._by_last_seen: OrderedDict[tuple[Peer, bool, str], int] = OrderedDict()

    def heartbeat(
        self, peer: Peer, beat: Heartbeat, language: str, version: int, account: Account | None = None
    ) -> None:
        for _ in self.take_heartbeat(peer, beat, language, version, account):
            pass

    def take_heartbeat(
        self, peer: Peer, beat: Heartbeat, language: str, version: int, account: Account | None = None
    ) -> Iterator[None]:
        """In steps. One connection carries many groups, so one that is refused does not fail the others."""
        check_client_id(beat.client_id)
        _check_group_count(len(beat.producer_data_set or ()) + len(beat.consumer_data_set or ()))
        now_ms = self._clock.monotonic_ms()
        for producer in beat.producer_data_set or ():
            member = OnlineClient(peer, beat.client_id, language[:32], version, now_ms, account=account)
            member.size += len(producer.group_name)
            self._join(False, producer.group_name, member)
            yield
        refusals = []
        for data in beat.consumer_data_set or ():
            yield
            try:
                self._groups.prepare_for(data.group_name)
            except Refusal as refusal:
                refusals.append(refusal.remark)  # Its pulls are told the same.
                if data.group_name not in self._groups.table:
                    continue
            member = OnlineClient(peer, beat.client_id, language[:32], version, now_ms, consumer=data)
            old = self.consumers.get(data.group_name, {}).get(peer)
            if beat.without_sub and old is not None:
                data.subscription_data_set = list(old.subscriptions.values())
            yield from _subscribe(member, data)
            self._join(True, data.group_name, member)
            if old is None or old.client_id != member.client_id or old.choices != member.choices:
                self._note_changed(data.group_name)
        if refusals:
            others = f" (and {len(refusals) - 1} more groups are refused)" if len(refusals) > 1 else ""
            self._refusals_log.warning(f"{quoted(beat.client_id)} at {peer.address}: {refusals[0]}{others}")

    def _join(self, as_consumer: bool, group: str, member: OnlineClient) -> None:
        table = self.consumers if as_consumer else self.producers
        old = table.get(group, {}).get(member.peer)
        size = self._size + member.size - (old.size if old else 0)
        if old is None:
            _check_group_count(len(self._memberships.get(member.peer, ())) + 1)
        if size > MAX_SUBSCRIPTIONS_SIZE:
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, "the broker has no room for more subscriptions")
        self._size = size
        table.setdefault(group, {})[member.peer] = member
        self._memberships.setdefault(member.peer, set()).add((as_consumer, group))
        self._by_last_seen[member.peer, as_consumer, group] = member.last_seen
        self._by_last_seen.move_to_end((member.peer, as_consumer, group))

    def leave(self, peer: Peer, as_consumer: bool, group: str) -> None:
        table = self.consumers if as_consumer else self.producers
        member = table.get(group, {}).pop(peer, None)
        if member is None:
            return
        self._size -= member.size
        del self._by_last_seen[peer, as_consumer, group]
        if not table[group]:
            del table[group]
        self._memberships[peer].discard((as_consumer, group))
        if not self._memberships[peer]:
            del self._memberships[peer]
        if as_consumer:
            self._note_changed(group)

    def _note_changed(self, group: str) -> None:
        self._changed[group] = None
        self.has_changes = True

    def disconnect(self, peer: Peer) -> None:
        for as_consumer, group in list(self._memberships.get(peer, ())):
            self.leave(peer, as_consumer, group)

    def expire_silent(self) -> bool:
        """True if there may be more."""
        limit_ms = self._clock.monotonic_ms() - SILENCE_LIMIT_MS
        for _ in range(_MEMBERS_PER_STEP):
            oldest = next(iter(self._by_last_seen.items()), None)
            if oldest is None or oldest[1] >= limit_ms:
                return False
            self.leave(*oldest[0])
        return True

    def announce_changes(self) -> None:
        """Tell each changed group to rebalance, once however many members came and went.

        What is too much for one turn is left for the next, which the tick brings at the latest.
        """
        steps, self._announcing = self._announcing or self._announce(), None
        if sum(1 for _ in itertools.islice(steps, _MEMBERS_PER_STEP)) == _MEMBERS_PER_STEP:
            self._announcing = steps
        self.has_changes = self._announcing is not None or bool(self._changed)

    def _announce(self) -> Iterator[None]:
        while self._changed:
            group, _ = self._changed.popitem()
            config = self._groups.table.get(group)
            if config is None or config.notify_consumer_ids_changed_enable:
                for peer in list(self.consumers.get(group, ())):
                    peer.ask_to_rebalance(group)
                    yield
            known = self._reported.pop(group, [])
            if conflicts := self.conflicts(group):
                self._reported[group] = conflicts
            for conflict in conflicts:
                if conflict not in known:
                    self._conflicts_log.warning(f"group {group}: {conflict}")
            yield

    def consumer_ids(self, group: str) -> list[str]:
        return sorted({member.client_id for member in self.consumers.get(group, {}).values()})

    def member(self, group: str, peer: Peer) -> OnlineClient | None:
        return self.consumers.get(group, {}).get(peer)

    def is_broadcasting(self, group: str) -> bool:
        return any(member.is_broadcasting for member in self.consumers.get(group, {}).values())

    def subscription(self, group: str, topic: str, peer: Peer | None = None) -> Subscription | None:
        """The peer's own if it has one, else the newest in the group."""
        members = self.consumers.get(group, {})
        own = members.get(peer) if peer is not None else None
        if own is not None and topic in own.subscriptions:
            return own.subscriptions[topic]
        known = [each.subscriptions[topic] for each in members.values() if topic in each.subscriptions]
        return max(known, key=lambda subscription: subscription.sub_version, default=None)

    def current_subscription(self, group: str, topic: str, peer: Peer | None, version: int) -> Subscription:
        """For a pull that carries no subscription. An outdated one could skip messages that it wants."""
        subscription = self.subscription(group, topic, peer)
        if subscription is None:
            raise Refusal(
                Status.SUBSCRIPTION_NOT_EXIST, f"no heartbeat has subscribed {group} to {topic} yet"
            )
        if subscription.sub_version < version:
            raise Refusal(
                Status.SUBSCRIPTION_NOT_LATEST, f"the last heartbeat of {group} has an older subscription"
            )
        own = self.consumers[group].get(peer) if peer is not None else None
        if own is not None and own.is_broadcasting and not self._groups.get(group).consume_broadcast_enable:
            raise Refusal(
                Status.NO_PERMISSION, f"the group {group} may not broadcast (consumeBroadcastEnable)"
            )
        return subscription

    def producers_for(self, group: str, topic: str) -> list[Peer]:
        """Anyone may join a producer group, so only those who could have sent a message get to see it."""
        members = self.producers.get(group, {}).values()
        return [m.peer for m in members if m.account is None or m.account.may_use_topic(topic, Right.PUB)]

    def producer_with_id(self, client_id: str) -> Peer | None:
        # Every Java client is in the same built-in group, so the first group nearly always has it.
        for members in self.producers.values():
            found = [member for member in members.values() if member.client_id == client_id]
            if found:
                return max(found, key=lambda member: member.last_seen).peer
        return None

    def conflicts(self, group: str) -> list[str]:
        """How a group's members disagree. Each one of these makes it skip messages or leave queues unread."""
        members = list(self.consumers.get(group, {}).values())
        return list(itertools.islice(_conflicts(members), _MAX_CONFLICTS))


def _check_group_count(count: int) -> None:
    if count > MAX_GROUPS_PER_PEER:
        raise Refusal(Status.ILLEGAL_OPERATION, f"a connection joins at most {MAX_GROUPS_PER_PEER} groups")


def _subscribe(member: OnlineClient, data: ConsumerData) -> Iterator[None]:
    """Every text that is kept counts towards the member's size."""
    member.choices["as its message model"] = quoted(str(data.message_model))
    for text in (data.consume_type, data.message_model, data.consume_from_where):
        member.size += len(str(text))
    for each in data.subscription_data_set or ():
        each.tags_set = each.code_set = []
        # One character too many is enough to have its pulls refused, with the cause.
        each.sub_string = each.sub_string and each.sub_string[: MAX_LENGTH + 1]
        member.subscriptions[each.topic] = each
        member.size += _MEMBER_SIZE + len(each.topic)
        member.size += len(each.sub_string or "") + len(each.expression_type or "")
        if not each.topic.startswith(RETRY_PREFIX):  # Clients add that themselves, and not all of them do.
            member.choices[f"on the topic {quoted(each.topic)}"] = _choice(each)
        yield


def _conflicts(members: list[OnlineClient]) -> Iterator[str]:
    by_id: dict[str, OnlineClient] = {}
    for member in members:
        twin = by_id.setdefault(member.client_id, member)
        if twin is not member:
            yield (
                f"the clients at {twin.peer.address} and {member.peer.address} share the client id "
                f"{quoted(member.client_id)}: give each its own instanceName"
            )
        first = members[0]
        if member.choices == first.choices:
            continue
        subjects = {subject for subject, _ in first.choices.items() ^ member.choices.items()}
        for subject in heapq.nsmallest(_MAX_CONFLICTS, subjects):
            one, other = first.choices.get(subject, "nothing"), member.choices.get(subject, "nothing")
            yield f"{subject}, {first.label} has {one} but {member.label} has {other}"


def _brief(expression: str) -> str:
    """Short, and yet different for expressions that differ only after the part that is shown."""
    shown = quoted(expression)
    if shown.endswith("..."):
        shown += f" (digest {hashlib.blake2b(expression.encode(), digest_size=6).hexdigest()})"
    return shown


def _choice(subscription: Subscription) -> str:
    """What must agree across a group, in a form in which `a||b` equals `b || a`."""
    expression = (subscription.sub_string or "").strip()
    if subscription.expression_type == "SQL92":
        return f"SQL92 {_brief(expression)}"
    return "the tags " + _brief("||".join(sorted(tags_of(expression))) or "*")
