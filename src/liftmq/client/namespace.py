"""A namespace is a prefix that the client puts on topics and groups: `ns%orders`, `%RETRY%ns%billing`."""

import re
from collections.abc import Callable
from typing import Final

from liftmq.client.errors import UsageError
from liftmq.protocol.errors import Refusal
from liftmq.protocol.names import (
    ABANDONED_TOPIC,
    AUTO_CREATE_TOPIC,
    DLQ_PREFIX,
    RETRY_PREFIX,
    check_group_name,
    check_topic_name,
)

_ALIYUN_INSTANCE: Final = re.compile(r"MQ_INST_\w+_\w+(?=\.)")
_SYSTEM: Final = (AUTO_CREATE_TOPIC, ABANDONED_TOPIC)


class Namespace:
    """Puts the prefix on names and takes it off. System topics have none."""

    def __init__(self, name: str | None = None) -> None:
        self._prefix = name + "%" if name else ""

    @classmethod
    def of_endpoint(cls, address: str) -> "Namespace":
        """An Aliyun endpoint begins with its instance id, which is the namespace."""
        match = _ALIYUN_INSTANCE.match(address)
        return cls(match[0] if match else None)

    def wrap(self, name: str) -> str:
        kind, rest = _split(name)
        if name in _SYSTEM or name.startswith("rmq_sys_") or rest.startswith(self._prefix):
            return name
        return kind + self._prefix + rest

    def unwrap(self, name: str) -> str:
        kind, rest = _split(name)
        return kind + rest.removeprefix(self._prefix)

    def topic(self, name: str) -> str:
        """The checked name that a topic has on the broker."""
        return self._checked(name, check_topic_name)

    def group(self, name: str) -> str:
        return self._checked(name, check_group_name)

    def _checked(self, name: str, check: Callable[[str], None]) -> str:
        if not isinstance(name, str):
            raise UsageError(f"the name of a topic or group is a str, not {type(name).__name__}")
        try:
            check(name)
            check(wrapped := self.wrap(name))
        except Refusal as refusal:
            raise UsageError(refusal.remark) from None
        return wrapped


def _split(name: str) -> tuple[str, str]:
    for kind in (RETRY_PREFIX, DLQ_PREFIX):
        if name.startswith(kind):
            return kind, name[len(kind) :]
    return "", name
