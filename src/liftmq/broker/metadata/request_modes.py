"""Whether the Java clients that let the broker decide are to pull a topic or to pop it."""

from typing import Final

from liftmq.broker.core.journal import Change, Journal, RequestModeSet
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.topics import Topics
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.names import RETRY_PREFIX

MAX_MODES: Final = 100_000


class RequestModes:
    """Owns the mode of each group and topic that has been given one. The smallest journalled table."""

    def __init__(self, settings: BrokerSettings, topics: Topics, groups: Groups, journal: Journal) -> None:
        self.table: dict[tuple[str, str], bool] = {}  # By group and topic: whether it is popped.
        self._pops_by_default = settings.default_message_request_mode == "POP"
        self._topics = topics
        self._groups = groups
        self._journal = journal

    def is_pop(self, group: str, topic: str) -> bool:
        return self.table.get((group, topic), self._pops_by_default and not topic.startswith(RETRY_PREFIX))

    def set(self, group: str, topic: str, is_pop: bool) -> None:
        if self._topics.get(topic).is_retry:
            raise Refusal(Status.NO_PERMISSION, "a retry topic is always pulled")
        self._groups.get(group)
        if (group, topic) not in self.table and len(self.table) >= MAX_MODES:
            raise Refusal(Status.ILLEGAL_OPERATION, f"a broker holds at most {MAX_MODES} consume modes")
        self._journal.record(RequestModeSet(group, topic, is_pop))

    def apply(self, change: RequestModeSet) -> None:
        self.table[change.group, change.topic] = change.is_pop

    def drop_topic(self, topic: str) -> None:
        for key in [key for key in self.table if key[1] == topic]:
            del self.table[key]

    def drop_group(self, group: str) -> None:
        for key in [key for key in self.table if key[0] == group]:
            del self.table[key]

    def state_of(self, group: str, topic: str) -> RequestModeSet | None:
        is_pop = self.table.get((group, topic))
        return None if is_pop is None else RequestModeSet(group, topic, is_pop)

    def state(self) -> list[Change]:
        return [RequestModeSet(group, topic, is_pop) for (group, topic), is_pop in self.table.items()]
