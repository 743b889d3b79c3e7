"""What `Store.read` is asked for, and what it returns."""

from typing import Final

from librt.strings import read_i32_be
from mypy_extensions import i64, mypyc_attr

from liftmq.kernel.matchers import Matcher


class Selector:
    """Chooses the records of a read. With no matcher it takes them all."""

    def __init__(self, matcher: Matcher | None = None, cost: int = 0) -> None:
        self.takes_all = matcher is None
        self.matcher = matcher or Matcher()
        self.cost = cost  # Its work for each byte, if that can be high. The read then watches the clock.


EVERY_RECORD: Final = Selector()


@mypyc_attr(acyclic=True)
class ReadResult:
    """The records that a read took, side by side in `data` as a pull's reply has them."""

    def __init__(self, data: bytes, count: int, next_offset: int, is_cold: bool) -> None:
        self.data = data
        self.count = count
        self.size = len(data)
        self.next_offset = next_offset  # After the last entry that was examined.
        self.is_cold = is_cold  # What follows is being loaded from the disk.

    @property
    def records(self) -> list[bytes]:
        data = self.data
        if self.count == 1:
            return [data]
        records: list[bytes] = []
        at: i64 = 0
        while at < len(data):
            end = at + i64(read_i32_be(data, at))
            records.append(data[at:end])
            at = end
        return records
