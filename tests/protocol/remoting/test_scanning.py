"""A scanner is only a short cut: whatever it takes, the general decoder must read the same."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.inprocess.rig import pull_request
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.remoting.frames import FrameReader, encode_frame, with_fields
from liftmq.protocol.remoting.pull_header import PullScanner, ScannedPull, read_pull_header
from liftmq.protocol.remoting.scanning import Scanned

JAVA_PULL = (
    b'{"code":11,"extFields":{"queueId":"3","maxMsgNums":"32","sysFlag":"7","suspendTimeoutMillis":"15000",'
    b'"commitOffset":"-1","bname":"a","topic":"orders","queueOffset":"4294967296","expressionType":"TAG",'
    b'"subscription":"a || b","subVersion":"1766693578000","consumerGroup":"g","maxMsgBytes":"2147483647"},'
    b'"flag":0,"language":"JAVA","opaque":12345,"serializeTypeCurrentRPC":"JSON","version":479}'
)
READERS = {
    ScannedPull: (
        read_pull_header,
        (
            *("group", "topic", "queue_id", "offset", "max_count", "max_bytes", "flags", "commit_offset"),
            *("hold_ms", "filter_kind", "expression", "subscription_version"),
        ),
    ),
}
either_header = pytest.mark.parametrize("usual", [JAVA_PULL], ids=["pull"])
SCANNERS = [PullScanner()]  # Shared, as by a server's connections.


def read(header):
    reader = FrameReader(scanners=SCANNERS)
    reader.feed(struct.pack(">ii", 4 + len(header), len(header)) + header)
    return reader.next()


def assert_agrees(header):
    try:
        command = read(header)
    except MalformedError:
        return
    if isinstance(command, Scanned):
        whole = with_fields(command)
        read_header, names = READERS[type(command)]
        decoded = read_header(whole)
        assert [getattr(command.header, name) for name in names] == [getattr(decoded, name) for name in names]
        assert (command.code, command.opaque, command.flag, command.version) == (
            whole.code,
            whole.opaque,
            whole.flag,
            whole.version,
        )


@pytest.mark.parametrize(
    "header",
    [
        JAVA_PULL,
        encode_frame(pull_request("orders"))[8:],
    ],
    ids=["java-pull", "sdk-pull"],
)
def test_the_usual_headers_take_the_short_cut(header):
    assert isinstance(read(header), Scanned)
    assert_agrees(header)


@either_header
def test_every_cut_and_every_changed_byte(usual):
    for at in range(len(usual)):
        assert_agrees(usual[:at] + b"}")
        assert_agrees(usual[:at] + usual[at + 1 :])
        for byte in b'"\\,:{}01-9 bem\x01\x7f\xc3':
            assert_agrees(usual[:at] + bytes([byte]) + usual[at + 1 :])
            assert_agrees(usual[:at] + bytes([byte]) + usual[at:])


pieces = st.sampled_from(
    [
        *(
            b'"m":"1",',
            b'"b":"x",',
            b'"e":"",',
            b'"topic":"x",',
            b'"queueId":"",',
            b',"code":12',
            b',"flag":1',
        ),
        *(b"9" * 10, rb"\u0003", b'"', b"}"),
    ]
)


@either_header
@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(JAVA_PULL)), st.integers(0, 12), pieces), max_size=3))
def test_spliced_headers(usual, edits):
    header = usual
    for at, length, piece in edits:
        header = header[:at] + piece + header[at + length :]
    assert_agrees(header)
