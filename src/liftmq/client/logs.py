"""The SDK's logger. Its name is public: applications configure it."""

import logging
from typing import Final

log = logging.getLogger("liftmq.client")

# For a record's `extra`. A handler that sums `troubles` knows, without reading the text, whether any failure
# is still unresolved. `liftmq consume` takes its exit status from that.
TROUBLE_BEGINS: Final = {"troubles": 1}
TROUBLE_ENDS: Final = {"troubles": -1}
