"""A scanner is only a short cut: whatever it takes, the general decoder must read the same."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.inprocess.rig import pull_request
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.remoting.frames import MAX_FRAME, FrameReader, encode_frame
from liftmq.protocol.remoting.pull_header import PullHeader, PullScanner, read_pull_header
from tests.kernel.reading_checks import PULL_NAMES

JAVA_PULL = (
    b'{"code":11,"extFields":{"queueId":"3","maxMsgNums":"32","sysFlag":"7","suspendTimeoutMillis":"15000",'
    b'"commitOffset":"-1","bname":"a","topic":"orders","queueOffset":"4294967296","expressionType":"TAG",'
    b'"subscription":"a || b","subVersion":"1766693578000","consumerGroup":"g","maxMsgBytes":"2147483647"},'
    b'"flag":0,"language":"JAVA","opaque":12345,"serializeTypeCurrentRPC":"JSON","version":479}'
)
SCANNER = PullScanner(MAX_FRAME, MAX_FRAME)  # Shared, as by a server's connections.


def read(header, scanner=SCANNER, is_binary=False):
    reader = FrameReader(pull_scanner=scanner)
    reader.feed(struct.pack(">ii", 4 + len(header), is_binary << 24 | len(header)) + header)
    return reader.next()


def assert_agrees(header, is_binary=False):
    try:
        scanned = read(header, SCANNER, is_binary)
    except MalformedError:
        return
    if isinstance(scanned, PullHeader):
        decoded = read_pull_header(read(header, None, is_binary))
        assert [getattr(scanned, name) for name in PULL_NAMES] == [
            getattr(decoded, name) for name in PULL_NAMES
        ]


def test_java_s_header_takes_the_short_cut():
    assert isinstance(read(JAVA_PULL), PullHeader)
    assert_agrees(JAVA_PULL)


@pytest.mark.parametrize("is_binary", [False, True])
def test_so_does_either_encoding_with_any_text(is_binary):
    request = pull_request("orders", expression='订单 || "quoted"')
    request.binary = is_binary
    header = encode_frame(request)[8:]
    assert isinstance(read(header, SCANNER, is_binary), PullHeader)
    assert_agrees(header, is_binary)


def test_every_cut_and_every_changed_byte():
    usual = JAVA_PULL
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


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(JAVA_PULL)), st.integers(0, 12), pieces), max_size=3))
def test_spliced_headers(edits):
    header = JAVA_PULL
    for at, length, piece in edits:
        header = header[:at] + piece + header[at + length :]
    assert_agrees(header)
