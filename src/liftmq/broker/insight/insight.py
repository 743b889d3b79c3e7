"""The parts that watch one broker."""

from liftmq.broker.broker import Broker
from liftmq.broker.insight.backlogs import Backlogs
from liftmq.broker.insight.health import HealthMonitor


class Insight:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.backlogs = Backlogs(broker)
        self.watch = HealthMonitor(broker, self.backlogs)
        self._has_caught_up = False

    def unreadiness(self) -> str | None:
        """Why work should go elsewhere. A full disk is no reason, since reads go on."""
        store, replication = self.broker.store, self.broker.describe_replication()
        if store.failure() is not None:
            return "the store cannot be written"
        if replication.get("replicaRole") != "slave":
            return "the master takes no writes just now" if store.write_refusal else None
        if "replicationProblem" in replication:
            return "the slave is not following a master"
        # Under load a slave is often a moment behind, which must not make it come and go.
        self._has_caught_up |= replication.get("caughtUp") == "true"
        return None if self._has_caught_up else "the slave has not caught up with its master"
