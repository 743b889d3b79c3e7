"""What the SDK's tests share: a cluster that may be liftmq or Apache RocketMQ, and ways to wait on it."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from harness.servers.processes import wait_until
from liftmq import Admin, Consumer, Producer

PATIENCE = 30
_numbers = itertools.count()


def unique(prefix):
    return f"{prefix}-sdk{next(_numbers)}"


class Cluster:
    """Makes topics and clients on one server, and closes the clients after the test."""

    def __init__(self, address, is_apache=False):
        self.address = address
        self.is_apache = is_apache
        self.cleanup = contextlib.ExitStack()
        self.admin = self.cleanup.enter_context(Admin(address))

    def topic(self, queues=4, name=None):
        name = name or unique("topic")
        self.admin.create_topic(name, queues)
        wait_until(lambda: name in self.admin.topics(), interval_s=0.01)
        return name

    def producer(self, **options):
        return self.cleanup.enter_context(Producer(self.address, **{"timeout": 10} | options))

    def consumer(self, topics, **options):
        options = {"group": unique("group"), "start": "earliest", "timeout": 10} | options
        return self.cleanup.enter_context(Consumer(self.address, topics=topics, **options))

    def running(self, consumer, handler, *, batches=False, **options):
        """Run a handler on a thread until the consumer is stopped."""
        run = consumer.run_batches if batches else consumer.run
        thread = threading.Thread(target=run, args=[handler], kwargs=options, daemon=True)
        thread.start()
        self.cleanup.callback(thread.join, PATIENCE)
        self.cleanup.callback(consumer.stop)
        return thread

    def committed(self, group, topic):
        return [queue.committed_offset for queue in self.admin.lag(group, topic).queues]

    def assert_committed(self, group, topic, offset):
        """Of a topic's only queue. Apache may store the older offset that rode on a pull after a commit."""
        [found] = self.committed(group, topic)
        assert found == offset or (self.is_apache and 0 <= found < offset), found
        return found


def take(consumer, count, ack=True):
    """The next `count` messages."""
    messages = []
    deadline = time.monotonic() + PATIENCE
    while len(messages) < count:
        message = consumer.receive(max(deadline - time.monotonic(), 0))
        assert message is not None, f"only {len(messages)} of {count} came: {messages[:5]}"
        messages.append(message)
        if ack:
            message.ack()
    return messages


def take_until(consumer, is_last):
    messages = take(consumer, 1)
    while not is_last(messages[-1]):
        messages += take(consumer, 1)
    return messages


def texts(messages):
    return [message.text for message in messages]


def numbers(count, start=0):
    """Texts that sort as they count."""
    return [f"{number:05}" for number in range(start, start + count)]


@contextlib.contextmanager
def program(source, *arguments, **environment):
    """A Python file or text as a process whose output is read by line."""
    code = [str(source)] if isinstance(source, Path) else ["-c", source]
    command = [sys.executable, "-u", *code, *map(str, arguments)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()
