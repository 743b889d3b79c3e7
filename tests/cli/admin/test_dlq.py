import base64
import json

import pytest

from liftmq import Consumer, NoReplyError
from liftmq.client.admin.aio import Admin
from tests.cli.client_support import HOSTILE, kill, liftmq

BODIES = [HOSTILE.encode() + b"\r\n", bytes(range(256)), b"z" * 10_000]


@pytest.fixture
def dead(server, producer, topic, group):
    ids = [producer.send(topic, body, properties={"note": HOSTILE}).message_id for body in BODIES]
    kill(server.address, group, topic, len(ids))
    return ids


def test_list(dead, topic, group):
    result = liftmq("dlq", "list", group, "--limit", 2)
    assert [row[1:3] for row in result.rows[1:]] == [[dead[0], topic], [dead[1], topic]]
    assert "first 2 of 3" in result.err
    assert "there is no group" in liftmq("dlq", "list", "typo", status=1).err


def test_export_keeps_every_byte_and_overwrites_only_with_consent(dead, group, tmp_path):
    file = tmp_path / "dead.jsonl"
    file.write_text("precious")
    assert "overwrite" in liftmq("dlq", "export", group, "-o", file, status=2).err
    assert file.read_text() == "precious"
    liftmq("dlq", "export", group, "-o", file, "--yes")
    assert file.read_bytes() == liftmq("dlq", "export", group).raw
    found = [json.loads(line) for line in file.read_bytes().splitlines()]
    assert [e["body"].encode() if e["body"] else base64.b64decode(e["body_base64"]) for e in found] == BODIES
    assert found[0]["properties"] == {"note": HOSTILE}
    assert f"note\x01{HOSTILE}".encode() in base64.b64decode(found[0]["properties_base64"])
    assert "cannot write" in liftmq("dlq", "export", group, "-o", "no/folder", status=1).err
    assert list(tmp_path.iterdir()) == [file]


def test_redrive_carries_on_and_reaches_the_group(dead, topic, group):
    assert "deliver 3 dead letters" in liftmq("dlq", "redrive", group, status=2).err
    assert liftmq("dlq", "redrive", group, "--limit", 1, "-y", "--json").json["redriven"] == 1
    assert [each["id"] for each in liftmq("dlq", "list", group, "--json").json] == dead[1:]
    assert "Redrove 2" in liftmq("dlq", "redrive", group, "-y").out
    assert "no dead letters" in liftmq("dlq", "redrive", group).out
    assert len(liftmq("dlq", "list", group, "--all", "--json").json) == 3
    liftmq("dlq", "redrive", group, "--id", dead[1], "--id", "typo", "-y", status=1)
    liftmq("dlq", "redrive", group, "--id", dead[0], "-y")
    with Consumer(group=group, topics={topic: "*"}, drain_timeout=0) as consumer:
        assert [consumer.receive(30).id for _ in range(4)] == [*dead, dead[0]]


def test_a_redrive_that_breaks_off_says_how_far_it_got(dead, admin, group, monkeypatch):
    resend, calls = Admin._resend, []

    async def fail_second(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise NoReplyError("no reply")
        await resend(*arguments)

    monkeypatch.setattr(Admin, "_resend", fail_second)
    assert "stopped after 1 of 3" in liftmq("dlq", "redrive", group, "-y", status=1).err
    assert admin.dead_letter_count(group) == 2
