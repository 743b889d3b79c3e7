"""Serves a table of handlers. All that one turn of the loop reads is committed and answered together."""

import logging
from asyncio import Transport
from collections import deque
from collections.abc import Callable
from typing import Final

from liftmq.broker.core.ack_policy import AckPolicy
from liftmq.budget import TurnBudget
from liftmq.clock import Clock, Every
from liftmq.limited_log import PERIOD_MS, LimitedLog
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import MalformedError, Refusal, Unfinished
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import MAX_FRAME
from liftmq.protocol.remoting.pull_header import PullScanner
from liftmq.protocol.remoting.send_header import SendScanner
from liftmq.remoting.connection import (
    WRITE_HIGH_WATER,
    Connection,
    Dispatcher,
    Guard,
    Handler,
    Tls,
    WaitingCommand,
)

IDLE_LIMIT_MS: Final = 120_000
# Unfinished requests and unread replies, over all connections.
MAX_BUFFERED: Final = 256 * 1024 * 1024
_TRAFFIC_PER_COUNT: Final = MAX_BUFFERED // 8
_SWEPT_PER_TICK: Final = 2000
_MAX_UNSERVED_CODES: Final = 1000

log = logging.getLogger(__name__)


class Durability:
    """Tells a front when a reply may go. This one is for a server that keeps no log."""

    def __init__(self, ack_policy: AckPolicy | None = None) -> None:
        self.ack_policy = ack_policy

    def log_end(self) -> int:
        return 0

    def commit(self) -> int:
        """Returns how far the log is safe."""
        return 0


class StoreDurability(Durability):
    def __init__(self, ack_policy: AckPolicy, finish_turn: Callable[[], None]) -> None:
        super().__init__(ack_policy)
        self._ack_policy = ack_policy
        self._log = ack_policy.store.log
        self._finish_turn = finish_turn

    def log_end(self) -> int:
        return self._log.end

    def commit(self) -> int:
        self._finish_turn()
        return self._ack_policy.success_offset()


