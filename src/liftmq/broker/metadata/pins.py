"""The ordered topics of the cluster, so that a broker does not take a share of one by accident."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from liftmq.protocol.extensions.membership import holders_of
from liftmq.protocol.extensions.ordering import pinned_counts

MAX_UNPINNED: Final = 2000  # The lists of all brokers share the KV config with the pins.
_TOPICS_PER_LOOK: Final = 200


class Pins:
    """What each name server last said. It outlasts a name server that is down, and is not in the log.

    An ordered topic need not have a pin, so each master also lists its own that have none. It does so only
    once they have messages, because a tool creates a topic on one broker after another.
    """

    def __init__(self, has_messages: Callable[[str], bool] = lambda topic: False) -> None:
        self._has_messages = has_messages
        self._tables: dict[str, dict[str, str]] = {}
        self._unpinned: dict[str, dict[str, str]] = {}  # Likewise by name server: the other brokers' lists.
        self._ordered: OrderedDict[str, None] = OrderedDict()  # This broker's, the next to look at first.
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
        """This broker's list. Each call looks at some more of its ordered topics."""
        for _ in range(min(len(self._ordered), _TOPICS_PER_LOOK)):
            topic = next(iter(self._ordered))
            self._ordered.move_to_end(topic)
            if self.of(topic):
                self._listed.discard(topic)
            elif topic not in self._listed and len(self._listed) < MAX_UNPINNED and self._has_messages(topic):
                self._listed.add(topic)
        return ";".join(sorted(self._listed))
