"""A PostgreSQL cluster of the tests' own, on loopback, in a temporary folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from harness.servers.processes import LOOPBACK, free_port, wait_until


@contextlib.contextmanager
def postgres():
    """Gives the connection string."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "these tests need PostgreSQL's server programs (Debian: apt install postgresql)"
    programs = Path(found).resolve().parent
    with tempfile.TemporaryDirectory(prefix="liftmq-postgres-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        subprocess.run(
            [programs / "initdb", "-A", "trust", "-U", "test", "-N", "data"], check=True, **options
        )
        port = free_port()
        command = [programs / "postgres", "-D", "data", "-F", "-h", LOOPBACK, "-p", str(port), "-k", ""]
        address = f"host={LOOPBACK} port={port} user=test dbname=postgres"
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                wait_until(lambda: _answers(address), what="PostgreSQL")
                yield address
            finally:
                server.send_signal(signal.SIGINT)


def _answers(address):
    try:
        psycopg.connect(address).close()
    except psycopg.OperationalError:
        return False
    return True
