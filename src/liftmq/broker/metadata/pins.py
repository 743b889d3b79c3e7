"""The cluster's ordered topics, so that a broker does not create queues for one by accident.

A further broker with queues of an ordered topic would change which queue each key is sent to. A *pin*
prevents that: it is the topic's list of brokers and queue counts in the name servers' KV config (RocketMQ's
orderTopicConf).
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from liftmq.protocol.extensions.membership import holders_of
from liftmq.protocol.extensions.ordering import pinned_counts

MAX_UNPINNED: Final = 2000  # The lists of all brokers share the KV config with the pins.
_TOPICS_PER_CHECK: Final = 200


class Pins:
    """A cache of what each name server last said. It outlasts a name server's outage, and is not in the log.

    An ordered topic need not have a pin, so each master also publishes a list of its own that have none. A
    topic enters that list only once it has messages, because tools create a topic on one broker after
    another.
    """

    def __init__(self, has_messages: Callable[[str], bool] = lambda topic: False) -> None:
        self._has_messages = has_messages
        self._tables: dict[str, dict[str, str]] = {}  # The pins, by name server and then by topic.
        self._unpinned: dict[str, dict[str, str]] = {}  # The other brokers' lists, by name server.
        self._ordered: OrderedDict[str, None] = OrderedDict()  # This broker's, in checking order.
        self._listed: set[str] = set()

    def replace(self, name_server: str, table: dict[str, str]) -> None:
        self._tables[name_server] = table

    def replace_unpinned(self, name_server: str, lists: dict[str, str]) -> None:
        self._unpinned[name_server] = lists

    def of(self, topic: str) -> dict[str, int]:
        """The queues of each broker name, or nothing for a topic that is not pinned."""
        return pinned_counts(next((each[topic] for each in self._tables.values() if topic in each), None))

    def holders(self, topic: str) -> list[str]:
        """The other brokers on which the topic is ordered and has messages, though it has no pin."""
        return sorted({name for lists in self._unpinned.values() for name in holders_of(topic, lists)})

    def drop(self, topic: str) -> None:
        for table in self._tables.values():
            table.pop(topic, None)
        for lists in self._unpinned.values():
            for name in holders_of(topic, lists):
                lists[name] = f";{lists[name]};".replace(f";{topic};", ";")

    def set_ordered(self, topic: str, is_ordered: bool) -> None:
        if is_ordered:
            self._ordered[topic] = None
        else:
            self._ordered.pop(topic, None)
            self._listed.discard(topic)

    def own_unpinned(self) -> str:
        """This broker's list. Each call checks a few more of its ordered topics, to bound the work."""
        for _ in range(min(len(self._ordered), _TOPICS_PER_CHECK)):
            topic = next(iter(self._ordered))
            self._ordered.move_to_end(topic)
            if self.of(topic):
                self._listed.discard(topic)
            elif topic not in self._listed and len(self._listed) < MAX_UNPINNED and self._has_messages(topic):
                self._listed.add(topic)
        return ";".join(sorted(self._listed))
