"""A group's retry policy, in the form that each SDK can read. Push consumers work out their own delays."""

import math
import re
from typing import Any, Final

from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.extensions.pop import MAX_INVISIBLE_MS
from liftmq.proxy.codec import wire
from liftmq.proxy.codec.encoder import wire_time

_DEFAULT_MS: Final = [1000 * each for each in (1, 5, 10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200)]
_MAX_STEPS: Final = 64
# Up to this release, Node.js takes the seconds of a delay for milliseconds.
_LAST_NODE_WITH_UNIT_BUG: Final = [1, 0, 8]


def _exponential(attempts: int, first_ms: int, longest_ms: int, factor: int) -> wire.Backoff:
    delays = wire.ExponentialDelays(first=wire_time(first_ms), longest=wire_time(longest_ms), factor=factor)
    return wire.Backoff(attempts=attempts, exponential=delays)


SEND_BACKOFF: Final = _exponential(3, 10, 1000, 2)


def retry_backoff(config: GroupConfig, language: str, version: str) -> wire.Backoff:
    """Python reads only a list of whole seconds, and Node.js only an exponential policy in them."""
    attempts = min(max(config.retry_max_times, 0) + 1, 2**31 - 1)
    policy = config.group_retry_policy
    is_exponential = policy.get("type") == "EXPONENTIAL"
    if is_exponential:
        terms = _part(policy, "exponentialRetryPolicy")
        first_ms, longest_ms = _bounded(terms.get("initial"), 5000), _bounded(terms.get("max"), 7_200_000)
        factor = max(_bounded(terms.get("multiplier"), 2), 1)
        steps_ms = [min(first_ms * factor**step, longest_ms) for step in range(min(attempts, _MAX_STEPS))]
    else:
        listed = _part(policy, "customizedRetryPolicy").get("next")
        steps_ms = [_bounded(each, 1000) for each in listed] if isinstance(listed, list) else []
        steps_ms = steps_ms or _DEFAULT_MS
        used = steps_ms[: max(attempts - 1, 1)]
        first_ms, longest_ms = max(used[0], 1), max(*used, 1)
        factor = math.ceil((longest_ms / first_ms) ** (1 / max(len(used) - 1, 1)))
    if language == "NODE_JS":
        release = [int(each) for each in re.findall(r"[0-9]{1,9}", version)[:3]]
        scale = 1000 if release and release <= _LAST_NODE_WITH_UNIT_BUG else 1
        first_ms, longest_ms = _round_up_ms(first_ms), _round_up_ms(longest_ms)
        return _exponential(attempts, first_ms * scale, longest_ms * scale, factor)
    if is_exponential and language != "PYTHON":
        return _exponential(attempts, first_ms, longest_ms, factor)
    delays = [wire_time(_round_up_ms(step) if language == "PYTHON" else step) for step in steps_ms]
    return wire.Backoff(attempts=attempts, listed=wire.ListedDelays(delays=delays))


def _part(policy: dict[str, Any], name: str) -> dict[str, Any]:
    part = policy.get(name)
    return part if isinstance(part, dict) else {}


def _bounded(value: object, default: int) -> int:
    return min(value, MAX_INVISIBLE_MS) if isinstance(value, int) and value >= 0 else default


def _round_up_ms(delay_ms: int) -> int:
    """To whole seconds."""
    return math.ceil(delay_ms / 1000) * 1000
