"""What a workload is, and what measuring one gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Settings = Mapping[str, object]


class BenchError(Exception):
    """The run cannot go on, or its figures would not be true."""


@dataclass(frozen=True)
class Server:
    """A running broker under measurement, and how to reach it."""

    name: str
    broker_port: int
    namesrv_address: str | None = None
    pids: tuple[int, ...] = ()
    ready_seconds: float | None = None
    idle_anonymous_bytes: int | None = None
    grpc_port: int | None = None
    protocol: str = "remoting"  # or "kafka" or "nats"
    groups_sends: bool = False  # Single sends that are in flight together travel as batches.
    workers: tuple[tuple[str, int], ...] = ()  # with `brokerWorkers`: each one's broker name and port
    python: str | None = None  # that runs it, if it is liftmq

    @property
    def brokers(self) -> dict[str, int]:
        """Ports by broker name."""
        return dict(self.workers) or {"broker-a": self.broker_port}


@dataclass(frozen=True)
class Outcome:
    """One run of a load, as its client saw it."""

    messages: int  # sent or received successfully
    seconds: float
    cpu_seconds: float  # the client's own
    failures: Mapping[str, int] = field(default_factory=dict)  # requests by response code
    acknowledged: tuple[int, ...] = ()  # sends by queue id, to check against the queues' offsets
    jit_share: float = 0  # the part of its CPU time that a JVM client spent compiling
    # Microseconds by percentile, for a load on a schedule: from when a message was due until it was
    # delivered, and until it was sent.
    latency: Mapping[str, float] = field(default_factory=dict)
    send_delay: Mapping[str, float] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.messages / self.seconds


class Load:
    """A client that keeps a server busy. The topic exists, with as many queues as its `queues` says."""

    def prepare(self, server: Server, topic: str) -> None:
        """Do once, unmeasured, whatever the runs need."""

    def stage(self, server: Server, topic: str, is_warm_up: bool) -> None:
        """Do before each run, unmeasured, whatever it needs."""

    def run(self, server: Server, topic: str, seconds: float) -> Outcome:
        raise NotImplementedError

    def check(self, server: Server, topic: str, outcomes: list[Outcome]) -> None:
        """After the last run, check what the queues' offsets do not show."""

    def ceiling(self, seconds: float) -> float | None:
        """The client's rate against a server that does no work, if that can be measured."""
        return None


@dataclass(frozen=True)
class Workload:
    """One row of the report: a load, and the servers' settings for it."""

    name: str
    title: str
    load: Load
    settings: Settings = field(default_factory=dict)  # broker.conf keys for both servers
    apache_settings: Settings = field(default_factory=dict)
    rivals: tuple[str, ...] = ()  # the other brokers that take part, by name
    goal: float | None = None  # liftmq's rate over Apache's, or over one worker's
    rival_goals: Mapping[str, float] = field(default_factory=dict)
    cluster_mode: bool = False  # The gRPC calls go to a proxy in a process of its own.
    most_rounds: int | None = None  # for a load whose rounds take long


@dataclass(frozen=True)
class Round:
    """One run of a load against one server."""

    outcome: Outcome
    server_cpu_seconds: float  # until the server fell quiet, so that deferred work counts
    jit_seconds: float  # the part of that which a JVM spent compiling
    anonymous_bytes: int
    fell_quiet: bool

    @property
    def jit_share(self) -> float:
        return self.jit_seconds / self.server_cpu_seconds if self.jit_seconds else 0


@dataclass
class Series:
    """One server's part in one workload."""

    server: Server
    warm_up: list[Round] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """A workload's rounds on each server."""

    name: str
    title: str
    apache_settings: Settings
    ceiling: float | None
    series: Mapping[str, Series]  # by server name
    settings: Settings = field(default_factory=dict)
    goals: Mapping[str, float] = field(default_factory=dict)  # by the name of the server to compare with
