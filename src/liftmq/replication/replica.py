"""A broker's part in its replica set, with no sockets: a leader, or else a follower."""

from collections.abc import Awaitable, Callable

from liftmq.broker.broker import Broker
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal
from liftmq.replication.master import MasterSide
from liftmq.replication.slave import SlaveSide
from liftmq.replication.wire import MAX_READ


class Replica:
    def __init__(self, broker: Broker, address: str, commit: Callable[[], None]) -> None:
        settings = broker.settings
        self.broker = broker
        self.address = address
        self.name = address  # Under failover, its replica id.
        self.problems: dict[str, str] = {}  # By the part that has met them.
        # Given the address of the broker to make master, and whether to do so even at a loss.
        self.switch: Callable[[str, bool], Awaitable[None]] | None = None
        self._assume(MasterSide(broker) if settings.starts_as_master else SlaveSide(broker, commit))
        broker.describe_replication = self._figures

    def _assume(self, side: MasterSide | SlaveSide) -> None:
        self.side = side
        if isinstance(side, MasterSide):
            self.broker.positions.begin_run()

    def after_commit(self) -> None:
        self.side.on_committed()

    def before_tick(self) -> None:
        if isinstance(self.side, MasterSide):
            self.side.update_watermark()

    @property
    def master_side(self) -> MasterSide:
        if not isinstance(self.side, MasterSide):
            raise Refusal(Status.SERVICE_NOT_AVAILABLE, f"the broker at {self.address} is not the master")
        return self.side

    def promote(self, epoch: int, required: frozenset[str], is_doubtful: bool = False) -> MasterSide:
        try:
            self.broker.lead(epoch, is_doubtful)
        except BaseException:
            self.broker.role.become_slave()  # With no epoch, its writes would pass for the last master's.
            raise
        self._assume(master_side := MasterSide(self.broker))
        master_side.require(required)
        return master_side

    def read(self, store_id: str, offset: int, size: int) -> bytes:
        """Bytes of one segment, as they are. Fewer where the log does not have them."""
        commit_log = self.broker.store.log
        if store_id != self.broker.lifecycle.identity.store_id:
            return b""
        first_size = int.from_bytes(commit_log.read(offset, 4))
        segment_end = commit_log.base_of(offset) + commit_log.segment_size
        end = min(offset + min(size, max(MAX_READ, first_size)), segment_end, commit_log.written)
        return commit_log.read(offset, end - offset)

    def _figures(self) -> dict[str, object]:
        settings, side = self.broker.settings, self.side
        figures: dict[str, object] = {"replicaRole": "master" if isinstance(side, MasterSide) else "slave"}
        if settings.etcd_endpoints:
            figures["epoch"] = self.broker.epochs.current
        problems = list(self.problems.values())
        if isinstance(side, MasterSide):
            figures["inSyncSlaves"] = ";".join(slave.address for slave in side.in_sync())
            behind = [self.broker.store.log.end - slave.acked for slave in side.slaves.values()]
            figures["slaveLagBytes"] = max([0, *behind])
            problems += filter(None, [side.problem()])
        else:
            figures["caughtUp"] = "true" if side.is_caught_up else "false"
        if problems:
            figures["replicationProblem"] = "; ".join(problems)
        return figures
