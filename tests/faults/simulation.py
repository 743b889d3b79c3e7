"""The real broker, store and front on a simulated disk and clock. A seed decides everything.

`python -m tests.faults.simulation COUNT [FIRST]` runs many seeds and prints what they went through.
"""

import logging
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

from liftmq.errors import StartError
from liftmq.protocol.bodies import TopicConfig
from liftmq.protocol.codes import Request, SysFlag
from liftmq.protocol.command import Command
from liftmq.protocol.errors import Refusal
from liftmq.protocol.proxying import KNOWN_QUEUES
from liftmq.protocol.record import Record, decode_records
from liftmq.store.workers import Workers
from tests.faults.disk import Crash, SimulatedDisk, SlowWorker
from tests.faults.history import Expected, History, require
from tests.faults.simulated_leases import SimulatedLeases
from tests.support.rig import EVERY_HOUR, HOUR, Rig, batch_request, end_request, send_request

TOPICS = ("orders", "payments")
RETRY_TOPIC = "%RETRY%readers"
QUEUES = 2
RETENTION = 2 * HOUR
LONGEST_DELAY = 9 * HOUR


class Simulation:
    def __init__(self, seed, skips_sync=lambda path: False, flush=None):
        self.random = random = Random(seed)
        self.disk = SimulatedDisk(random, skips_sync)
        self.history = History()
        self.counts = Counter()
        self.rig = Rig(
            Path("/data/store"),
            self.disk,
            lambda: Workers(lambda name: SlowWorker(random)),
            started=False,
            flush_disk_type=flush or random.choice(["SYNC_FLUSH", "ASYNC_FLUSH"]),
            mapped_file_size_commit_log=random.choice([4096, 6000, 16_384]),
            mapped_file_size_consume_queue=100,
            max_hash_slot_num=8,
            max_index_num=40,
            flush_consume_queue_least_pages=random.choice([0, 2]),
            flush_commit_log_least_pages=random.choice([0, 4]),
            file_reserved_time=RETENTION // HOUR,
            delete_when=EVERY_HOUR,
            clean_resource_interval=1000,
            disk_min_free_bytes=random.choice([0, 1]),
            transaction_check_max=10**6,
        )
        self.run_length = random.choice([3, 1000])
        self.waiting = {}  # Attempts by opaque, until they are answered.
        self.next_offsets = {}
        self.readable = set()
        self.number = 0
        self.expired_before = 0  # The furthest that the log's start has been.
        self.leases = SimulatedLeases(self)

    def run(self, steps=150):
        actions, weights = zip(
            *{
                self.send: 22,
                self.send_batch: 4,
                self.send_timer: 8,
                self.recall: 3,
                self.prepare: 7,
                self.end_transaction: 8,
                self.send_back: 4,
                self.commit_offset: 5,
                self.leases.receive: 12,
                self.leases.settle: 14,
                self.create_topic: 4,
                self.delete_topic: 0.7,
                self.turn: 16,
                self.tick: 14,
                self.jump: 3,
                self.arm_fault: 5,
                self.stop: 0.7,
            }.items(),
            strict=True,
        )
        self.recover(after_power_cut=False)
        for action in self.random.choices(actions, weights, k=steps):
            try:
                action()
            except Crash:
                self.recover(self.random.random() < 0.7)
        self.finish()
        return self.counts

    def finish(self):
        self.disk.is_full, self.disk.fail_next = False, None
        self.recover(after_power_cut=True, calmly=True)
        self.leases.finish(TOPICS)
        for _ in range(3):
            self.rig.clock.advance(LONGEST_DELAY // 2)
            self.heartbeat()
            self.rig.advance(ticks=2)
            for check in self.rig.client.requests(Request.CHECK_TRANSACTION_STATE):
                record = Record(check.body)
                self.settle_half(self.history.messages[record.topic, record.body], check, SysFlag.COMMIT)
            self.quiesce()
            self.poll()
        self.check(is_final=True)

    # Faults and recovery.

    def arm_fault(self):
        kind = self.random.choice(
            ["crash"] * 5 + ["write", "sync", "sync folder", "create", "remove", "full", "room"]
        )
        if kind == "crash":
            self.disk.crash_in = self.random.choice([0, 1, 2, self.random.randrange(60)])
        elif kind in ("full", "room"):
            self.disk.is_full = kind == "full"
        else:
            self.disk.fail_next = kind
        self.counts[f"faults: {kind}"] += kind not in ("crash", "room")

    def stop(self):
        self.turn()
        broker = self.rig.broker
        broker.close()
        self.counts["clean stops"] += 1
        self.recover(self.random.random() < 0.5)

    def recover(self, after_power_cut, calmly=False):
        rig, random = self.rig, self.random
        if rig.broker is not None:
            self.collect_replies()
            if after_power_cut and rig.settings.flush_disk_type == "ASYNC_FLUSH":
                self.history.forget_unsynced(rig.store.log.flushed)
            synced_end = rig.store.log.flushed
            self.expired_before = max(self.expired_before, rig.store.log.start)
            rig.kill()
        else:
            synced_end = 0
        while rig.broker is None:
            self.disk.revive(after_power_cut)
            self.counts["power cuts" if after_power_cut else "kills"] += 1
            if not calmly and random.random() < 0.25:
                self.disk.crash_in = random.randrange(40)
            try:
                rig.start()
            except Crash:
                self.counts["crashes during recovery"] += 1
                after_power_cut = random.random() < 0.7
                if after_power_cut and rig.settings.flush_disk_type == "ASYNC_FLUSH":
                    self.history.forget_unsynced(synced_end)
            except StartError as error:
                require(
                    "Errno" in str(error) or "disk is full" in str(error), "the store does not open:", error
                )
                self.disk.is_full = after_power_cut = False
        self.disk.crash_in = None
        rig.store.schedule.run_length = self.run_length
        self.history.end_of_run()
        self.waiting.clear()
        self.check(is_final=False)

    # Looking at the broker.

    def life_of(self, name):
        topic = self.rig.broker.topics.find(name)
        return None if topic is None or name == RETRY_TOPIC else topic.config.attributes[KNOWN_QUEUES][5:]

    def poll(self):
        broker = self.rig.broker
        self.leases.poll_dead_letters()
        for name in filter(broker.topics.find, (*TOPICS, RETRY_TOPIC)):
            life = self.life_of(name)
            for queue in broker.topics.get(name).queues():
                offset = max(self.next_offsets.get(queue, 0), queue.first)
                while offset < queue.visible:
                    found = self.rig.store.read(queue, offset, 100, 2**20)
                    require(
                        len(found.records) == found.next_offset - offset,
                        queue.name,
                        "has a gap after",
                        offset,
                    )
                    for record in decode_records(b"".join(found.records)):
                        self.history.saw(life, record)
                        self.readable.add((name, life, queue.queue_id, record.queue_offset))
                    offset = found.next_offset
                self.next_offsets[queue] = offset

    def check(self, is_final):
        broker, history = self.rig.broker, self.history
        lives = {name: self.life_of(name) for name in (*TOPICS, RETRY_TOPIC)}
        for name in TOPICS:
            history.check_value(name, lives[name])
            for queue_id in range(QUEUES):
                cursor = broker.offsets.find("readers", name, queue_id)
                history.check_value((name, lives[name], queue_id), cursor.committed if cursor else None)
        self.next_offsets.clear()
        self.readable.clear()
        self.poll()
        history.check_messages(lives, self.readable, self.rig.clock.now() - RETENTION, is_final)
        for place in self.random.sample(sorted(self.readable), min(len(self.readable), 5)):
            record = history.seen[place]
            found = [
                Record(each).log_offset for each in self.rig.store.search(record.topic, key_of(record.body))
            ]
            require(found == [record.log_offset], place, "is not found by its key")

    # What clients do.

    def post(self, attempt, request):
        """Last in each action, since the broker may crash in it."""
        self.waiting[self.rig.client.post(request)] = attempt
        attempt.log_end = self.rig.store.log.end

    def collect_replies(self):
        for opaque in list(self.waiting):
            if (reply := self.rig.client.reply_to(opaque)) is not None:
                attempt = self.waiting.pop(opaque)
                attempt.answer(reply)
                self.counts["acknowledged" if attempt.is_promised else "refused or unknown"] += 1
                self.leases.answered(attempt)

    def turn(self):
        self.rig.settle()
        self.collect_replies()

    def tick(self):
        self.rig.advance(self.random.choice([20, 600, 1100, 11_000, 61_000]), self.random.randrange(1, 5))
        self.collect_replies()
        if self.random.random() < 0.3:
            self.poll()

    def quiesce(self):
        self.rig.broker.keeper.sync()
        self.turn()

    def jump(self):
        """The checker has to see a message before it can expire."""
        self.quiesce()
        if not self.rig.store.failure():
            self.poll()
            start = self.rig.store.log.start
            self.rig.clock.advance(self.random.choice([HOUR, 3 * HOUR]))
            self.heartbeat()
            self.rig.advance(ticks=12)
            self.counts["segments expired"] += (
                self.rig.store.log.start - start
            ) // self.rig.store.log.segment_size

    def heartbeat(self):
        self.rig.client.heartbeat("producer", producer="producers")

    def new_body(self):
        self.number += 1
        return b"%d:" % self.number + self.random.choice([b"x", b"\0"]) * self.random.choice(
            [0, 30, 300, 1200]
        )

    def pick_topic(self):
        name = self.random.choice(TOPICS)
        if self.life_of(name) is None:
            self.create_topic(name)
        return name

    def send(self, properties=None, **facts):
        topic, body = self.pick_topic(), self.new_body()
        properties = {"KEYS": key_of(body), "UNIQ_KEY": "ID" + key_of(body)} | (properties or {})
        properties["__SHARDINGKEY"] = self.random.choice("ab")
        attempt = self.history.note()
        self.expect(topic, body, attempt, **facts)
        self.post(attempt, send_request(topic, body, self.random.randrange(QUEUES), properties, c=""))

    def expect(self, topic, body, attempt, **facts):
        self.history.messages[topic, body] = Expected(
            body, topic, self.life_of(topic), attempt, self.rig.clock.now(), **facts
        )

    def send_batch(self):
        topic, bodies = self.pick_topic(), [self.new_body() for _ in range(2)]
        request = batch_request(topic, [(body, {"KEYS": key_of(body)}) for body in bodies])
        request.fields["c"] = ""
        attempt = self.history.note()
        for index, body in enumerate(bodies):
            self.expect(topic, body, attempt, index=index)
        self.post(attempt, request)

    def send_timer(self):
        due = self.rig.clock.now() + self.random.choice([500, 30_000, 4 * HOUR, LONGEST_DELAY])
        self.send({"TIMER_DELIVER_MS": str(due)}, is_direct=False, due=due)

    def prepare(self):
        self.send({"TRAN_MSG": "true", "PGROUP": "producers"}, is_direct=False, needs_commit=True)

    def pick_message(self, wanted):
        answered = [
            each for each in self.history.messages.values() if each.sent.reply and each.sent.reply.code == 0
        ]
        choices = [each for each in answered if wanted(each)]
        return self.random.choice(choices) if choices else None

    def recall(self):
        if message := self.pick_message(lambda each: "recallHandle" in each.sent.reply.fields):
            handle = message.sent.reply.fields["recallHandle"]
            attempt = self.history.note()
            message.cancels.append(attempt)
            self.post(
                attempt, Command(Request.RECALL_MESSAGE, {"topic": message.topic, "recallHandle": handle})
            )

    def end_transaction(self):
        if message := self.pick_message(lambda each: each.needs_commit):
            self.settle_half(
                message, message.sent.reply, self.random.choice([SysFlag.COMMIT, SysFlag.ROLLBACK])
            )

    def settle_half(self, message, prepared, outcome):
        attempt = self.history.note()
        (message.commits if outcome == SysFlag.COMMIT else message.cancels).append(attempt)
        self.post(attempt, end_request(prepared, outcome))

    def send_back(self):
        records = [
            record
            for record in self.history.seen.values()
            if record.topic != RETRY_TOPIC and (RETRY_TOPIC, record.body) not in self.history.messages
        ]
        if records:
            record = self.random.choice(records)
            fields = {"group": "readers", "offset": str(record.log_offset), "delayLevel": "0"}
            attempt = self.history.note()
            self.expect(RETRY_TOPIC, record.body, attempt, is_direct=False, due=self.rig.clock.now() + 10_000)
            self.post(attempt, Command(Request.CONSUMER_SEND_MSG_BACK, fields))

    def commit_offset(self):
        topic, queue_id = self.pick_topic(), self.random.randrange(QUEUES)
        found = self.rig.broker.topics.find(topic)
        offset = self.random.randint(0, found.queue(queue_id).visible if found else 0)
        fields = {
            "consumerGroup": "readers",
            "topic": topic,
            "queueId": str(queue_id),
            "commitOffset": str(offset),
        }
        attempt = self.history.note(offset)
        self.history.values[topic, self.life_of(topic), queue_id].append(attempt)
        self.post(attempt, Command(Request.UPDATE_CONSUMER_OFFSET, fields))

    def create_topic(self, name=None):
        name = name or self.random.choice(TOPICS)
        if self.life_of(name) is None:
            self.number += 1
            config = TopicConfig(name, QUEUES, QUEUES, attributes={KNOWN_QUEUES: f"life:{self.number}"})
            self.change_topic(name, str(self.number), lambda: self.rig.broker.topics.update(config))

    def delete_topic(self):
        name = self.random.choice(TOPICS)
        self.change_topic(name, None, lambda: self.rig.broker.topics.delete(name))

    def change_topic(self, name, life, change):
        """Its reply would wait for the name servers too, so this watches the store in its place."""
        attempt = self.history.note(life)
        self.history.values[name].append(attempt)
        try:
            change()
        except Refusal:
            attempt.is_refused = True
            return
        attempt.log_end = self.rig.store.log.end
        if self.random.random() < 0.7:
            self.quiesce()
            attempt.is_promised = self.rig.store.stable >= attempt.log_end


def key_of(body):
    return body.partition(b":")[0].decode()


def run_seed(seed):
    logging.disable()
    try:
        return Simulation(seed).run()
    except Exception as error:
        return Counter({f"FAILED seed {seed}: {error!r}"[:400]: 1})


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    with ProcessPoolExecutor() as pool:
        totals = sum(pool.map(run_seed, range(first, first + count), chunksize=50), Counter())
    print(
        f"{count} seeds from {first}",
        *(f"{name}: {total}" for name, total in sorted(totals.items())),
        sep="\n",
    )
    sys.exit(any(name.startswith("FAILED") for name in totals))
