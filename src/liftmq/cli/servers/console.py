"""`liftmq console`."""

import contextlib
import dataclasses

from liftmq.cli.common.connection import DEFAULTS, Connection
from liftmq.cli.common.options import Assignments, ConfigFile
from liftmq.cli.servers.serve import Started, run_role
from liftmq.client.errors import UsageError
from liftmq.config.load import Sources, load_console
from liftmq.console.logins import Cluster
from liftmq.console.ports import open_console


def console(
    *, file: ConfigFile = None, assignments: Assignments = (), connection: Connection = DEFAULTS
) -> None:
    """Serve the web console, the JSON API and /metrics for a whole cluster, on loopback.

    --access-key is the account for whoever needs no login, or logs in with consolePassword.

    Example: liftmq console -n "10.0.0.1:9876;10.0.0.2:9876" --set consolePort=8080
    """
    if connection.namespace:
        raise UsageError("the console shows every namespace: leave out --namespace and LIFTMQ_NAMESPACE")
    loaded = load_console(Sources(file=file, assignments=assignments))
    # Nothing else runs here, so a port that is taken is better said than worked around.
    settings = dataclasses.replace(loaded.settings, port_is_given=True)
    reach = connection.settings
    cluster = Cluster(reach["address"], reach["credentials"], reach["tls"], reach["timeout"])

    async def start() -> Started:
        undo = contextlib.AsyncExitStack()
        return f"console={open_console(undo, settings, lambda: cluster)}", undo.aclose

    run_role(start, loaded.warnings, role=None)
