"""The web console's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from liftmq.config.kinds import BOOLEAN, CREDENTIAL, HOST, HOSTS, OPTIONAL_PATH, PORT
from liftmq.config.network import is_loopback
from liftmq.config.settings import LOOPBACK, Key

DEFAULT_PORT = 8080


@dataclass(frozen=True, kw_only=True)
class ConsoleSettings:
    """The keys of `liftmq console`, which `liftmq serve` takes too."""

    enable: Annotated[bool, Key("consoleEnable", BOOLEAN)] = True
    port: Annotated[int, Key("consolePort", PORT)] = DEFAULT_PORT
    bind_address: Annotated[str, Key("consoleBindAddress", HOST)] = LOOPBACK
    hosts: Annotated[tuple[str, ...], Key("consoleHosts", HOSTS)] = ()
    password: Annotated[str, Key("consolePassword", CREDENTIAL, secret=True)] = field(default="", repr=False)
    cert_file: Annotated[Path | None, Key("consoleCertFile", OPTIONAL_PATH)] = None
    key_file: Annotated[Path | None, Key("consoleKeyFile", OPTIONAL_PATH)] = None
    port_is_given: bool = False  # If not, any free port will do when the default is taken.

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach it, directly or through a reverse proxy."""
        return not all(map(is_loopback, (self.bind_address, *self.hosts)))
