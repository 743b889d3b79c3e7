"""One broker: opens its store, and wires its parts together."""

import contextlib
import logging
from collections.abc import Callable

from liftmq.broker import journal
from liftmq.broker.assurance import Assurance
from liftmq.broker.clients import Clients
from liftmq.broker.epochs import Epochs
from liftmq.broker.groups import Groups
from liftmq.broker.growths import Growths
from liftmq.broker.hold_back import HoldBack
from liftmq.broker.identity import identity_from_files, known_identity
from liftmq.broker.jobs import Jobs
from liftmq.broker.lease_outcomes import LeaseOutcomes
from liftmq.broker.leases import Leases
from liftmq.broker.locks import Locks
from liftmq.broker.lookup import Lookup
from liftmq.broker.moving import arrival, departure
from liftmq.broker.moving.pop_retries import PopRetries
from liftmq.broker.offsets import Offsets
from liftmq.broker.pop_waits import PopWaits
from liftmq.broker.pops import Pops
from liftmq.broker.positions import Positions
from liftmq.broker.progress import Progress
from liftmq.broker.pulls import Pulls
from liftmq.broker.request_modes import RequestModes
from liftmq.broker.resends import Resends
from liftmq.broker.retries import Retries
from liftmq.broker.sending import Sending
from liftmq.broker.state import StateMachine
from liftmq.broker.stats import Stats
from liftmq.broker.timers import Timers
from liftmq.broker.topics import Topics
from liftmq.broker.transactions import Transactions
from liftmq.broker.turn import Turn
from liftmq.clock import Clock, Every
from liftmq.config.settings import BrokerSettings
from liftmq.errors import StartError
from liftmq.protocol.errors import Refusal
from liftmq.protocol.properties import Property, encode_properties
from liftmq.protocol.record import RecordWriter
from liftmq.store import recovery
from liftmq.store.claim import Claim
from liftmq.store.disk import Disk
from liftmq.store.keeper import StoreKeeper
from liftmq.store.layout import Layout
from liftmq.store.queues import Queue
from liftmq.store.rewind import Rewind
from liftmq.store.workers import Workers

# How often `tick` should be called, in milliseconds. It bounds how late a timer can be.
TICK_INTERVAL = 20

NOT_THE_MASTER = "this broker is a slave: only its master takes writes"

log = logging.getLogger(__name__)


class _ProgressInLog:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._every = Every(10_000, clock.monotonic())

    def __call__(self, done: int, total: int) -> None:
        if self._every.due(self._clock.monotonic()):
            log.info("reading the log: %d of about %d MiB", done >> 20, total >> 20)


