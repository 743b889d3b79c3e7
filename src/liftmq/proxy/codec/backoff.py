"""A group's retry policy, in the form that each SDK can read. Push consumers work out their own delays."""

import math
import re
from typing import Any, Final

from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.extensions.pop import MAX_INVISIBLE_MS
from liftmq.proxy import wire
from liftmq.proxy.codec.encoder import set_time

_DEFAULT_STEPS: Final = [1000 * each for each in (1, 5, 10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200)]
_MAX_STEPS: Final = 64
# Up to this release, Node.js takes the seconds of a delay for milliseconds.
_LAST_NODE_IN_MILLIS: Final = [1, 0, 8]


def _growing(attempts: int, first: int, longest: int, factor: int) -> wire.Backoff:
    backoff = wire.Backoff(attempts=attempts)
    set_time(backoff.growth.first, first)
    set_time(backoff.growth.longest, longest)
    backoff.growth.factor = factor
    return backoff


SEND_BACKOFF: Final = _growing(3, 10, 1000, 2)


def retry_backoff(config: GroupConfig, language: str, version: str) -> wire.Backoff:
    """Python reads only a list of whole seconds, and Node.js only a growth of whole seconds."""
    attempts = min(max(config.retry_max_times, 0) + 1, 2**31 - 1)
    policy = config.group_retry_policy
    is_growth = policy.get("type") == "EXPONENTIAL"
    if is_growth:
        growth = _part(policy, "exponentialRetryPolicy")
        first, longest = _delay(growth.get("initial"), 5000), _delay(growth.get("max"), 7_200_000)
        factor = max(_delay(growth.get("multiplier"), 2), 1)
        steps = [min(first * factor**step, longest) for step in range(min(attempts, _MAX_STEPS))]
    else:
        listed = _part(policy, "customizedRetryPolicy").get("next")
        steps = [_delay(each, 1000) for each in listed] if isinstance(listed, list) else []
        steps = steps or _DEFAULT_STEPS
        used = steps[: max(attempts - 1, 1)]
        first, longest = max(used[0], 1), max(*used, 1)
        factor = math.ceil((longest / first) ** (1 / max(len(used) - 1, 1)))
    if language == "NODE_JS":
        release = [int(each) for each in re.findall(r"[0-9]{1,9}", version)[:3]]
        scale = 1000 if release and release <= _LAST_NODE_IN_MILLIS else 1
        return _growing(attempts, _whole_seconds(first) * scale, _whole_seconds(longest) * scale, factor)
    if is_growth and language != "PYTHON":
        return _growing(attempts, first, longest, factor)
    backoff = wire.Backoff(attempts=attempts)
    for step in steps:
        set_time(backoff.steps.delays.add(), _whole_seconds(step) if language == "PYTHON" else step)
    return backoff


def _part(policy: dict[str, Any], name: str) -> dict[str, Any]:
    part = policy.get(name)
    return part if isinstance(part, dict) else {}


def _delay(value: object, default: int) -> int:
    return min(value, MAX_INVISIBLE_MS) if isinstance(value, int) and value >= 0 else default


def _whole_seconds(delay: int) -> int:
    return math.ceil(delay / 1000) * 1000
