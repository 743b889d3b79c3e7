"""Clients that flood, never read or never finish. The server's memory stays bounded and others are served."""

import contextlib
import re
import select
import shutil
import socket
import struct
import threading
from pathlib import Path

import pytest

from harness.inprocess.rig import log_offset_of, pull_request, send_request
from harness.servers.processes import Liftmq, wait_until
from harness.wire.link import Link, dial, succeeded
from liftmq.protocol.codes import Request
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import encode_frame

MIB = 1024 * 1024
# How far anonymous memory may grow for one bad client, and for any number of them. The server lets
# connections hold 256 MiB, and counts what they hold after every 32 MiB of traffic.
BOUND_FOR_ONE = 48 * MIB
BOUND_FOR_ALL = 512 * MIB


@contextlib.contextmanager
def serving(folder):
    with Liftmq(folder, {"mappedFileSizeCommitLog": 16 * MIB, "maxHashSlotNum": 50_000}) as running:
        yield running
        assert running.stop() == 0
    shutil.rmtree(running.data)
    assert "ERROR" not in running.output, running.output


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("pressure")) as running:
        yield running


@pytest.fixture
def server(request, tmp_path):
    """Memory that many clients have used may stay with the process, and would hide the next test's growth."""
    if getattr(request, "param", None) == "own":
        with serving(tmp_path) as running:
            yield running
    else:
        yield request.getfixturevalue("shared_server")


on_its_own_server = pytest.mark.parametrize("server", ["own"], indirect=True)


@pytest.fixture
def cleanup(server):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def good(server, cleanup):
    return cleanup.enter_context(Link(server.broker_address))


def assert_served(link):
    offset = int(link.send("good", b"still here").fields["queueOffset"])
    assert b"still here" in succeeded(link.pull("good", offset)).body


def anonymous_memory(pid):
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@contextlib.contextmanager
def growing_at_most(bound, server):
    samples = [anonymous_memory(server.pid)]
    done = threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(anonymous_memory(server.pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    growth = max(*samples, anonymous_memory(server.pid)) - samples[0]
    print(f"grew by {growth / MIB:.0f} MiB")
    assert growth <= bound


def flood(connection, frame, good):
    """Repeat the frame until the server takes no more, although it serves `good`. Returns how many went."""
    data = memoryview(frame * 1000)
    connection.setblocking(False)
    sent = stalls = 0
    while stalls < 20:
        assert sent < 200 * MIB, "the server never stopped reading"
        try:
            sent += connection.send(data[sent % len(data) :])
            stalls = 0
        except BlockingIOError:
            assert_served(good)
            select.select([], [connection], [], 0.01)
            stalls += 1
    connection.settimeout(30)
    return sent // len(frame)


def test_a_flood_of_sends_waits_in_its_socket_until_the_replies_are_read(server, good, cleanup):
    assert_served(good)
    flooder = cleanup.enter_context(dial(server.broker_address))
    # Small buffers fill sooner. So they do with a long id, which each reply repeats.
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        flooder.setsockopt(socket.SOL_SOCKET, buffer, 128 * 1024)
    frame = encode_frame(send_request("flood", b"x", properties={"UNIQ_KEY": "0" * 128}))

    with growing_at_most(BOUND_FOR_ONE, server):
        count = flood(flooder, frame, good)
    assert good.bounds("flood")[1] < count

    with flooder.makefile("rb") as replies:
        for _ in range(count):
            assert b'"code":0' in replies.read(int.from_bytes(replies.read(4)))
    assert good.bounds("flood")[1] == count


@pytest.mark.parametrize("kind", ["pull", "view", "query"])
def test_a_reader_that_never_reads_is_sent_no_more(server, good, cleanup, kind):
    receipts = [good.send(kind, bytes(MIB), KEYS="key") for _ in range(8)]
    window = {"maxNum": "32", "beginTimestamp": "0", "endTimestamp": str(2**63 - 1)}
    request = {
        "pull": pull_request(kind),
        "view": Command(Request.VIEW_MESSAGE_BY_ID, {"offset": str(log_offset_of(receipts[0]))}),
        "query": Command(Request.QUERY_MESSAGE, {"topic": kind, "key": "key"} | window),
    }[kind]
    assert len(succeeded(good.ask(request)).body) > MIB

    with growing_at_most(BOUND_FOR_ONE, server):
        count = flood(cleanup.enter_context(dial(server.broker_address)), encode_frame(request), good)

    assert count * MIB > 10 * BOUND_FOR_ONE


def test_one_message_that_wakes_many_pulls_is_not_copied_for_a_consumer_that_never_reads(
    server, good, cleanup
):
    good.create_topic("large")
    consumer = cleanup.enter_context(Link(server.broker_address))
    pulls = [consumer.post(pull_request("large", hold_ms=60_000)) for _ in range(1000)]
    consumer.bounds("large")

    with growing_at_most(BOUND_FOR_ONE, server):
        good.send("large", bytes(MIB))
        for _ in range(200):
            assert_served(good)

    # More than the sockets can have held.
    for opaque in pulls[:20]:
        assert len(succeeded(consumer.wait_for(opaque)).body) > MIB


@on_its_own_server
def test_many_consumers_that_never_read_lose_their_connections(server, good, cleanup):
    good.send("large", bytes(4 * MIB))
    pulls = encode_frame(pull_request("large")) * 10

    with growing_at_most(BOUND_FOR_ALL, server):
        consumers = [cleanup.enter_context(dial(server.broker_address)) for _ in range(150)]
        for consumer in consumers:
            consumer.sendall(pulls)
        assert_served(good)
        wait_until(lambda: "memory is short" in server.output)
        assert_served(good)


@on_its_own_server
@pytest.mark.parametrize("role", ["broker_address", "address"])
def test_many_unfinished_large_frames_lose_their_connections(server, good, cleanup, role):
    unfinished = struct.pack(">II", 16 * MIB, 2) + b"{}" + bytes(15 * MIB)

    with growing_at_most(BOUND_FOR_ALL, server):
        for _ in range(2 * BOUND_FOR_ALL // len(unfinished)):
            with contextlib.suppress(ConnectionError):
                cleanup.enter_context(dial(getattr(server, role))).sendall(unfinished)
            assert_served(good)

    good.send("good", bytes(4 * MIB))
    assert "memory is short" in server.output
