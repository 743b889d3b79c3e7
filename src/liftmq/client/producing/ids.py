"""Message ids: 32 hexadecimal digits, distinct across threads, forks and machines."""

import os
import time
from collections.abc import Iterator
from typing import Final

_BLOCK_S: Final = 60
_HEX: Final = [f"{byte:02X}" for byte in range(256)]


class MessageIds:
    """Ids come in blocks of 65,536 that share 71 random bits. Any thread may draw one."""

    def __init__(self) -> None:
        self._block: tuple[str, Iterator[int], float] = ("", iter(()), 0.0)

    def renew(self) -> None:
        """A forked child must call this before it draws, or it would repeat its parent's ids."""
        self._block = ("", iter(()), 0.0)

    def next(self, now_s: float) -> str:
        """`now_s` is the monotonic time."""
        prefix, numbers, expiry_s = self._block
        number = next(numbers, -1)
        while number < 0 or now_s > expiry_s:
            prefix, numbers, expiry_s = _new_prefix(), iter(range(0x10000)), now_s + _BLOCK_S
            self._block = (prefix, numbers, expiry_s)
            number = next(numbers, -1)
        return prefix + _HEX[number >> 8] + _HEX[number & 0xFF]


def _new_prefix() -> str:
    """In the Java client's layout, because Apache's tools read a time from it to search by id."""
    random = bytearray(os.urandom(10))
    # Those tools first try an id as an address to dial. This one is on loopback, with no valid port.
    random[0] = 127
    random[4] |= 0x80
    now_s = time.time()
    year, month = time.localtime(now_s)[:2]
    into_month = int((now_s - time.mktime((year, month, 1, 0, 0, 0, 0, 0, -1))) * 1000)
    return (random + max(into_month, 0).to_bytes(4)).hex().upper()
