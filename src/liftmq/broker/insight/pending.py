"""Pages of pending timers and half messages, and an operator's cancelling or resolving of one."""

import bisect
import heapq
import logging
from collections.abc import Iterator
from typing import Final

from liftmq.broker.core.jobs import Job
from liftmq.broker.deferred.key_lookups import recent
from liftmq.broker.deferred.parsed_message import first_place
from liftmq.broker.deferred.timers import TIMER_TOPIC, log_offset_of
from liftmq.broker.insight.records import RecordReader, StoredCopy
from liftmq.protocol.codes import Status, SysFlag
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.insight import MessageSummary, Share
from liftmq.store.index.schedule import TimerSchedule

# How many a request looks at before it gives a cursor instead, when few of them are wanted.
MAX_EXAMINED: Final = 20_000

log = logging.getLogger(__name__)


def timer_keys(schedule: TimerSchedule, after: int) -> Iterator[tuple[int, bool] | None]:
    """Each timer's key in order, and whether it is recalled. None is a chance to pause."""
    sources = schedule.sorted_parts(after)
    heads: list[tuple[int, int]] = []
    for index, source in enumerate(sources):
        if (key := next(source, None)) is not None:
            heapq.heappush(heads, (key, index))
        yield None
    previous = -1
    while heads:
        key, index = heapq.heappop(heads)
        if (following := next(sources[index], None)) is not None:
            heapq.heappush(heads, (following, index))
        yield (key, previous == key - 1) if key & 1 and key != previous else None
        previous = key


def timers(records: RecordReader, topic: str | None, after: int, limit: int) -> Job[Share[MessageSummary]]:
    """Soonest first."""
    broker = records.broker
    share: Share[MessageSummary] = Share([], [], None)
    examined = 0
    for entry in timer_keys(records.store.schedule, after):
        if entry is not None:
            key, is_recalled = entry
            if len(share.items) >= limit or examined >= MAX_EXAMINED:
                share.next = str(after)
                break
            after, examined = key, examined + 1
            copy = None if is_recalled else records.at(log_offset_of(key))
            is_wanted = copy is not None and topic in (None, copy.topic, copy.destination)
            if copy and is_wanted and (yield from broker.timers.check_pending(copy.record)):
                share.items.append(records.summary(copy))
                share.cursors.append(str(key))
        yield
    return share


def half_messages(
    records: RecordReader, topic: str | None, after: int, limit: int
) -> Job[Share[MessageSummary]]:
    """Oldest first."""
    pending = records.broker.transactions.pending
    positions = list(pending)
    share: Share[MessageSummary] = Share([], [], None)
    for examined, position in enumerate(positions[bisect.bisect(positions, after) :]):
        if len(share.items) >= limit or examined >= MAX_EXAMINED:
            share.next = str(after)
            break
        after = position
        if position in pending and (copy := records.at(position)) and topic in (None, copy.topic):
            share.items.append(records.summary(copy))
            share.cursors.append(str(position))
        yield
    return share


def cancel(records: RecordReader, position: int, message_id: str) -> None:
    timers = records.broker.timers
    if position <= timers.rewritten_through:
        position = _latest_copy(records, position, message_id)
    copy = _named(records, position, message_id)
    if copy.record.topic != TIMER_TOPIC or not timers.is_pending(copy.record):
        raise Refusal(Status.ILLEGAL_OPERATION, "the message is not waiting: it has fired or been cancelled")
    timers.cancel(copy.destination, position, copy.due_ms)
    log.info("an operator cancelled the timer %s for the topic %s", quoted(copy.id), copy.destination)


def resolve(records: RecordReader, position: int, message_id: str, commit: bool) -> None:
    transactions = records.broker.transactions
    half = transactions.find(position)
    position = position if half is None else half.log_offset
    copy = _named(records, position, message_id)
    if half is None:
        raise Refusal(Status.ILLEGAL_OPERATION, "the message awaits no outcome: the first outcome stands")
    transactions.end(
        half.group, position, half.queue_offset, SysFlag.COMMIT if commit else SysFlag.ROLLBACK, ""
    )
    log.info("an operator %s the transaction %s", "committed" if commit else "rolled back", quoted(copy.id))


def _latest_copy(records: RecordReader, position: int, message_id: str) -> int:
    """Retention may have rewritten the timer since the page was made."""
    for copy in reversed(list(recent(records.store, TIMER_TOPIC, message_id))):
        first = first_place(copy)
        if copy.source == position or (first is not None and first.log_offset == position):
            position = copy.log_offset
    return position


def _named(records: RecordReader, position: int, message_id: str) -> StoredCopy:
    """After a power cut or a failover, a position that a page still shows may be another message's."""
    copy = records.get(position)
    if copy.id != message_id:
        raise Refusal(Status.QUERY_NOT_FOUND, f"the message at position {position} has another id")
    return copy
