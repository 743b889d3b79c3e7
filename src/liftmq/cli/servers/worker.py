"""The program that a supervisor runs for each worker. Its arguments are a broker name and a descriptor."""

import sys

import uvloop

from liftmq.cli.servers.logs import start_logging
from liftmq.supervisor.worker import end_with_supervisor, work

if __name__ == "__main__":
    end_with_supervisor()
    start_logging(worker=sys.argv[1])
    sys.exit(0 if uvloop.run(work(int(sys.argv[2]))) else 1)
