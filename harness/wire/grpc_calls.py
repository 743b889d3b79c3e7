"""Single gRPC calls, made with grpcio and with the message classes of Apache's Python SDK."""

import ast
import functools
import hmac
import importlib.util
import os
import queue
import uuid
from pathlib import Path
from types import SimpleNamespace

from google.protobuf import descriptor_pool, duration_pb2, message_factory, timestamp_pb2

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Other tests fork.

import grpc

TIMEOUT_S = 30


@functools.cache
def apache_pool():
    """Read from the SDK's files, since importing it reconfigures logging and writes in the home folder."""
    pool = descriptor_pool.DescriptorPool()
    for module in (duration_pb2, timestamp_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    folder = Path(importlib.util.find_spec("rocketmq").origin).with_name("grpc_protocol")
    for name in ("definition_pb2.py", "service_pb2.py"):
        nodes = ast.walk(ast.parse((folder / name).read_text(encoding="utf-8")))
        texts = [each.value for each in nodes if isinstance(each, ast.Constant) and type(each.value) is bytes]
        pool.AddSerializedFile(max(texts, key=len))
    return pool


SERVICE = apache_pool().FindServiceByName("apache.rocketmq.v2.MessagingService")
_CODES = apache_pool().FindEnumTypeByName("apache.rocketmq.v2.Code")


def code_of(reply):
    return _CODES.values_by_number[reply.status.code].name


def ok(reply):
    assert code_of(reply) == "OK", reply.status.message
    return reply


def span(seconds):
    return {"seconds": int(seconds), "nanos": round(seconds % 1 * 1e9)}


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def message(topic, body=b"x", properties=None, **facts):
    facts = {"message_id": uuid.uuid4().hex.upper(), "body_encoding": "IDENTITY", **facts}
    return {"topic": {"name": topic}, "body": body, "user_properties": properties, "system_properties": facts}


def signed(access_key, secret_key, date="20200131T235959Z", spell=str.upper):
    signature = spell(hmac.digest(secret_key.encode(), date.encode(), "sha1").hex())
    text = f"MQv2-HMAC-SHA1 Credential={access_key}, SignedHeaders=x-mq-date-time, Signature={signature}"
    return {"x-mq-date-time": date, "authorization": text}


class Caller:
    """One client id on one connection."""

    def __init__(self, address, language="JAVA", headers=None, root=None, client_id=None):
        self.address = address
        self.id = client_id or unique("client")
        self.headers = {"x-mq-client-id": self.id, "x-mq-language": language, **(headers or {})}
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
        ]
        if root is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(root), options)
        self._streams = []

    def close(self):
        for stream in self._streams:
            stream.close()
        self._channel.close()

    def _stub(self, name, kind):
        method = SERVICE.methods_by_name[name]
        asked, answered = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        stub = getattr(self._channel, kind)(
            f"/{SERVICE.full_name}/{name}", asked.SerializeToString, answered.FromString
        )
        return asked, functools.partial(stub, metadata=list(self.headers.items()))

    def call(self, name, timeout=TIMEOUT_S, **fields):
        asked, stub = self._stub(name, "unary_unary")
        return stub(asked(**fields), timeout=timeout)

    def route(self, topic):
        host, _, port = self.address.rpartition(":")
        dialled = {"scheme": "IPv4", "addresses": [{"host": host, "port": int(port)}]}
        return self.call("QueryRoute", topic={"name": topic}, endpoints=dialled)

    def send(self, topic, body=b"x", properties=None, timeout=TIMEOUT_S, **facts):
        return self.call("SendMessage", timeout, messages=[message(topic, body, properties, **facts)])

    def end(self, topic, receipt, resolution):
        ids = {"message_id": receipt.message_id, "transaction_id": receipt.transaction_id}
        return self.call("EndTransaction", topic={"name": topic}, resolution=resolution, **ids)

    def start_receive(self, group, topic, count=32, wait_s=0, invisible_s=30, timeout=TIMEOUT_S, **fields):
        """With `invisible_s=None` it is a push consumer's."""
        asked, stub = self._stub("ReceiveMessage", "unary_stream")
        request = asked(
            group={"name": group},
            message_queue={"topic": {"name": topic}},
            batch_size=count,
            long_polling_timeout=None if wait_s is None else span(wait_s),
            invisible_duration=None if invisible_s is None else span(invisible_s),
            auto_renew=invisible_s is None,
            **fields,
        )
        return stub(request, timeout=timeout)

    def receive(self, *arguments, **options):
        return collect(self.start_receive(*arguments, **options))

    def take(self, group, topic, **options):
        """Waits for at least one message."""
        return ok(self.receive(group, topic, **{"wait_s": 20, **options})).messages

    def ack(self, group, *messages):
        entries = [{"receipt_handle": each.system_properties.receipt_handle} for each in messages]
        return self.call("AckMessage", group={"name": group}, topic=messages[0].topic, entries=entries)

    def call_with_handle(self, name, group, held, **fields):
        handle = held.system_properties.receipt_handle
        return self.call(name, group={"name": group}, topic=held.topic, receipt_handle=handle, **fields)

    def change(self, group, held, seconds, **fields):
        return self.call_with_handle(
            "ChangeInvisibleDuration", group, held, invisible_duration=span(seconds), **fields
        )

    def telemetry(self):
        self._streams.append(Telemetry(*self._stub("Telemetry", "stream_stream")))
        return self._streams[-1]


def collect(stream):
    parts = list(stream)
    (status,) = [each.status for each in parts if each.HasField("status")]
    return SimpleNamespace(
        status=status, messages=[each.message for each in parts if each.HasField("message")]
    )


class Telemetry:
    """The two-way stream on which a client states its settings, and is sent commands."""

    def __init__(self, command, stub):
        self._command = command
        self._outgoing = queue.SimpleQueue()
        self._incoming = stub(iter(self._outgoing.get, None), timeout=2 * TIMEOUT_S)

    def next(self):
        return next(self._incoming)

    def settings(self, **fields):
        self._outgoing.put(self._command(settings=fields))
        return ok(self.next()).settings

    def as_producer(self, *topics):
        return self.settings(
            client_type="PRODUCER", publishing={"topics": [{"name": each} for each in topics]}
        )

    def as_consumer(self, group, *topics, role="PUSH_CONSUMER", expression="*"):
        wishes = [{"topic": {"name": each}, "expression": {"expression": expression}} for each in topics]
        return self.settings(
            client_type=role, subscription={"group": {"name": group}, "subscriptions": wishes}
        )

    def close(self):
        self._outgoing.put(None)