class Broker:
    """One thread calls it: requests, then `finish_turn` before any of them is acknowledged."""

    def __init__(
        self,
        settings: BrokerSettings,
        host: bytes,
        clock: Clock,
        disk: Disk,
        workers: Workers,
        progress: recovery.Progress | None = None,
        rewind: Rewind | None = None,
    ) -> None:
        """Opens and recovers the store. `host` is the advertised address, packed."""
        self.settings = settings
        self.host = host
        self.clock = clock
        self.stamp = {
            Property.CLUSTER: settings.broker_cluster_name,
            Property.REGION: settings.region_id,
            Property.TRACE_ON: "true" if settings.trace_on else "false",
        }
        self.describe_replication: Callable[[], dict[str, object]] = dict
        progress = progress or _ProgressInLog(clock)
        layout = Layout(settings)
        try:
            with contextlib.ExitStack() as undo:
                self._claim = undo.enter_context(contextlib.closing(Claim(disk, layout)))
                if rewind is not None:
                    rewind.prepare(self._claim)
                known = known_identity(self._claim, settings)
                from_apache = arrival.prepare(self._claim, settings, known, progress)
                identity = (
                    from_apache.identity
                    if from_apache
                    else known or identity_from_files(self._claim, settings)
                )
                writer = RecordWriter(host, encode_properties(self.stamp))
                self.keeper = StoreKeeper(settings, self._claim, identity, writer, clock, workers)
                undo.callback(self.keeper.abandon)
                self._assemble()
                known_end = from_apache.log_end if from_apache else rewind.log_end if rewind else None
                self.keeper.recover(self.state, progress, known_end)
                if from_apache is not None:
                    arrival.settle(self, self._claim, from_apache)
                if settings.starts_as_master:
                    self._identify()
                else:
                    self.store.read_only = NOT_THE_MASTER
                undo.pop_all()
        except (OSError, Refusal) as error:
            raise StartError(
                f"Cannot open the store in {layout.root} ({error}): see to its permissions and free space, "
                "or set storePathRootDir to another folder."
            ) from None
        self.stats = Stats(self.store, self.topics, self.offsets, self.timers, clock)
        self.turn = self._plan_turns(workers)

    def _identify(self) -> None:
        if self.store.log.end == 0:
            self.journal.record(journal.StoreIdentified(self.keeper.identity))
            self.keeper.checkpoint()

    def lead(self, epoch: int, is_doubtful: bool) -> None:
        """Turn from a slave into the master of a new epoch."""
        self.store.read_only = None
        began = journal.EpochBegan(epoch, self.store.log.end, is_doubtful)
        self._identify()
        self.journal.record(began)
        self.leases.tickets.begin_epoch(epoch)
        self.locks.renew_all()

    def _assemble(self) -> None:
        settings, clock = self.settings, self.clock
        self.store = store = self.keeper.store
        self.journal = journal.Journal(store, lambda change: self.state.apply(change))
        self.assurance = Assurance(store, clock, settings.sync_flush_timeout)
        self.epochs = Epochs()
        self.topics = topics = Topics(settings, store, self.journal)
        self.groups = groups = Groups(settings, topics, self.journal)
        self.offsets = Offsets(store, self.journal)
        self.locks = Locks(self.journal, clock)
        self.clients = Clients(groups, clock)
        self.timers = timers = Timers(settings, store, topics, clock)
        self.transactions = Transactions(settings, store, topics, timers, self.clients, self.journal, clock)
        self.retries = Retries(store, topics, groups, timers, self.locks)
        self.resends = Resends(settings.broker_name, store, self.transactions, clock)
        self.hold_back = HoldBack(store, topics, groups, self.offsets, self.locks, self.clients, clock)
        self.growths = Growths(
            settings.broker_name, store, topics, self.offsets, self.hold_back, self.journal, clock
        )
        self.sending = Sending(
            settings, store, topics, groups, timers, self.transactions, self.retries, self.resends
        )
        self.sending.funnels = self.growths.funnels
        self.positions = Positions(store, topics, self.offsets, self.clients, self.journal, clock)
        self.pulls = Pulls(
            settings, store, topics, groups, self.offsets, self.positions, self.hold_back, clock
        )
        self.lookup = Lookup(store, topics, self.transactions)
        self.leases = leases = Leases(store, self.offsets, clock)
        self.lease_outcomes = outcomes = LeaseOutcomes(
            store, groups, leases, self.retries, self.journal, clock
        )
        self.pops = Pops(
            settings, store, topics, groups, self.offsets, self.pulls, leases, outcomes, self.journal, clock
        )
        self.pop_waits = PopWaits(self.pops, leases, clock, store.budget)
        self.request_modes = RequestModes(settings, topics, groups, self.journal)
        self.pop_retries = PopRetries(
            store,
            topics,
            groups,
            self.offsets,
            leases,
            timers,
            self.journal,
            clock,
            self._claim,
            self.keeper.identity,
        )
        self.progress = Progress(store, topics, groups, self.offsets, self.clients, self.pulls, leases)
        outcomes.on_freed = self.pop_waits.wake_group
        self.jobs = Jobs(store.budget)
        self.state: StateMachine = StateMachine(
            store=store,
            identity=self.keeper.identity,
            changes=self.journal,
            epochs=self.epochs,
            topics=self.topics,
            growths=self.growths,
            groups=self.groups,
            offsets=self.offsets,
            locks=self.locks,
            leases=self.leases,
            lease_outcomes=self.lease_outcomes,
            pop_waits=self.pop_waits,
            request_modes=self.request_modes,
            timers=self.timers,
            transactions=self.transactions,
        )
        store.on_visible = store.cache.on_loaded = self._wake

    def _plan_turns(self, workers: Workers) -> Turn:
        held = self.pulls.held
        turn = Turn(
            self.store, workers, self.assurance, self.jobs, held, self.pop_waits, self.clients, self.clock
        )
        turn.every(0, self.keeper.tick)
        turn.every(0, self.timers.fire_due, on_master_only=True)
        turn.every(0, self.transactions.check_due, on_master_only=True)
        turn.every(0, held.retry_blocked)
        turn.every(200, held.wake_expired)
        turn.every(0, self.pop_waits.wake_due)
        turn.every(100, self.pop_waits.end_expired)
        turn.every(5000, self.clients.expire_silent)
        turn.every(0, self.stats.tick)
        turn.every(0, self.offsets.release_dropped)
        turn.every(0, self.positions.notices.send_due)
        turn.every(1000, self.positions.settle)
        turn.every(500, self.offsets.save_some, on_master_only=True)
        turn.every(500, self.pops.save_skipped, on_master_only=True)
        turn.every(5000, self.locks.release_expired, on_master_only=True)
        turn.every(1000, self.pop_retries.carry_some, on_master_only=True)
        return turn

    def _wake(self, queue: Queue) -> None:
        self.pulls.held.wake(queue)
        self.pop_waits.wake(queue)

    def finish_turn(self) -> None:
        self.turn.finish()

    def tick(self) -> bool:
        return self.turn.tick()

    def save_progress(self) -> None:
        with contextlib.suppress(Refusal):  # The last snapshot has them too.
            self.offsets.save()

    def close(self) -> None:
        self.save_progress()
        self.keeper.close(lambda: departure.write_apache_config(self, self._claim))
