"""The few admin requests that a run needs, sent the same way to both servers."""

import json
import socket
import struct

from harness.servers.processes import LOOPBACK

from .model import BenchError, Server

GROUP = "bench"

_CREATE_TOPIC = 17
_GET_MAX_OFFSET = 30


def create_topic(server: Server, topic: str, queues: int, attributes: str = "") -> None:
    fields = {
        "topic": topic,
        "defaultTopic": "TBW102",
        "readQueueNums": str(queues),
        "writeQueueNums": str(queues),
        "perm": "6",
        "topicFilterType": "SINGLE_TAG",
        "topicSysFlag": "0",
        "order": "false",
    }
    _call(server, _CREATE_TOPIC, fields | ({"attributes": attributes} if attributes else {}))


def max_offsets(server: Server, topic: str, queues: int) -> list[int]:
    return [
        int(_call(server, _GET_MAX_OFFSET, {"topic": topic, "queueId": str(queue)})["offset"])
        for queue in range(queues)
    ]


def _call(server: Server, code: int, fields: dict[str, str]) -> dict[str, str]:
    request = {"code": code, "extFields": fields, "flag": 0, "language": "JAVA", "opaque": 1, "version": 0}
    header = json.dumps(request).encode()
    try:
        with (
            socket.create_connection((LOOPBACK, server.broker_port), 30) as link,
            link.makefile("rb") as stream,
        ):
            link.sendall(struct.pack(">ii", 4 + len(header), len(header)) + header)
            _, header_size = struct.unpack(">ii", stream.read(8))
            reply = json.loads(stream.read(header_size))
    except (OSError, struct.error, ValueError) as error:
        raise BenchError(f"{server.name} on port {server.broker_port} did not answer: {error}") from None
    if reply["code"] != 0:
        raise BenchError(
            f"{server.name} refused request {code} with {reply['code']}: {reply.get('remark')!r}"
        )
    return reply.get("extFields") or {}
