"""The ordered topics of the cluster, so that a broker does not take a share of one by accident."""

from liftmq.protocol.ordering import pinned_counts


class Pins:
    """What each name server last said. It outlasts a name server that is down, and is not in the log."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[str, str]] = {}

    def replace(self, name_server: str, table: dict[str, str]) -> None:
        self._tables[name_server] = table

    def of(self, topic: str) -> dict[str, int]:
        """The queues of each broker name, or nothing for a topic that is not pinned."""
        return pinned_counts(next((each[topic] for each in self._tables.values() if topic in each), None))

    def drop(self, topic: str) -> None:
        for table in self._tables.values():
            table.pop(topic, None)
