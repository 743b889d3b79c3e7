"""A consumer's questions about its offsets, and its commits."""

from typing import Final

from liftmq.broker.broker import Broker
from liftmq.broker.consume.sessions import ClaimedPosition
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.pull_header import GENERATION
from liftmq.remoting.connection import Connection, Handler, WaitingCommand
from liftmq.remoting.peers import Peers

_LOOKUPS: Final = (Request.GET_MIN_OFFSET, Request.GET_MAX_OFFSET, Request.SEARCH_OFFSET_BY_TIMESTAMP)


class OffsetRequests:
    def __init__(self, broker: Broker, peers: Peers) -> None:
        self._broker = broker
        self._positions = broker.positions
        self._peers = peers

    def handlers(self, others: dict[int, Handler]) -> dict[int, Handler]:
        """`others` answer the look-ups of a queue's offsets, with which every seek begins."""
        return {
            Request.QUERY_CONSUMER_OFFSET: self.query,
            Request.UPDATE_CONSUMER_OFFSET: self.commit,
            **{code: self._noting(others[code]) for code in _LOOKUPS},
        }

    def _noting(self, look_up: Handler) -> Handler:
        def handle(connection: Connection, request: Command) -> Command | None:
            reply = look_up(connection, request)
            reader = self._positions.reader(self._peers.of(connection))
            self._positions.note_lookup(reader, request.text("topic"), request.int32("queueId"))
            return reply

        return handle

    def query(self, connection: Connection, request: Command) -> Command:
        zero_if_young = request.boolean("setZeroIfNotFound", True)
        topic = self._broker.topics.find(request.text("topic"))
        offset: int | None
        if topic is None:  # Some clients take any error for "no offset", and skip to the end.
            offset = 0 if zero_if_young else None
        else:
            queue = topic.queue(request.int32("queueId"))
            reader = self._positions.reader(self._peers.of(connection))
            group = request.text("consumerGroup")
            offset = self._positions.starting_point(reader, group, queue, zero_if_young)
        if offset is None:
            raise Refusal(Status.QUERY_NOT_FOUND, "the group has no offset in this queue yet")
        return request.reply({"offset": str(offset)})

    def commit(self, connection: Connection, request: Command) -> Command | None:
        broker = self._broker
        claim = self._claim(connection, request)
        target = self._positions.commit(claim)
        if target >= 0:
            remark = (
                f"the offset {claim.offset} is from before queue {claim.queue.name} was reset, made again or "
                f"cut short: the group is at {target}. To put it elsewhere, seek or reset it"
            )
            return request.reply({"nextBeginOffset": str(target)}, b"", Status.PULL_OFFSET_MOVED, remark)
        if request.is_one_way:
            return None
        try:
            broker.offsets.save_one(claim.cursor)
        except Refusal as refusal:  # Consuming goes on while the log takes nothing.
            raise Refusal(
                refusal.status, f"it holds now, but may or may not last: {refusal.remark}"
            ) from None
        if not broker.journal.is_writable:
            return request.reply()
        # A repeated commit appends nothing, and the first may not be stable yet.
        connection.send_when_decided(WaitingCommand(broker.store.log.end, request.reply()))
        return None

    def _claim(self, connection: Connection, request: Command) -> ClaimedPosition:
        broker, peer = self._broker, self._peers.of(connection)
        queue = broker.topics.get(request.text("topic")).queue(request.int32("queueId"))
        group, offset = request.text("consumerGroup"), request.int64("commitOffset")
        reader = self._positions.reader(peer)
        self._positions.check_group_remains(reader, group, queue)
        cursor = broker.offsets.cursor(broker.groups.get(group).group_name, queue.topic, queue.queue_id)
        claim = ClaimedPosition(reader, cursor, queue, offset, request.fields.get(GENERATION, ""))
        # Java and Go commit one-way, and may do so before their first heartbeat. Tools wait for a reply.
        claim.is_managed = request.is_one_way or broker.clients.member(group, peer) is not None
        return claim
