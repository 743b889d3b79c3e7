"""Who may do what. Every front asks these same questions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag
from typing import Final

from liftmq.acl.addresses import WhiteList
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Reason, Refusal, quoted
from liftmq.protocol.names import DLQ_PREFIX, RETRY_PREFIX


class Right(Flag):
    """What may be done with a topic or group. Where EITHER is required, one of the two is enough."""

    DENY = 0
    PUB = 1
    SUB = 2
    EITHER = PUB | SUB


_VERBS: Final = {Right.PUB: "publish to", Right.SUB: "subscribe to", Right.EITHER: "use"}


@dataclass(frozen=True, kw_only=True)
class Account:
    """A caller's rights. Each `require_` method raises a Refusal if the account lacks the right."""

    access_key: str
    secret_key: str = field(default="", repr=False)
    white_list: WhiteList = field(default_factory=WhiteList)
    admin: bool = False
    default_topic_right: Right = Right.DENY
    default_group_right: Right = Right.DENY
    topic_rights: Mapping[str, Right] = field(default_factory=dict)
    group_rights: Mapping[str, Right] = field(default_factory=dict)

    def require_admin(self, action: str) -> None:
        if not self.admin:
            raise self._refusal(f"{action}: that needs admin: true")

    def require_topic(self, topic: str, right: Right) -> None:
        if not self.may_use_topic(topic, right):
            raise self._refusal(f"{_VERBS[right]} the topic {quoted(topic)}")

    def require_group(self, group: str) -> None:
        if not self.may_use_group(group):
            raise self._refusal(f"consume as the group {quoted(group)}")

    def may_use_topic(self, topic: str, right: Right) -> bool:
        if self.admin:
            return True
        # Consumers write to their own retry topic, so SUB is the right for both directions.
        if topic.startswith(RETRY_PREFIX):
            return self.may_use_group(topic.removeprefix(RETRY_PREFIX))
        if topic.startswith(DLQ_PREFIX) and topic not in self.topic_rights:
            return self.may_use_group(topic.removeprefix(DLQ_PREFIX))
        return bool(self.topic_rights.get(topic, self.default_topic_right) & right)

    def may_use_group(self, group: str) -> bool:
        return self.admin or Right.SUB in self.group_rights.get(group, self.default_group_right)

    def _refusal(self, action: str) -> Refusal:
        # Clients of 0.1.0 know a denial by the word AccessKey, so keep it.
        return denial(f"the AccessKey {quoted(self.access_key)} may not {action}")


def denial(remark: str) -> Refusal:
    return Refusal(Status.NO_PERMISSION, remark, Reason.ACCESS_DENIED)


# The account of every caller on the global white list.
WHITE_LISTED: Final = Account(access_key="(white list)", admin=True)


@dataclass(frozen=True)
class AccessRules:
    """All accounts, by access key, and the addresses whose callers need none."""

    accounts: Mapping[str, Account]
    white_list: WhiteList = field(default_factory=WhiteList)

    def upholds(self, ip: str, account: Account) -> bool:
        """Whether the account that earlier rules gave to this caller is still here, unchanged."""
        if account is WHITE_LISTED:
            return ip in self.white_list
        return self.accounts.get(account.access_key) == account

    def authenticate(self, ip: str, access_key: str, proves: Callable[[str], bool]) -> Account:
        """Who is calling. `proves` says whether the caller has shown that it holds a given secret."""
        if ip in self.white_list:
            return WHITE_LISTED
        if not access_key:
            raise denial("access control is on, and the request has no AccessKey")
        account = self.accounts.get(access_key)
        if account is not None and (ip in account.white_list or proves(account.secret_key)):
            return account
        # The key is not repeated: someone who swapped the two would find their secret in a log.
        raise denial("the AccessKey is unknown, or the SecretKey does not match it")
