"""The properties that ask for a later delivery: delay levels, 5.x timers and Aliyun's delivery time."""

import re
from typing import Final

from liftmq.clock import Clock
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Reason, Refusal, quoted
from liftmq.protocol.message.properties import Property
from liftmq.protocol.names import DLQ_PREFIX, RETRY_PREFIX

_INTEGER: Final = re.compile(r"[-+]?[0-9]{1,19}")


def integer_property(properties: dict[str, str], name: str) -> int | None:
    value = properties.get(name)
    if value is None:
        return None
    if _INTEGER.fullmatch(value) is None:
        raise Refusal(Status.MESSAGE_ILLEGAL, f"the property {name} must be an integer, not {quoted(value)}")
    return int(value)


def stored_integer(properties: dict[str, str], name: str) -> int:
    """For a stored record, which can no longer be refused: 0 unless the property is an integer."""
    value = properties.get(name)
    return 0 if value is None or _INTEGER.fullmatch(value) is None else int(value)


def _is_retry(properties: dict[str, str]) -> bool:
    return properties[Property.REAL_TOPIC].startswith((RETRY_PREFIX, DLQ_PREFIX))


class Delays:
    """Turns a message's delay properties into a due time, and finds when a timer's delay began."""

    def __init__(self, settings: BrokerSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock

    def _level_delay_ms(self, level: int) -> int:
        delays_ms = self._settings.message_delay_level
        return delays_ms[min(level, len(delays_ms)) - 1]

    def level_due_ms(self, level: int) -> int:
        return self._due_after_ms(self._level_delay_ms(level))

    def _due_after_ms(self, delay_ms: int) -> int:
        return self._clock.now_ms() + delay_ms + 1  # The clock rounds down, and no timer may be early.

    def requested_due_ms(self, properties: dict[str, str]) -> int | None:
        """When the sender wants the message delivered, if that is later than now."""
        level = integer_property(properties, Property.DELAY_LEVEL)
        if level is not None and level > 0:
            return self.level_due_ms(level)
        delay_ms = None
        # A message with DUE has been delivered before and is being sent on, so its delay is spent.
        if Property.DUE not in properties:
            delay_s = integer_property(properties, Property.DELAY_SECONDS)
            delay_ms = (
                integer_property(properties, Property.DELAY_MILLIS) if delay_s is None else delay_s * 1000
            )
        if delay_ms is not None:
            due_ms = self._due_after_ms(delay_ms)
        else:
            deliver_at_ms = integer_property(properties, Property.DELIVER_AT)
            due_ms = deliver_at_ms or integer_property(properties, Property.ONS_DELIVER_AT) or 0
            delay_ms = due_ms - self._clock.now_ms()
        limit_s = self._settings.timer_max_delay_sec
        if delay_ms > limit_s * 1000:
            raise Refusal(
                Status.MESSAGE_ILLEGAL,
                f"a delay of {-(-delay_ms // 1000)} s is over the limit of {limit_s} s (timerMaxDelaySec)",
                Reason.DELAY_TOO_LONG,
            )
        return due_ms if delay_ms > 0 else None

    def note_start(self, properties: dict[str, str], last_store_time_ms: int) -> None:
        """Record when a retry's delay begins, if its store time will not show that.

        Store times never go backwards, so they stay ahead of a calendar that was set back a little.
        """
        properties.pop(Property.DELAY_STARTED_AT, None)
        if _is_retry(properties) and last_store_time_ms > (now_ms := self._clock.now_ms()):
            properties[Property.DELAY_STARTED_AT] = str(now_ms)

    def start_ms(self, properties: dict[str, str], store_time_ms: int) -> int:
        """When a timer's delay began. 0 if its sender named a delivery time instead of a delay."""
        due_ms, level = int(properties[Property.DUE]), stored_integer(properties, Property.DELAY_LEVEL)
        is_retry = _is_retry(properties)
        if level > 0 and Property.TRANSACTION_ID in properties and not is_retry:
            # The delay began with the half message, and the calendar may have changed since.
            return due_ms - self._level_delay_ms(level)
        if level > 0 or is_retry:  # The level may be left from an earlier retry, or have been shortened.
            stored_ms = stored_integer(properties, Property.DELAY_STARTED_AT) or store_time_ms
            return min(due_ms - self._level_delay_ms(level) if level > 0 else due_ms, stored_ms)
        if due_ms == (
            stored_integer(properties, Property.DELIVER_AT)
            or stored_integer(properties, Property.ONS_DELIVER_AT)
        ):
            return 0
        delay_s = stored_integer(properties, Property.DELAY_SECONDS)
        delay_ms = delay_s * 1000 or stored_integer(properties, Property.DELAY_MILLIS)
        return max(due_ms - delay_ms - 1, 0) if delay_ms > 0 else 0
