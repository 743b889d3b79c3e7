"""The rule for handlers: returning acknowledges, and an exception retries."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Final

from liftmq.client.errors import UsageError
from liftmq.client.logs import log
from liftmq.client.messages import tracing
from liftmq.client.messages.message import Message

MAX_CONCURRENCY: Final = 4096
_NO_SPAN: Final = nullcontext()
_YIELDS: Final = "the handler is a generator, so calling it runs none of its code: take out the yield"
_NOT_AWAITED: Final = "the handler is asynchronous, and nothing here awaits it: use liftmq.aio.Consumer"
_AWAIT_MISSING: Final = "the handler returned a coroutine, which has not run: is an await missing?"


def check_handler(handler: object, *, awaits: bool) -> None:
    """Refuse a handler that would return, and so acknowledge, without having run."""
    if not callable(handler):
        raise UsageError(f"the handler must be a function, not {type(handler).__name__}")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise UsageError(_YIELDS)
    if not awaits and inspect.iscoroutinefunction(handler):
        raise UsageError(_NOT_AWAITED)


def check_outcome(outcome: object, *, awaits: bool) -> None:
    """As `check_handler`, for a handler inside a wrapper. Only what it returns shows its kind."""
    if inspect.isgenerator(outcome) or inspect.isasyncgen(outcome):
        raise UsageError(_YIELDS)
    if awaits and inspect.iscoroutine(outcome):
        raise UsageError(_AWAIT_MISSING)
    if not awaits and inspect.isawaitable(outcome):
        raise UsageError(_NOT_AWAITED)


def span(messages: list[Message]) -> AbstractContextManager[None]:
    """A batch has many senders, so only a lone message gets a span."""
    return messages[0].trace() if len(messages) == 1 and tracing.is_in_use() else _NO_SPAN


def settle(messages: list[Message], error: BaseException | None) -> None:
    """Settle whichever messages the handler did not settle itself."""
    if error is not None:
        log.error("the handler failed on message %r", messages[0].id, exc_info=error)
    for message in messages:
        try:
            if message._is_settled:
                continue
            if error is None:
                message.ack()
            else:
                message.retry()
        except UsageError as late:
            log.warning("%s", late)
