"""A Remoting connection as the broker sees it: a client to which it can send requests of its own."""

import msgspec

from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.codes import Request
from liftmq.protocol.message.properties import Property
from liftmq.protocol.message.record import Record
from liftmq.protocol.remoting.command import ONE_WAY, Command
from liftmq.remoting.connection import Connection


class RemotePeer:
    """The broker's `ConsumerPeer` over Remoting. Each method sends the client a one-way request."""

    def __init__(self, connection: Connection, broker_name: str) -> None:
        self.connection = connection
        self.address = connection.address
        self._broker_name = broker_name

    def ask_to_rebalance(self, group: str) -> None:
        self.connection.send(
            Command(Request.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": group}, flag=ONE_WAY)
        )

    def tell_reset(self, group: str, topic: str, offsets: dict[int, int], language: str) -> None:
        table = {MessageQueue(self._broker_name, queue_id, topic): at for queue_id, at in offsets.items()}
        rows: object
        if language == "CPP":
            rows = [msgspec.to_builtins(queue) | {"offset": offset} for queue, offset in table.items()]
        else:
            rows = fastjson.bare_keys(table)
        fields = {"topic": topic, "group": group, "timestamp": "-1", "isForce": "true"}
        body = fastjson.encode({"offsetTable": rows})
        self.connection.send(Command(Request.RESET_CONSUMER_CLIENT_OFFSET, fields, body, flag=ONE_WAY))

    def check_back(self, half: Record, encoded: bytes) -> bool:
        if self.connection.is_ending or self.connection.is_congested:
            return False
        message_id = half.properties()[Property.UNIQ_KEY]
        fields = {
            "topic": half.topic,
            "bname": self._broker_name,
            "commitLogOffset": str(half.log_offset),
            "tranStateTableOffset": str(half.queue_offset),
            "msgId": message_id,
            "transactionId": message_id,
            "offsetMsgId": half.offset_id(),
        }
        self.connection.send(Command(Request.CHECK_TRANSACTION_STATE, fields, encoded, flag=ONE_WAY))
        return True


class Peers:
    """A connection gets its peer when it first acts as a producer or a consumer."""

    def __init__(self, broker_name: str) -> None:
        self._broker_name = broker_name
        self.known: dict[Connection, RemotePeer] = {}

    def of(self, connection: Connection) -> RemotePeer:
        peer = self.known.get(connection)
        if peer is None:
            peer = self.known[connection] = RemotePeer(connection, self._broker_name)
        return peer

    def forget(self, connection: Connection) -> RemotePeer | None:
        return self.known.pop(connection, None)
