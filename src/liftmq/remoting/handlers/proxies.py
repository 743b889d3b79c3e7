"""The requests of a gRPC proxy that runs in another process."""

import functools

from liftmq.broker.broker import Broker
from liftmq.broker.proxy_session import ProxySession
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.extensions.proxying import (
    MAX_ANNOUNCED,
    Announcement,
    GroupOpening,
    Resolution,
    TopicOpening,
)
from liftmq.protocol.remoting.command import ONE_WAY, Command
from liftmq.remoting.connection import Connection, Handler, WaitingCommand


class ProxyRequests:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._receptions: dict[Connection, ProxySession] = {}

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.OPEN_TOPIC: self.open_topic,
            Request.OPEN_GROUP: self.open_group,
            Request.ANNOUNCE_GUESTS: self.announce,
            Request.DECIDE_TRANSACTION: self.decide,
        }

    def on_close(self, connection: Connection) -> None:
        if reception := self._receptions.pop(connection, None):
            reception.close()

    def _reception(self, connection: Connection) -> ProxySession:
        if connection not in self._receptions:
            self._receptions[connection] = ProxySession(self._broker, functools.partial(_ask, connection))
        return self._receptions[connection]

    def open_topic(self, connection: Connection, request: Command) -> Command:
        config = self._reception(connection).open_topic(fastjson.decode(request.body, TopicOpening))
        return request.reply(body=fastjson.encode(config))

    def open_group(self, connection: Connection, request: Command) -> Command:
        config = self._reception(connection).open_group(fastjson.decode(request.body, GroupOpening))
        return request.reply(body=fastjson.encode(config))

    def announce(self, connection: Connection, request: Command) -> Command:
        guests = fastjson.decode(request.body, Announcement).guests
        if len(guests) > MAX_ANNOUNCED:
            raise Refusal(Status.INVALID_PARAMETER, f"a request announces at most {MAX_ANNOUNCED} clients")
        self._reception(connection).announce(guests)
        return request.reply()

    def decide(self, connection: Connection, request: Command) -> None:
        self._reception(connection).decide(fastjson.decode(request.body, Resolution))
        # A repeat appends nothing, and must still wait until the first outcome is safe.
        if not request.is_one_way:
            connection.send_when_decided(WaitingCommand(self._broker.store.log.end, request.reply()))


def _ask(connection: Connection, guest: int, half: bytes) -> bool:
    if connection.is_ending or connection.is_congested:
        return False
    connection.send(Command(Request.ASK_GUEST, {"guest": str(guest)}, half, flag=ONE_WAY))
    return True
