"""The rules for topic and group names, and the names that RocketMQ reserves."""

import re
from typing import Final

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted

MAX_TOPIC_LENGTH: Final = 127
# So that the retry topic's name still fits a record that every client can read.
MAX_GROUP_LENGTH: Final = 120

RETRY_PREFIX: Final = "%RETRY%"
DLQ_PREFIX: Final = "%DLQ%"
AUTO_CREATE_TOPIC: Final = "TBW102"
ABANDONED_TOPIC: Final = "TRANS_CHECK_MAX_TIME_TOPIC"
APACHE_HALF_TOPIC: Final = "RMQ_SYS_TRANS_HALF_TOPIC"
# The topic attribute that makes a broker drop a resend of a message that it has stored.
RESEND_WINDOW: Final = "dedup.window.seconds"

_NAME: Final = re.compile(r"[%|a-zA-Z0-9_-]+")


def retry_topic(group: str) -> str:
    return RETRY_PREFIX + group


def dlq_topic(group: str) -> str:
    return DLQ_PREFIX + group


def reply_topic(cluster: str) -> str:
    return cluster + "_REPLY_TOPIC"


def is_topic_name(name: str) -> bool:
    return len(name) <= MAX_TOPIC_LENGTH and _NAME.fullmatch(name) is not None


def is_stored_topic_name(name: str) -> bool:
    """Apache's broker makes longer names than it accepts, for retries, and may put a plus in those."""
    plain = name.replace("+", "_", 1) if name.startswith(RETRY_PREFIX) else name
    return len(name) <= 255 and _NAME.fullmatch(plain) is not None


def possible_topic(name: str) -> str:
    """Refuse a name that no topic could have, for a request that takes a missing topic for an empty one."""
    if not is_stored_topic_name(name):
        check_topic_name(name)
    return name


def check_topic_name(name: str) -> None:
    _check("topic", name, MAX_TOPIC_LENGTH)


def check_group_name(name: str) -> None:
    _check("group", name, MAX_GROUP_LENGTH)


def _check(kind: str, name: str, limit: int) -> None:
    if len(name) > limit:
        raise Refusal(
            Status.INVALID_PARAMETER,
            f"the {kind} name {quoted(name)} has {len(name)} characters, over the limit of {limit}",
        )
    if _NAME.fullmatch(name) is None:
        raise Refusal(
            Status.INVALID_PARAMETER,
            f"the {kind} name {quoted(name)} is not allowed: use only a-z, A-Z, 0-9, %, |, _ and -",
        )
