"""What must hold of the kernel's copies and outcomes on any input, as `checks` has it for sends."""

import base64
import struct
import zlib

from liftmq.protocol.codes import Request, SysFlag
from liftmq.protocol.message.properties import parse_properties
from liftmq.protocol.message.record import decode_records
from liftmq.protocol.remoting.command import ONE_WAY, Command
from liftmq.protocol.remoting.frames import MAX_FRAME, MAX_REQUEST_HEADER, FrameReader, encode_frame
from tests.kernel import inputs
from tests.kernel.oracle import on_both

_BASE = 2**33 + 5
_HOSTS = (bytes(range(8)), bytes(range(20)))


def _parsed(properties):
    return parse_properties(properties, "surrogateescape")


def _make_pending(kernel, messages, store_host, topic):
    sends, copies = kernel.drafts.Drafts(), kernel.copies.Copies(SysFlag.BODY_MASK)
    for message in messages:
        sends.add(*message)
    dropped = kernel.copies.Names(["KEYS", "REAL_TOPIC", "REAL_QID", "ID"])
    copies.add_sends(sends, sends.count, b"orders", dropped, b"ID", b"A\1b\2")
    log = bytearray()
    writer = kernel.records.RecordWriter(store_host, b"CLUSTER\1c\2")
    writer.write(copies, topic, 0, [(0, 0, bytearray())], log, _BASE, 1)
    handles = kernel.copies.recall_handles(sends, 0, sends.count, b"v1 orders ")
    return bytes(log), kernel.copies.Names(["TAGS", "DELAY"]).stretches(sends), handles


def _publish(kernel, log, log_offsets):
    copies, first_size = kernel.copies.Copies(SysFlag.BODY_MASK), log_offsets[1] - _BASE
    if not copies.begin(log[:first_size], kernel.copies.Names(["CLUSTER", "__CRC32#"]), b"", SysFlag.COMMIT):
        return None
    copies.add_more(log[first_size:], log_offsets, [], 4, 2**20)
    return copies.topic, copies.queue_ids(), [copies.fields(index) for index in range(copies.count)]


def _resealed(record):
    """So that a spoiled record gets past its checksum."""
    covered = struct.pack(">i", len(record)) + record[4:-20]
    return covered + b"__CRC32#\1" + (b"%010d" % (zlib.crc32(covered) % 2**31))[::-1] + b"\2"


def check_copies(random):
    """A copy has the properties that parsing, changing and encoding would give."""
    messages = []
    for _ in range(random.randrange(2, 5)):
        properties = inputs.properties(random, random.random() < 0.7).encode()
        if random.random() < 0.3:
            properties = inputs.spoiled(random, properties)[:2000]
        body, host = random.randbytes(random.choice((0, 9))), random.choice(_HOSTS)
        messages.append((body, properties, 7, 1, 2**40, host, 3, 0, random.randrange(4)))
    topic = random.choice((b"timers", b"t" * 200))
    log, stretches, handles = on_both(_make_pending, messages, random.choice(_HOSTS), topic)
    records = decode_records(log)
    log_offsets = [record.log_offset for record in records]
    real_topic, queue_ids, copies = on_both(_publish, log, log_offsets)
    assert (real_topic, queue_ids) == ("orders", list(dict.fromkeys(each[-1] for each in messages)))
    for index, (message, copy, handle) in enumerate(zip(messages, copies, handles, strict=True)):
        sent = _parsed(message[1])
        directives = next(pairs for end, pairs in stretches if index < end)
        assert _parsed(directives) == {name: sent[name] for name in sent.keys() & {"TAGS", "DELAY"}}
        message_id = sent.get("UNIQ_KEY", "")
        assert handle == base64.urlsafe_b64encode(f"v1 orders {message_id}".encode(errors="surrogateescape"))
        wanted = sent | {"REAL_TOPIC": "orders", "REAL_QID": str(message[-1]), "ID": message_id, "A": "b"}
        wanted |= {"KEYS": "", "CLUSTER": "", "__CRC32#": ""}
        assert _parsed(copy[1]) == {name: value for name, value in wanted.items() if value}
        assert (copy[0], *copy[2:]) == (message[0], 7, 1 | SysFlag.COMMIT, 2**40, message[5], 3)
    first, second = log[: records[0].size], log[records[0].size :][: records[1].size]
    for _ in range(4):
        on_both(_publish, inputs.spoiled(random, log), log_offsets)
        on_both(_publish, first + _resealed(inputs.spoiled(random, second)), log_offsets)


def _read_outcomes(kernel, frames):
    reader = kernel.outcomes.OutcomeReader(MAX_FRAME, MAX_REQUEST_HEADER)
    return reader.read(frames, 0, None), reader.end


def _check_outcomes(frames):
    outcomes, end = on_both(_read_outcomes, frames)
    reader = FrameReader()
    reader.feed(frames)
    for outcome in outcomes:
        request = reader.next()
        assert (request.code, request.flag) == (Request.END_TRANSACTION, ONE_WAY)
        numbers = map(request.int64, ("commitLogOffset", "tranStateTableOffset", "commitOrRollback"))
        fields = request.fields
        assert outcome == (fields["producerGroup"], *numbers, fields.get("transactionId", "").encode())
    assert reader.position == end
    return len(outcomes)


def check_outcomes(random):
    """Whatever the kernel takes, the general decoder reads the same."""
    frames = []
    for _ in range(2):
        fields = {
            "producerGroup": inputs.text(random),
            "commitLogOffset": str(random.randrange(10**18)),
            "tranStateTableOffset": str(random.randrange(99)),
            "commitOrRollback": random.choice(("0", "8", "12")),
        } | random.choice(({}, {"transactionId": inputs.text(random)}))
        request = Command(Request.END_TRANSACTION, fields, flag=ONE_WAY, binary=random.random() < 0.3)
        frames.append(encode_frame(request))
    assert _check_outcomes(b"".join(frames)) == 2
    for _ in range(6):
        _check_outcomes(frames[0] + inputs.spoiled_frame(random, frames[1]))


PENDING_CHECKS = (check_copies, check_outcomes)
