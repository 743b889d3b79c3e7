"""Which master wrote which stretch of the log. One epoch has one writer, so two logs agree within it."""

from liftmq.broker.core.journal import EpochBegan

MAX_EPOCHS = 10_000

# Each epoch with the log offset at which it began. Epoch 0 is all that was written without failover.
History = list[tuple[int, int]]


class Epochs:
    """Where in the log each epoch began. It is journalled, so a slave learns it by replay.

    An epoch is *doubtful* if its master may have lacked acknowledged messages: it was forced, or had lost the
    end of its log. No replica truncates its own log on the word of such a master.
    """

    def __init__(self) -> None:
        self._began = {0: EpochBegan(0, 0)}

    @property
    def current(self) -> int:
        return max(self._began)

    @property
    def current_start(self) -> int:
        return self._began[self.current].at

    def history(self) -> History:
        return sorted((each.epoch, each.at) for each in self._began.values())

    def doubtful(self) -> set[int]:
        return {each.epoch for each in self._began.values() if each.is_doubtful}

    def apply(self, change: EpochBegan) -> None:
        self._began[change.epoch] = change
        if len(self._began) > MAX_EPOCHS:
            del self._began[min(self._began)]

    def state_of(self, epoch: int) -> EpochBegan | None:
        return self._began.get(epoch)

    def state(self) -> list[EpochBegan]:
        return [each for each in self._began.values() if each.epoch > 0]


def common_end(ours: History, our_end: int, theirs: History, their_end: int) -> int:
    """How far two logs of one store agree: to the earlier end of the last epoch that both know."""
    our_ends, their_ends = _ends(ours, our_end), _ends(theirs, their_end)
    shared = max(our_ends.keys() & their_ends.keys(), default=None)
    return 0 if shared is None else min(our_ends[shared], their_ends[shared])


def _ends(history: History, log_end: int) -> dict[tuple[int, int], int]:
    return dict(zip(history, [*(at for _, at in history[1:]), log_end], strict=True))
