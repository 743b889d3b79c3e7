"""A user's program, written against the first release: `tour.py ADDRESS` uses each feature once.

It imports only the public SDK, and runs the commands of its own build. The broker needs `SETTINGS`.
"""

import json
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import liftmq
from liftmq import Admin, BatchEntry, Consumer, Producer, Sql

SETTINGS = {"messageDelayLevel": "1s", "transactionTimeOut": 500, "transactionCheckInterval": 500}
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def take(consumer, count=1, ack=True):
    messages = []
    for _ in range(count):
        message = consumer.receive(PATIENCE)
        assert message is not None, f"only {texts(messages)} came"
        messages.append(message)
        if ack:
            message.ack()
    return messages


def texts(messages):
    return [each.text for each in messages]


class Tour:
    """Each stop has a topic of one queue and a group, both under its own name."""

    def __init__(self, address, name, admin, producer):
        self.address, self.name, self.admin, self.producer = address, name, admin, producer

    def send(self, body, **options):
        return self.producer.send(self.name, body, **options)

    def consumer(self, **options):
        usual = {"group": self.name, "topics": self.name, "start": "earliest", "timeout": 20}
        return Consumer(self.address, **usual | options)

    def command(self, *words):
        line = [sys.executable, "-P", "-m", "liftmq", *words, "-n", self.address, "--request-timeout", "20s"]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, (words, done.stdout, done.stderr)
        return done.stdout

    def sending_and_finding(self):
        receipt = self.send("订单", tag="paid", keys="o-17", properties={"amount": "120"})
        self.producer.send_batch(self.name, [BatchEntry("second", tag="sent"), BatchEntry("third")])
        self.producer.submit(self.name, "x" * 10_000, tag="paid").result()
        with self.consumer() as consumer:
            assert texts(take(consumer, 4)) == ["订单", "second", "third", "x" * 10_000]
        for group, wanted, text in (("tag", "sent", "second"), ("sql", Sql("amount > 100"), "订单")):
            with self.consumer(group=f"{self.name}-{group}", topics={self.name: wanted}) as consumer:
                assert texts(take(consumer)) == [text]
        admin = self.admin
        assert admin.lag(self.name).lag == 0 and admin.topic_status(self.name).messages == 4
        assert admin.message(receipt.message_id, self.name).id == receipt.message_id
        assert [each.offset for each in admin.messages_by_key(self.name, "o-17")] == [0]
        (found,) = admin.search("o-17", self.name).items
        assert admin.timeline(found.broker, found.position).id == receipt.message_id
        assert len(admin.browse(self.name).items) == admin.topic_summary(self.name).messages == 4
        assert admin.group_summary(self.name).name == self.name
        assert self.name in [each.name for each in admin.topic_page().items]

    def resets(self):
        for mode, options in {"pull": {}, "orderly": {"orderly": True}, "lease": {"lease": 30}}.items():
            topic = group = f"{self.name}-{mode}"
            self.admin.create_topic(topic, 1)
            self.producer.send_batch(topic, ["one", "two"])
            with self.consumer(group=group, topics=topic, **options) as consumer:
                assert texts(take(consumer, 2)) == ["one", "two"]
                consumer.commit()
                self.admin.reset_offsets(group, topic, "earliest")
                assert texts(take(consumer, 2)) == ["one", "two"], mode
            self.admin.delete_group(group)
            self.admin.delete_topic(topic)
            assert topic not in self.admin.topics()

    def timers(self):
        self.producer.recall(self.send("recalled", delay=12))
        self.send("cancelled", delay=12)
        (timer,) = self.admin.timers(self.name).items
        self.admin.cancel_timer(timer.broker, timer.position, timer.id)
        assert self.admin.timers(self.name).items == []
        self.send("by level", delay_level=1)
        self.send("by delay", delay=0.1)
        with self.consumer() as consumer:
            assert sorted(texts(take(consumer, 2))) == ["by delay", "by level"]

    def transactions(self):
        asked = queue.SimpleQueue()

        def checker(message):
            asked.put(message.text)
            return message.text != "rolled back"

        with Producer(self.address, group=self.name, checker=checker, timeout=20) as producer:
            with producer.transaction(self.name, "rolled back") as transaction:
                transaction.rollback()
            with producer.transaction(self.name, "committed"):
                pass
            with producer.transaction(self.name, "checked") as transaction:
                transaction.leave_to_checker()
            with self.consumer() as consumer:
                assert texts(take(consumer, 2)) == ["committed", "checked"]
        assert not asked.empty()

    def retries(self, **options):
        self.send("poison")
        with self.consumer(max_retries=1, **options) as consumer:
            for retries in (0, 1):
                (message,) = take(consumer, ack=False)
                assert (message.text, message.retries) == ("poison", retries)
                message.retry(0.1)
            until(lambda: self.admin.dead_letter_count(self.name) == 1)
            assert [each.body for each in self.admin.dead_letters(self.name)] == [b"poison"]
            self.admin.redrive(self.name)
            assert texts(take(consumer)) == ["poison"]

    def retries_on_lease(self):
        self.retries(lease=30)

    def ordered_leases(self):
        for body in ("a1", "a2", "b1"):
            self.send(body, order_key=body[0])
        with self.consumer(lease=30, orderly=True) as consumer:
            (held,) = take(consumer, ack=False)
            assert texts([held, *take(consumer)]) == ["a1", "b1"]
            held.ack()
            assert texts(take(consumer)) == ["a2"]

    def growing(self):
        for key in range(8):
            self.send(f"{key} older", order_key=str(key))
        self.admin.grow_topic(self.name, 2, settle=0.2, wait=True)
        with Producer(self.address, timeout=20) as producer:
            receipts = [producer.send(self.name, f"{key} newer", order_key=str(key)) for key in range(8)]
        assert {each.queue.queue_id for each in receipts} == {0, 1}
        with self.consumer(orderly=True) as consumer:
            seen = texts(take(consumer, 16))
        assert all(seen.index(f"{key} older") < seen.index(f"{key} newer") for key in range(8)), seen

    def commands(self):
        name = f"{self.name}-own"
        self.command("topic", "create", name, "--queues", "2")
        self.command("send", name, "hello", "--key", "k")
        consume = ("consume", name, "-g", name, "--start", "earliest", "--count", "1", "--yes")
        assert "hello" in self.command(*consume)
        assert json.loads(self.command("group", "lag", name, "--json"))["lag"] == 0
        self.command("group", "reset", name, name, "--to", "earliest", "--yes")
        assert json.loads(self.command("group", "lag", name, "--json"))["lag"] == 1
        assert "hello" in self.command("message", "list", name, "--key", "k")
        assert "broker-a" in self.command("cluster")
        self.command("doctor", "--topic", name)
        self.command("topic", "delete", name, "--yes")
        assert name not in self.admin.topics()


FEATURES = (
    *("sending_and_finding", "resets", "timers", "transactions"),
    *("retries", "retries_on_lease", "ordered_leases", "growing"),
)


def run(address, stops=(*FEATURES, "commands")):
    """Side by side, since most of it is waiting."""
    with Admin(address, timeout=20) as admin, Producer(address, timeout=20) as producer:
        until(admin.has_master)

        def visit(stop):
            admin.create_topic(stop, 1)
            getattr(Tour(address, stop, admin, producer), stop)()

        with ThreadPoolExecutor(len(stops)) as pool:
            list(pool.map(visit, stops))


if __name__ == "__main__":
    run(sys.argv[1])
    print(liftmq.__file__)
