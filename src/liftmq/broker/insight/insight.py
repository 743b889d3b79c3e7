"""The parts that watch one broker."""

from liftmq.broker.core.jobs import Jobs
from liftmq.broker.insight.backlogs import Backlogs
from liftmq.broker.insight.health import HealthMonitor
from liftmq.broker.insight.view import BrokerView


class Insight:
    """Holds what lasts from one question to the next: cached backlogs, the history, and readiness."""

    def __init__(self, broker: BrokerView, jobs: Jobs) -> None:
        self.broker = broker
        self.jobs = jobs
        self.backlogs = Backlogs(broker)
        self.health = HealthMonitor(broker, self.backlogs)
        self._has_caught_up = False

    def unreadiness(self) -> str | None:
        """Why work should go to another broker, or None. A full disk is no reason, since reads go on."""
        store, replication = self.broker.store, self.broker.replication()
        if store.failure() is not None:
            return "the store cannot be written"
        if replication.is_master:
            return None if store.accepts_writes else "the master takes no writes just now"
        if replication.problem:
            return "the slave is not following a master"
        # Under load a slave is often a moment behind, which must not make it come and go.
        self._has_caught_up |= replication.is_caught_up
        return None if self._has_caught_up else "the slave has not caught up with its master"
