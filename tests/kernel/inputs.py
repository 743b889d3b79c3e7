"""Sends in every dialect, made from a `random.Random`, and ways to spoil them."""

import json
import struct

from liftmq.protocol.codes import Request
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.frames import encode_frame
from liftmq.protocol.remoting.send_fields import send_fields_of
from liftmq.protocol.remoting.signature import signature

SECRET = "密钥 hush"
_TEXTS = (
    "a",
    "0",
    "Tag A",
    "订单",
    "😀",
    "é",
    '"',
    "\\",
    "/",
    "\n\t\b\f\r",
    "\0",
    "\x7f",
    "\uffff",
    "k" * 40,
)
_PIECES = (
    *(
        b'"',
        b"\\",
        b",",
        b":",
        b"{",
        b"}",
        b"[",
        b" ",
        b"-",
        b"0",
        b".5",
        b"9" * 10,
        b"9" * 19,
        b"null",
        b"true",
    ),
    *(b"\0", b"\1", b"\2", b"\x7f", b"\x80", b"\xc3", b"\xff", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 4),
    *(b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80", rb"\u", rb"\u000", rb"\ud83d", rb"\ude00"),
    *(
        b'"m":"1",',
        b'"b":"x",',
        b'"e":"",',
        b'"e":1,',
        b'"topic":"x",',
        b'"i":null,',
        b'"K":"k",',
        b'"x":1,' * 50,
    ),
    *(
        b',"code":10',
        b',"code":12',
        b',"flag":1',
        b',"remark":1',
        b',"remark":null',
        b',"extFields":{"e":"1"}',
    ),
)


def text(random):
    return "".join(random.choices(_TEXTS, k=random.randrange(4)))


def properties(random, is_plain=True):
    pairs = [("UNIQ_KEY", f"{random.getrandbits(64):X}" + random.choice(("", "", text(random))))]
    pairs += [(name, text(random)) for name in ("TAGS", "KEYS", text(random)) if random.random() < 0.7]
    if not is_plain:
        pairs = random.choice((pairs[1:], [*pairs, ("DELAY", "1")], [*pairs, ("TRAN_MSG", "true")]))
    random.shuffle(pairs)
    return "\2".join(f"{name}\1{value}" for name, value in pairs) + random.choice(("", "\2"))


def like_sends(random, count, is_signed=False):
    """Their frames, which make one run."""
    code = random.choice((Request.SEND_MESSAGE, Request.SEND_MESSAGE_V2))
    names, is_binary, is_plain = send_fields_of(code), random.random() < 0.3, random.random() < 0.8
    alike = {names.group: text(random), names.topic: random.choice(("orders", "订单", "t" * 200))}
    if is_signed:
        alike |= {"AccessKey": "shop"} | random.choice(({}, {"SecurityToken": "token"}))
    frames = []
    for _ in range(count):
        fields = alike | {
            names.queue_id: str(random.randrange(4)),
            names.sys_flag: str(random.choice((0, 1, 769, -1))),
            names.born_time_ms: str(random.randrange(-5, 10**18)),
            names.flag: str(random.choice((0, 7, 2**31 - 1, -(2**31)))),
            names.properties: properties(random, is_plain),
            names.reconsume_times: str(random.randrange(3)),
            names.is_batch: "false",
        }
        body = random.randbytes(random.choice((0, 1, 10, 100)))
        opaque = random.randrange(-(2**31), 2**31)
        command = Command(code, _shuffled(random, fields), body, text(random), opaque, binary=is_binary)
        if is_signed:
            command.fields["Signature"] = signature(command, SECRET, random.choice(((), ("SecurityToken",))))
        frames.append(encode_frame(command) if is_binary else _as_json(random, command))
    return frames


def _shuffled(random, members):
    return dict(random.sample(list(members.items()), len(members)))


def _as_json(random, command):
    fields = command.fields
    if random.random() < 0.2:  # As the C++ client writes them.
        is_bare = {value: value == "false" or value in ("-1", "0", "1", "2") for value in fields.values()}
        fields = {name: json.loads(value) if is_bare[value] else value for name, value in fields.items()}
    members = {
        "code": command.code,
        "extFields": fields,
        "flag": 0,
        "language": "GO",
        "opaque": command.opaque,
    }
    members |= {"remark": command.remark or None, "version": 317}
    header = json.dumps(
        _shuffled(random, members),
        ensure_ascii=random.random() < 0.5,
        separators=random.choice(((",", ":"), (",", ":"), (",\n\t", " : "))),
    )
    return frame(header.encode() + random.choice((b"", b"\n")), command.body)


def frame(header, body=b"", encoding=0):
    return struct.pack(">ii", 4 + len(header) + len(body), encoding << 24 | len(header)) + header + body


def batch(random):
    entries = []
    for _ in range(random.randrange(5)):
        body, pairs = (
            random.randbytes(random.randrange(20)),
            properties(random, random.random() < 0.9).encode(),
        )
        head = struct.pack(">iqii", 22 + len(body) + len(pairs), 0, random.randrange(-2, 3), len(body))
        entries.append(head + body + struct.pack(">h", len(pairs)) + pairs)
    return b"".join(entries)


def spoiled(random, data):
    """Cut, or with a few bytes dropped, changed or put in."""
    if random.random() < 0.15:
        return data[: random.randrange(len(data) + 1)]
    for _ in range(random.choice((1, 1, 2, 3))):
        at = random.randrange(len(data) + 1)
        if random.random() < 0.3:  # Whole members fit after a comma, or before one.
            at = max(data.find(b",", at), 0) + random.randrange(2)
        piece = random.choice((b"", random.randbytes(1), *random.choices(_PIECES, k=4)))
        data = data[:at] + piece + data[at + random.choice((0, 1, len(piece), random.randrange(12))) :]
    return data


def overwritten(random, whole):
    """A frame with a few bytes of its header changed in place, mostly digits."""
    changed, end = bytearray(whole), 8 + int.from_bytes(whole[5:8])
    digits = [at for at in range(8, end) if whole[at] in b"0123456789"]
    for _ in range(random.randrange(1, 4)):
        at = random.choice(digits if digits and random.random() < 0.8 else range(8, end))
        piece = random.choice((b"1", b"7", b"0", b"\\n", "é".encode(), random.choice(_PIECES)))[: end - at]
        changed[at : at + len(piece)] = piece
    return bytes(changed)


def spoiled_frame(random, whole):
    """Mostly in its header alone, so that the frame's own lengths stay true."""
    if random.random() < 0.2:
        return spoiled(random, whole)
    body_start = 8 + int.from_bytes(whole[5:8])
    return frame(spoiled(random, whole[8:body_start]), whole[body_start:], whole[4])
