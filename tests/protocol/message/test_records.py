import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from librt.strings import BytesWriter

from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.batch import decode_batch, write_batch_entry
from liftmq.protocol.message.hosts import NO_HOST, offset_message_id, pack_host, parse_offset_message_id
from liftmq.protocol.message.properties import PropertyIndex, encode_properties, hash_text, parse_properties
from liftmq.protocol.message.recall import RecallHandle
from liftmq.protocol.message.record import (
    Message,
    Record,
    RecordWriter,
    decode_records,
    encode_record,
    is_intact,
    properties_of,
)

HOST = pack_host("127.0.0.1", 10911)
plain_text = st.text(st.characters(codec="utf-8", exclude_characters="\x01\x02"), min_size=1, max_size=12)
property_maps = st.dictionaries(
    plain_text | st.sampled_from(["TAGS", "KEYS", "UNIQ_KEY"]), plain_text, max_size=5
)
property_bytes = st.lists(
    st.sampled_from([b"\1", b"\2", b"TAGS", b"KEYS", b"UNIQ_KEY", b"DELAY", b"a", "é".encode()]), max_size=12
).map(b"".join)


def encode(message, host=HOST, topic=b"orders"):
    writer = RecordWriter(host, b"CLUSTER\1c\2")
    return encode_record(writer, message, topic, 3, 17, 4096, 1_700_000_000_000)


def test_the_layout_is_rocketmqs():
    data = encode(Message(b"hi", b"TAGS\1a", 5, 1, 99, pack_host("10.0.0.1", 7), 2, 64))
    properties = b"TAGS\1a\2CLUSTER\1c\2"
    covered = (
        struct.pack(
            ">iIIiiqqiq", len(data), 0xDAA320A7, zlib.crc32(b"hi") & 0x7FFFFFFF, 3, 5, 17, 4096, 1, 99
        )
        + bytes([10, 0, 0, 1, 0, 0, 0, 7])
        + struct.pack(">q", 1_700_000_000_000)
        + HOST
        + struct.pack(">iqi", 2, 64, 2)
        + b"hi\6orders"
        + struct.pack(">h", len(properties) + 20)
        + properties
    )
    digits = f"{zlib.crc32(covered) & 0x7FFFFFFF:010d}"[::-1].encode()
    assert data == covered + b"__CRC32#\1" + digits + b"\2"


@given(st.binary(max_size=200), property_maps, st.sampled_from([HOST, pack_host("::1", 10911)]))
def test_a_record_reads_back(body, properties, host):
    data = encode(Message(body, encode_properties(properties), born_host=host), host)
    first, second = decode_records(data * 2)
    assert (first.body, first.topic, first.queue_offset, second.store_host) == (body, "orders", 17, host)
    properties.pop("__CRC32#", None)
    assert first.properties() == properties | {"CLUSTER": "c"}
    assert properties_of(data) == first.encoded_properties
    assert is_intact(data)


def test_a_change_of_any_byte_is_detected():
    data = encode(Message(b"body", b"TAGS\1a\2"))
    for at in range(len(data)):
        for mask in (1, 0x80):
            assert not is_intact(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]), at


@given(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4), st.integers(0, 20))
def test_a_damaged_record_is_read_or_called_malformed(changes, cut):
    data = bytearray(encode(Message(b"body", b"TAGS\1a\2")))
    for at, byte in changes:
        data[at % len(data)] = byte
    try:
        assert Record(bytes(data[: len(data) - cut])).size <= len(data) - cut
    except MalformedError:
        pass


@given(property_bytes)
def test_the_outline_agrees_with_a_full_parse(data):
    property_index, parsed = PropertyIndex(data), parse_properties(data)
    assert property_index.tag_code() == hash_text(parsed.get("TAGS", ""))
    assert property_index.unique_key().decode() == parsed.get("UNIQ_KEY", "")
    assert data[property_index.keys_start : property_index.keys_end].decode() == parsed.get("KEYS", "")
    assert property_index.has_directive == ("DELAY" in parsed)


@pytest.mark.parametrize(
    ("text", "java"),
    [("", 0), ("TagA", 2598919), ("polygenelubricants", -(2**31)), ("中文", 646394), ("a😀", 1866116)],
)
def test_hashes_are_javas(text, java):
    assert hash_text(text) == java


@given(st.lists(st.tuples(st.binary(max_size=30), property_bytes, st.integers(-9, 9)), max_size=5))
def test_a_batch_reads_back(entries):
    out = BytesWriter()
    for entry in entries:
        write_batch_entry(out, *entry)
    messages = [each for some in decode_batch(out.getvalue(), 0, 0, NO_HOST) for each in some]
    assert [(each.body, each.property_index.data, each.flag) for each in messages] == entries


@given(st.integers(-5, 40), st.integers(-5, 40), st.binary(max_size=30))
def test_any_batch_is_read_or_called_malformed(size, body_size, rest):
    data = struct.pack(">iqii", size, 0, 0, body_size) + rest
    try:
        messages = [each for some in decode_batch(data, 0, 0, NO_HOST) for each in some]
    except MalformedError:
        return
    assert sum(22 + len(each.body) + len(each.property_index.data) for each in messages) == len(data)


def test_offset_ids():
    assert offset_message_id(HOST, 255) == "7F00000100002A9F00000000000000FF"
    assert parse_offset_message_id(offset_message_id(pack_host("::1", 9), 5)) == ("::1:9", 5)
    with pytest.raises(MalformedError):
        parse_offset_message_id("7F00")


@given(st.text(max_size=30))
def test_any_recall_handle_is_read_or_called_malformed(text):
    handle = RecallHandle("t", "b", 5, text)
    assert RecallHandle.decode(handle.encode()) == handle
    with pytest.raises(MalformedError):
        RecallHandle.decode("!" + text[:8])
