"""kill -9 under load, again and again on the same store.

LIFTMQ_KILL_ROUNDS sets the number of rounds, and LIFTMQ_KILL_SEED repeats a run's choices, though not its
timing. `pytest -s` prints the counts.
"""

import collections
import os
import random
import shutil
import subprocess
import threading
import time

import pytest

from harness.servers.processes import Liftmq, wait_until
from harness.wire.link import Link
from tests.faults.processes.kill_checker import Checker
from tests.faults.processes.kill_load import QUEUES, TOPICS, Ledger, load_until_killed

ROUNDS = int(os.environ.get("LIFTMQ_KILL_ROUNDS", "4"))
SEED = int(os.environ.get("LIFTMQ_KILL_SEED", random.randrange(1 << 32)))
# Bounds the disk that a run takes, and the time to read a store again at its end.
ROUNDS_PER_STORE = 10
MODES = ["ASYNC_FLUSH", "SYNC_FLUSH"]
SMALL = {
    "mappedFileSizeCommitLog": 128 * 1024,
    "mappedFileSizeConsumeQueue": 4000,
    "maxHashSlotNum": 1024,
    "maxIndexNum": 5000,
    "diskMinFreeBytes": 0,
    "syncFlushTimeout": 30_000,
}


class Trial:
    def __init__(self, folder, mode, chance):
        self.ledger = Ledger()
        self.server = Liftmq(folder, SMALL | {"flushDiskType": mode})
        self.checker = Checker(self.ledger)
        self._chance = chance

    def __enter__(self):
        self._start()
        with Link(self.server.broker_address) as link:
            for topic in TOPICS:
                link.create_topic(topic, QUEUES)
        return self

    def __exit__(self, kind, *exception):
        self.server.kill()
        if kind is None:  # A store that failed is kept as evidence.
            shutil.rmtree(self.server.data)

    def _start(self):
        # Either kills often fall within a checkpoint, or recovery has much to read.
        interval = self._chance.choice([10, 100, 60_000])
        self.server.settings |= dict.fromkeys(
            ["flushIntervalConsumeQueue", "flushConsumeQueueThoroughInterval"], interval
        )
        self.server.start()

    def kill_under_load(self):
        counts = self.ledger.counts
        enough = counts.total() + self._chance.randrange(200, 3000)
        # From another thread, so that the moment owes nothing to the rhythm of the load.
        killer = threading.Timer(self._chance.uniform(0, 0.02), self.server.kill)

        def under_way():
            if counts.total() >= enough and killer.ident is None:
                killer.start()

        senders = [(counts["kills under load"], connection) for connection in range(3)]
        load_until_killed(self.server.broker_address, self.ledger, self._chance, senders, under_way)
        assert killer.ident is not None, f"the broker hung up by itself:\n{self.server.output}"
        killer.join()
        counts["kills under load"] += 1

    def kill_during_recovery(self):
        # Recovery begins by writing this file anew.
        abort = self.server.data / "abort"
        before = abort.stat().st_mtime_ns
        with subprocess.Popen(
            self.server.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            try:
                wait_until(lambda: abort.stat().st_mtime_ns != before, interval_s=0.0005)
                time.sleep(self._chance.uniform(0, 0.15) ** 2)
            finally:
                process.kill()
            was_serving = b"boot success" in process.stdout.read()
        self.ledger.counts["kills just after recovery" if was_serving else "kills during recovery"] += 1

    def restart_and_check(self):
        self._start()
        with Link(self.server.broker_address) as link:
            self.checker.after_restart(link)

    def finish(self):
        with Link(self.server.broker_address) as link:
            self.checker.at_the_end(link)
        assert self.server.stop() == 0
        for alarm in ("ERROR", "CRITICAL", "Traceback", "left unused"):
            assert alarm not in self.server.output, self.server.output
        self.ledger.counts["torn tails cut"] += self.server.output.count("set aside")


@pytest.mark.parametrize("mode", MODES)
def test_nothing_acknowledged_is_lost_repeated_or_reordered(tmp_path, mode):
    print(f"LIFTMQ_KILL_SEED={SEED}")
    chance = random.Random(f"{SEED} {mode}")
    rounds = range(MODES.index(mode), max(ROUNDS, 2), 2)
    counts = collections.Counter()
    for first in range(0, len(rounds), ROUNDS_PER_STORE):
        with Trial(tmp_path / str(first), mode, chance) as trial:
            for number in range(first, min(first + ROUNDS_PER_STORE, len(rounds))):
                trial.kill_under_load()
                if number % 3 == 1:
                    trial.kill_during_recovery()
                trial.restart_and_check()
            trial.finish()
        counts += trial.ledger.counts
    print(mode, dict(sorted(counts.items())))
    assert all(
        counts[kind] for kind in ("single sends", "batched messages", "timers", "commits", "rollbacks")
    )


def test_the_checker_notices_a_lost_end_of_the_log(tmp_path):
    with Trial(tmp_path, "ASYNC_FLUSH", random.Random(SEED)) as trial:
        trial.kill_under_load()
        # With these, the broker itself would notice.
        shutil.rmtree(trial.server.data / "liftmq/snapshots")
        (trial.server.data / "liftmq/synced").unlink(missing_ok=True)
        first, *later = sorted((trial.server.data / "commitlog").iterdir())
        os.truncate(first, 16 * 1024)
        for segment in later:
            segment.unlink()

        with pytest.raises(AssertionError, match=r"lost, such as|to the outcome of"):
            trial.restart_and_check()
