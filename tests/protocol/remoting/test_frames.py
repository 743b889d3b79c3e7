import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftmq.protocol.codes import Status
from liftmq.protocol.errors import MalformedError, Refusal
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import MAX_FRAME, FrameReader, encode_frame

int16 = st.integers(-(2**15), 2**15 - 1)
int32 = st.integers(-(2**31), 2**31 - 1)
commands = st.builds(
    Command,
    int16,
    st.dictionaries(st.text(max_size=8), st.text(max_size=20), max_size=5),
    st.binary(max_size=100),
    st.text(max_size=20),
    int32,
    int32,
    int16,
    st.sampled_from(["JAVA", "GO", "PYTHON"]),
    st.booleans(),
)


def parts(command):
    names = ("code", "fields", "body", "remark", "opaque", "flag", "version", "language", "binary")
    return [getattr(command, name) for name in names]


def read(*pieces, max_frame=MAX_FRAME):
    reader = FrameReader(max_frame)
    found = []
    for piece in pieces:
        reader.feed(piece)
        found += iter(reader.next, None)
    return found


def frame(header, body=b"", encoding=0):
    return struct.pack(">ii", 4 + len(header) + len(body), encoding << 24 | len(header)) + header + body


@given(st.lists(commands, max_size=5), st.integers(1, 300))
def test_commands_survive_any_split(sent, step):
    data = b"".join(map(encode_frame, sent))
    received = read(*(data[at : at + step] for at in range(0, len(data), step)))
    assert list(map(parts, received)) == list(map(parts, sent))


@given(st.lists(commands, min_size=2, max_size=5), st.integers(1, 300))
def test_frames_wait_while_the_reader_is_not_asked(sent, step):
    data = b"".join(map(encode_frame, sent))
    reader, received = FrameReader(), []
    for number, at in enumerate(range(0, len(data), step)):
        reader.feed(data[at : at + step])
        if number % 3 == 0 and (command := reader.next()) is not None:
            received.append(command)
    received += iter(reader.next, None)
    assert list(map(parts, received)) == list(map(parts, sent))
    assert reader.buffered == 0


@given(commands, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_frame_is_read_or_called_malformed(command, changes):
    data = bytearray(encode_frame(command))
    for at, byte in changes:
        data[at % len(data)] = byte
    try:
        found = read(bytes(data))
    except MalformedError:
        return
    assert all(isinstance(value, str) for each in found for value in each.fields.values())


@given(st.binary(max_size=60), st.integers(0, 1))
def test_any_header_is_read_or_called_malformed(header, encoding):
    try:
        assert len(read(frame(header, encoding=encoding))) == 1
    except MalformedError:
        pass


def test_the_binary_layout():
    header = struct.pack(">hBhii", 310, 9, 317, 7, 2) + b"\0\0\0\2hi" + b"\0\0\0\x08" + b"\0\1b\0\0\0\1T"
    (command,) = read(frame(header, b"body", encoding=1))
    assert parts(command) == [310, {"b": "T"}, b"body", "hi", 7, 2, 317, "GO", True]
    assert encode_frame(command) == frame(header, b"body", encoding=1)


def test_a_reply_is_json_that_java_can_read():
    data = encode_frame(Command(10, opaque=0).reply())
    header = json.loads(data[8:])
    assert (header["code"], header["opaque"], header["flag"]) == (0, 0, 1)


def test_the_cpp_clients_numbers_become_text():
    (command,) = read(frame(b'{"code":310,"extFields":{"e":3,"m":true,"x":null,"b":"T"},"opaque":1}\n'))
    assert command.fields == {"e": "3", "m": "true", "b": "T"}


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">ii", MAX_FRAME + 1, 10),
        struct.pack(">ii", -1, 0),
        struct.pack(">ii", 3, 0),
        struct.pack(">ii", 10, 7),
        struct.pack(">ii", 10, 2 << 24),
        b"GET / HTTP/1.1\r\n",
        frame(b"[]"),
        frame(b'{"code":4294967296}'),
        frame(b'{"code":1,"x":' + b"[" * 100_000),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_malformed_frames(data):
    with pytest.raises(MalformedError):
        read(data)


@pytest.mark.parametrize("value", ["", "x", "1.5", "2147483648", "9" * 5000])
def test_a_bad_number_is_refused_by_name(value):
    with pytest.raises(Refusal, match="queueId must be a") as refusal:
        Command(1, {"queueId": value}).int32("queueId")
    assert refusal.value.status == Status.INVALID_PARAMETER
    assert len(refusal.value.remark) < 300


def test_a_byte_that_is_not_utf8_is_replaced():
    reader = FrameReader()
    reader.feed(frame(b'{"code":1,"remark":"a\xff","extFields":{"k":"\xfe"}}'))
    command = reader.next()
    assert (command.remark, command.fields) == ("a\ufffd", {"k": "\ufffd"})


@pytest.mark.parametrize("tail", [1, 9])
def test_a_frame_counts_as_buffered_for_as_long_as_it_is_kept(tail):
    reader, following = FrameReader(), encode_frame(Command(2))
    reader.feed(encode_frame(Command(1, body=bytes(100_000))) + following[:tail])
    assert reader.next().code == 1 and reader.buffered > 100_000
    assert reader.next() is None and reader.buffered == tail
    reader.feed(following[tail:])
    assert reader.next().code == 2
