"""Asks producers what became of the transactions that they have left unresolved."""

from dataclasses import dataclass

from liftmq.broker.core.journal import HalfChecked, Journal
from liftmq.broker.deferred.half_messages import HalfMessage
from liftmq.broker.deferred.transactions import Transactions
from liftmq.broker.metadata.clients import Clients
from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.store.store import Store

_STEP_COUNT = 100
_RETRY_DELAY_MS = 100


@dataclass(frozen=True)
class CheckBacks:
    """Sends the check-backs that are due. The answers arrive as ordinary calls of `Transactions.end`.

    A check-back counts only if it was sent, and the count is journalled. A half message is abandoned after
    transactionCheckMax of them, but never just because its producers are offline.
    """

    settings: BrokerSettings
    store: Store
    transactions: Transactions
    clients: Clients
    journal: Journal
    clock: Clock

    def send_due(self) -> bool:
        """Send some of the check-backs that are due. True if more are."""
        transactions = self.transactions
        schedule, pending = transactions.schedule, transactions.pending
        has_more = transactions.review()
        now_ms = self.clock.now_ms()
        for log_offset in schedule.take_askable(self.clients.producers):
            has_more = True
            if (half := pending.get(log_offset)) is not None:
                half.next_check_ms = min(half.next_check_ms, now_ms)
                schedule.add(half)
        for _ in range(_STEP_COUNT):
            if (overdue := schedule.take_past_deadline(self.clock.monotonic_ms())) is not None:
                if (half := pending.get(overdue)) is not None and transactions.began_in_future(half, now_ms):
                    half.next_check_ms = now_ms
                    schedule.add(half)
                continue
            first = schedule.first_due(now_ms)
            if first is None:
                return has_more
            half, is_unaskable = pending.get(first), False
            if half is not None and half.next_check_ms <= now_ms:
                has_checks_left = half.checks < self.settings.transaction_check_max
                is_unaskable = has_checks_left and half.group not in self.clients.producers
                if not is_unaskable:
                    self._check(half, now_ms)
            schedule.remove_first()  # Only now, so that a refusal above leaves it in the schedule.
            if half is not None and half.log_offset in pending:
                (schedule.await_producer if is_unaskable else schedule.add)(half)
            if self.store.budget.is_spent():
                break
        return True

    def _check(self, half: HalfMessage, now_ms: int) -> None:
        self.store.admit(0)  # While a commit would be refused, asking would waste a check-back.
        loaded = self.transactions.load(half)
        if loaded is None:
            return
        record, parsed = loaded
        if half.checks >= self.settings.transaction_check_max:
            self.transactions.abandon(half, record, parsed)
            return
        peers = self.clients.producers_for(half.group, parsed.real_topic)
        if not peers:
            half.next_check_ms = now_ms + self.settings.transaction_check_interval
            return
        parsed.properties[Property.CHECK_TIMES] = str(half.checks + 1)
        encoded = parsed.shown_as_sent(record, self.store.writer)
        peer = peers[(half.queue_offset + half.checks) % len(peers)]
        # Above the high watermark, a power cut could still give its log offset to another message.
        if half.log_offset < self.store.high_watermark and peer.check_back(Record(encoded), encoded):
            self.journal.record(HalfChecked(half.log_offset, half.checks + 1))
        else:
            half.next_check_ms = now_ms + _RETRY_DELAY_MS
