"""The import, on a small store made here in Apache's formats. tests/interop has real ones."""

from random import Random

import pytest

from harness.inprocess.apache_store import ApacheStore
from harness.inprocess.rig import DAY
from liftmq.protocol.codes import Request, SysFlag
from tests.faults.disk import Crash, SimulatedDisk


@pytest.fixture
def apache(make_rig):
    def make(seed=0):
        store = ApacheStore(make_rig(disk=SimulatedDisk(Random(seed)), started=False))
        later = store.rig.clock.now_ms() + DAY
        store.files["config/consumerOffset.json"] = b""
        store.files["config/consumerOffset.json.bak"] = b'{"offsetTable":{"orders@readers":{0:1}}}'
        store.add("orders", b"plain", KEYS="k")
        store.park("SCHEDULE_TOPIC_XXXX", b"level, delivered", DELAY=1)
        store.park("orders", b"level, delivered", DELAY=1)
        store.park("SCHEDULE_TOPIC_XXXX", b"level", DELAY=1)
        store.park("rmq_sys_wheel_timer", b"timer", TIMER_OUT_MS=later)
        store.park("rmq_sys_wheel_timer", b"recalled", TIMER_OUT_MS=later)
        store.park(
            "rmq_sys_wheel_timer", b"recalled", TIMER_OUT_MS=later, TIMER_DEL_UNIQKEY="orders+recalled"
        )
        store.park("RMQ_SYS_TRANS_HALF_TOPIC", b"rolled back", PGROUP="producers")
        store.park("RMQ_SYS_TRANS_HALF_TOPIC", b"half", PGROUP="producers")
        store.add("RMQ_SYS_TRANS_OP_HALF_TOPIC", b"0,")
        return store

    return make


def assert_moved_in(rig):
    assert rig.client.committed("orders") == 1
    assert rig.client.by_key("orders", "k") == [b"plain"]
    rig.client.heartbeat("p1", producer="producers")
    rig.advance(60_000)
    (check,) = rig.client.requests(Request.CHECK_TRANSACTION_STATE)
    rig.client.end_transaction(check, SysFlag.COMMIT)
    rig.advance(2 * DAY)
    assert rig.client.bodies("orders") == [b"plain", b"level, delivered", b"level", b"half", b"timer"]


def test_a_power_cut_at_any_step_of_an_import_loses_and_doubles_nothing(apache):
    for step in range(1000):
        store = apache(step)
        store.write()
        rig = store.rig
        rig.disk.crash_in = step
        try:
            rig.start()
            break
        except Crash:
            rig.disk.revive(after_power_cut=step % 3 > 0)
            rig.start()
            assert_moved_in(rig)
    rig.disk.crash_in = None
    assert 50 < step < 999
    assert_moved_in(rig)


def test_the_log_still_rebuilds_everything_afterwards(apache):
    store = apache()
    store.write()
    store.rig.start()
    store.rig.stop()
    for name in ("liftmq", "lock", "consumequeue", "index", "config"):
        store.rig.disk.remove(f"{store.root}/{name}")
    store.rig.start()
    assert_moved_in(store.rig)


def test_a_transaction_ends_by_the_receipt_from_apache(apache):
    store = apache()
    receipt = store.park("RMQ_SYS_TRANS_HALF_TOPIC", b"in flight", PGROUP="producers")
    store.write()
    store.rig.start()
    fields = {"producerGroup": "producers", "commitLogOffset": receipt, "commitOrRollback": SysFlag.COMMIT}
    replies = [
        store.rig.client.call(Request.END_TRANSACTION, tranStateTableOffset=n, **fields) for n in (1, 2, 2)
    ]
    assert [reply.code == 0 for reply in replies] == [False, True, False]
    assert store.rig.client.bodies("orders").count(b"in flight") == 1


def test_a_message_without_an_id_can_be_retried(apache):
    store = apache()
    store.write()
    store.rig.start()
    store.rig.client.send_back(store.rig.client.drain("orders")[0], level=-1)
    assert store.rig.client.bodies("%DLQ%readers") == [b"plain"]


def test_timers_that_were_kept_in_rocksdb_arrive_once(apache):
    store = apache()
    now = store.rig.clock.now_ms()
    store.park("rmq_sys_wheel_timer", b"fired", TIMER_OUT_MS=now)
    store.add("orders", b"fired", UNIQ_KEY="fired", TIMER_OUT_MS=now)
    store.park("rmq_sys_wheel_timer", b"rolled", TIMER_OUT_MS=now + DAY)
    store.park("rmq_sys_wheel_timer", b"rolled", TIMER_OUT_MS=now + DAY, TIMER_ROLL_LABEL="R")
    store.write()
    store.rig.start()
    store.rig.advance(2 * DAY)
    assert [store.rig.client.bodies("orders").count(each) for each in (b"fired", b"rolled")] == [1, 1]


def test_with_no_queue_files_a_damaged_record_is_not_taken_for_the_end(apache):
    store = apache()
    store.add("orders", b"to be damaged")
    store.add("orders", b"after")
    store.log, store.queues = store.log.replace(b"to be", b"to BE"), {}
    store.write()
    store.rig.start()
    assert store.rig.client.bodies("orders") == [b"plain", b"level, delivered", b"after"]
