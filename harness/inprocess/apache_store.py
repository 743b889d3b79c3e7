"""A small store in Apache's formats, for the rig. tests/interop has real ones."""

import json
import struct
import zlib

from harness.inprocess.rig import SEGMENT
from liftmq.protocol.message.properties import encode_properties

HOST = bytes([127, 0, 0, 1, 0, 0, 0, 9])


class ApacheStore:
    """Each topic has one queue."""

    def __init__(self, rig):
        self.rig, self.root = rig, str(rig.settings.store_path_root_dir)
        self.log = b""
        self.queues = {}
        self.topics = {"orders": {}}  # With what differs from the usual settings.
        self.groups = {"readers": {}}
        self.offsets = {}  # By "topic@group".
        self.files = {}  # Further ones, as bytes or as what JSON says.

    def add(self, topic, body, retries=0, **properties):
        entries = self.queues.setdefault(topic, [])
        encoded = encode_properties({name: str(value) for name, value in properties.items()})
        size, offset = 91 + len(body) + len(topic) + len(encoded), len(self.log)
        checksum, now = zlib.crc32(body) & 0x7FFFFFFF, self.rig.clock.now_ms()
        self.log += struct.pack(">iIIiiqqi", size, 0xDAA320A7, checksum, 0, 0, len(entries), offset, 0)
        self.log += struct.pack(">q8sq8siqi", 1, HOST, now, HOST, retries, 0, len(body)) + body
        self.log += bytes([len(topic)]) + topic.encode() + struct.pack(">h", len(encoded)) + encoded
        entries.append(struct.pack(">qiq", offset, size, 0))
        return offset

    def park(self, topic, body, **properties):
        return self.add(topic, body, REAL_TOPIC="orders", REAL_QID=0, UNIQ_KEY=body.decode(), **properties)

    def write(self):
        usual = {"readQueueNums": 1, "writeQueueNums": 1}
        topics = {name: {"topicName": name, **usual, **more} for name, more in self.topics.items()}
        groups = {name: {"groupName": name, **more} for name, more in self.groups.items()}
        files = {
            "lock": b"lock",
            f"commitlog/{0:020d}": self.log.ljust(SEGMENT, b"\0"),
            "config/topics.json": {"topicConfigTable": topics},
            "config/subscriptionGroup.json": {"subscriptionGroupTable": groups},
            "config/consumerOffset.json": {"offsetTable": {key: {0: at} for key, at in self.offsets.items()}},
        }
        for name, entries in self.queues.items():
            files[f"consumequeue/{name}/0/{0:020d}"] = b"".join(entries).ljust(400, b"\0")
        for name, data in (files | self.files).items():
            if data is not None:
                self.put(name, data)

    def put(self, name, data):
        self.rig.disk.ensure_folder(f"{self.root}/{name}".rpartition("/")[0])
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.rig.disk.replace_file(f"{self.root}/{name}", data)

    def read(self, name):
        return json.loads(self.rig.disk.read_file(f"{self.root}/{name}"))

    def saved_offsets(self, name="config/consumerOffset.json"):
        return {key: queues["0"] for key, queues in self.read(name)["offsetTable"].items()}
