"""Options that several commands take, so that each is spelt and explained once."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

ConfigFile = Annotated[
    Path | None, Parameter(name=["--config", "-c"], help="A file of settings, such as a broker.conf.")
]
Data = Annotated[Path | None, Parameter(name="--data", help="The folder to keep data in.")]
Assignments = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="KEY=VALUE. Overrides the file, and may be repeated.", show_default=False),
]
Namesrv = Annotated[
    str | None, Parameter(name=["--namesrv", "-n"], help="Name servers, as host:port;host:port.")
]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON, for scripts.", show_default=False)]
Yes = Annotated[bool, Parameter(name=["--yes", "-y"], help="Go ahead without asking.", show_default=False)]
System = Annotated[
    bool,
    Parameter(name="--system", help="Also those that the brokers keep for themselves.", show_default=False),
]
Broker = Annotated[str | None, Parameter(name="--broker", help="Only on the broker with this name.")]
Cluster = Annotated[str | None, Parameter(name="--cluster", help="Only on the brokers of this cluster.")]
Limit = Annotated[
    int,
    Parameter(name="--limit", help="Show at most this many.", validator=validators.Number(gte=1, lte=10_000)),
]
Duration = Annotated[str | None, Parameter(metavar="DURATION")]
Time = Annotated[str | None, Parameter(metavar="TIME")]

AT_LEAST_ONE = Parameter(validator=validators.Number(gte=1))
NOT_NEGATIVE = Parameter(validator=validators.Number(gte=0))
