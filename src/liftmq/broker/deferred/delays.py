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
    """For a record that is stored already, and so cannot be refused: 0 unless it is an integer."""
    value = properties.get(name)
    return 0 if value is None or _INTEGER.fullmatch(value) is None else int(value)


def _is_retry(parked: dict[str, str]) -> bool:
    return parked[Property.REAL_TOPIC].startswith((RETRY_PREFIX, DLQ_PREFIX))


class Delays:
    def __init__(self, settings: BrokerSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock

    def _of_level(self, level: int) -> int:
        delays = self._settings.message_delay_level
        return delays[min(level, len(delays)) - 1]

    def level_due_ms(self, level: int) -> int:
        return self._after(self._of_level(level))

    def _after(self, millis: int) -> int:
        return self._clock.now_ms() + millis + 1  # The clock rounds down, and a timer is never early.

    def requested_due_ms(self, properties: dict[str, str]) -> int | None:
        """When the sender wants the message delivered, if that is later than now."""
        level = integer_property(properties, Property.DELAY_LEVEL)
        if level is not None and level > 0:
            return self.level_due_ms(level)
        delay = None
        if Property.DUE not in properties:  # Else it is a delivered message sent on, whose delay is spent.
            seconds = integer_property(properties, Property.DELAY_SECONDS)
            delay = integer_property(properties, Property.DELAY_MILLIS) if seconds is None else seconds * 1000
        if delay is not None:
            due = self._after(delay)
        else:
            moment = integer_property(properties, Property.DELIVER_AT)
            due = moment or integer_property(properties, Property.ONS_DELIVER_AT) or 0
            delay = due - self._clock.now_ms()
        limit = self._settings.timer_max_delay_sec
        if delay > limit * 1000:
            raise Refusal(
                Status.MESSAGE_ILLEGAL,
                f"a delay of {-(-delay // 1000)} s is over the limit of {limit} s (timerMaxDelaySec)",
                Reason.DELAY_TOO_LONG,
            )
        return due if delay > 0 else None

    def note_start(self, properties: dict[str, str], last_store_time: int) -> None:
        """A retry's delay begins at its stamp, but after a short step back the stamps stay ahead."""
        properties.pop(Property.PARKED_AT, None)
        if _is_retry(properties) and last_store_time > (now := self._clock.now_ms()):
            properties[Property.PARKED_AT] = str(now)

    def start_of(self, properties: dict[str, str], store_time_ms: int) -> int:
        """When a parked timer's delay began. 0 if its sender named a time, which stands."""
        due, level = int(properties[Property.DUE]), stored_integer(properties, Property.DELAY_LEVEL)
        is_retry = _is_retry(properties)
        if level > 0 and Property.TRANSACTION_ID in properties and not is_retry:
            return due - self._of_level(level)  # It began with the half message, perhaps on another calendar.
        if level > 0 or is_retry:  # The level may be left from an earlier retry, or have been shortened.
            parked_at = stored_integer(properties, Property.PARKED_AT) or store_time_ms
            return min(due - self._of_level(level) if level > 0 else due, parked_at)
        if due == (
            stored_integer(properties, Property.DELIVER_AT)
            or stored_integer(properties, Property.ONS_DELIVER_AT)
        ):
            return 0
        seconds = stored_integer(properties, Property.DELAY_SECONDS)
        delay = seconds * 1000 or stored_integer(properties, Property.DELAY_MILLIS)
        return max(due - delay - 1, 0) if delay > 0 else 0