class Front(Dispatcher):
    def __init__(
        self,
        handlers: dict[int, Handler],
        clock: Clock,
        call_soon: Callable[[Callable[[], None]], object],
        on_close: Callable[[Connection], None],
        guard: Guard | None = None,
        tls: Tls | None = None,
        durability: Durability | None = None,
        max_frame: int = MAX_FRAME,
    ) -> None:
        self._durability = durability or Durability()
        ack_policy = self._durability.ack_policy
        budget = TurnBudget(clock) if ack_policy is None else ack_policy.store.budget
        super().__init__(clock, budget, max_frame, tls)
        budget.ask_for_turn = self.ask_for_turn
        self.connections: set[Connection] = set()
        self._handlers = handlers
        self._call_soon = call_soon
        self._on_close = on_close
        self._guard = guard
        if guard is None:  # A signature covers every field, so a guard needs them all.
            self.scanners = [SendScanner(), PullScanner()]
        self._scheduled: deque[Connection] = deque()  # They may have replies to write.
        self._waiting: dict[Connection, None] = {}  # For the log to become safe, or to be closed.
        self._progress = 0
        self._is_recheck_due = False
        self._deferred_quick: deque[Connection] = deque()
        self._deferred_slow: deque[Connection] = deque()
        self._is_turn_open = False
        self._needs_another_turn = False
        self._sweep = Every(200, clock.monotonic_ms())
        self._unswept: list[Connection] = []
        self._unserved_log = LimitedLog(log, clock)
        self._unserved_at: dict[int, int] = {}  # When each code that is not served was last logged.

    def dispatch(self, connection: Connection, request: Command) -> None:
        log_end = self._durability.log_end()
        try:
            if self._guard is not None:
                self._guard(connection, request)
            handler = self._handlers.get(request.code)
            if handler is None:
                self._log_unserved(connection, request.code)
                raise Refusal(Status.REQUEST_CODE_NOT_SUPPORTED, f"request type {request.code} not supported")
            reply = handler(connection, request)
        except Unfinished:
            connection.repeat_later(request)
            return
        except Exception as error:
            reply = request.refuse(as_refusal(error, request))
        if reply is None or request.is_one_way:
            return
        # Whatever a request has put in the log is as safe as a send by the time that it is answered.
        if self._durability.log_end() > log_end:
            connection.send_when_decided(WaitingCommand(self._durability.log_end(), reply))
        else:
            connection.send(reply)

    def _log_unserved(self, connection: Connection, code: int) -> None:
        now = self.clock.monotonic_ms()
        if now - self._unserved_at.get(code, now - PERIOD_MS) >= PERIOD_MS:
            if len(self._unserved_at) >= _MAX_UNSERVED_CODES:
                self._unserved_at.clear()
            self._unserved_at[code] = now
            self._unserved_log.warning(
                f"{connection.address} sent request {code}, which liftmq does not serve"
            )

    def defer(self, connection: Connection) -> None:
        (self._deferred_quick if connection.is_quick else self._deferred_slow).append(connection)
        self.open_turn()

    def schedule(self, connection: Connection) -> None:
        self._add_scheduled(connection)
        if not self._is_turn_open:
            self.open_turn()
        if self.traffic > _TRAFFIC_PER_COUNT:
            self._keep_memory_bounded()

    def _add_scheduled(self, connection: Connection) -> None:
        if not connection.is_scheduled:
            connection.is_scheduled = True
            self._scheduled.append(connection)

    def open_turn(self) -> None:
        if not self._is_turn_open:
            self._is_turn_open = True
            self._call_soon(self.finish_turn)

    def ask_for_turn(self) -> None:
        """Unlike `open_turn`, it also counts while a turn is being finished."""
        self._needs_another_turn = True
        self.open_turn()

    def finish_turn(self) -> None:
        """Commit the log, write the replies that this allows, and resume deferred requests around that."""
        self.is_short_of_memory = self._needs_another_turn = False
        try:
            self._resume(self._deferred_quick)
            success_offset = self._durability.commit()
        finally:
            self._is_turn_open = False
        self._write_replies(success_offset)
        self._resume(self._deferred_slow)
        self.budget.renew()
        if self._needs_another_turn or self._scheduled or self._deferred_quick or self._deferred_slow:
            self.open_turn()

    def _write_replies(self, success_offset: int) -> None:
        ack_policy = self._durability.ack_policy
        scheduled = self._scheduled
        progress = 0 if ack_policy is None else ack_policy.progress()
        if progress != self._progress or self._is_recheck_due:
            self._progress, self._is_recheck_due = progress, False
            for connection in self._waiting:
                self._add_scheduled(connection)
            self._waiting.clear()
        self.budget.renew()
        for _ in range(len(scheduled)):
            connection = scheduled.popleft()
            connection.is_scheduled = False
            if connection.finish_turn(success_offset, ack_policy) or self.is_short_of_memory:
                self._waiting[connection] = None
            if self.budget.is_spent():
                break

    def _resume(self, deferred: deque[Connection]) -> None:
        self.budget.renew()
        for _ in range(len(deferred)):
            if self.is_short_of_memory or self.budget.is_spent():
                break
            deferred.popleft().resume()

    def accept(self, transport: Transport) -> Connection:
        transport.set_write_buffer_limits(WRITE_HIGH_WATER)
        connection = Connection(self, transport)
        self.connections.add(connection)
        return connection

    def closed(self, connection: Connection) -> None:
        connection.closed = connection.is_ending = True
        self.connections.discard(connection)
        connection.expire_asked(0)
        self._on_close(connection)
        self.open_turn()

    def wind_down(self) -> None:
        for connection in list(self.connections):
            connection.wind_down()

    def close(self) -> None:
        """Answer what has been stored, then close every connection."""
        self._is_recheck_due = True
        self.finish_turn()
        while len(self._scheduled) > 0:
            self._write_replies(self._durability.commit())
        self._durability = Durability()
        for connection in list(self.connections):
            connection.close()

    def tick(self) -> None:
        now = self.clock.monotonic_ms()
        if len(self._unswept) == 0 and self._sweep.due(now):
            self._unswept = list(self.connections)
        for _ in range(min(len(self._unswept), _SWEPT_PER_TICK)):
            connection = self._unswept.pop()
            connection.expire_asked(now)
            connection.trim()
            if now - connection.last_active_ms > IDLE_LIMIT_MS:
                connection.close()
        if len(self._waiting) > 0:  # A wait also ends when its time is up.
            self._is_recheck_due = True
            self.open_turn()

    def _keep_memory_bounded(self) -> None:
        """Closes the connections that have been silent longest among those that hold much."""
        self.traffic = 0
        holders = [(each.buffered(), each) for each in self.connections if not each.closed]
        limit = max(MAX_BUFFERED, 2 * self.max_frame)
        excess = sum([size for size, _ in holders]) - limit
        if excess > 0:
            # However many they are, those that are spared hold at most an eighth of the limit.
            little = min(65_536, limit // (8 * len(holders)))
            for size, connection in sorted(
                holders, key=lambda holder: (holder[1].last_active_ms, -holder[0])
            ):
                if excess > 0 and size > little:
                    connection.drop(f"it has left {size} bytes unfinished or unread, and memory is short")
                    excess -= size
                    self.is_short_of_memory = self._is_recheck_due = True
                    self.open_turn()


def as_refusal(error: Exception, request: Command) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MalformedError):
        return Refusal(Status.INVALID_PARAMETER, str(error))
    log.error("request %d failed", request.code, exc_info=error)
    return Refusal(Status.SYSTEM_ERROR, f"the server failed on request {request.code}: see its log")
