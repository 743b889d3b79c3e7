"""The SDK's logger. Its name is public: applications configure it."""

import logging

log = logging.getLogger("liftmq.client")


# A handler that sums the `troubles` of the records knows whether any failure is still unresolved, without
# reading their text. `liftmq consume` takes its exit status from that.
def log_trouble(text: str, *arguments: object) -> None:
    log.warning(text, *arguments, extra={"troubles": 1}, stacklevel=2)


def log_recovery(text: str, *arguments: object) -> None:
    log.info(text, *arguments, extra={"troubles": -1}, stacklevel=2)
