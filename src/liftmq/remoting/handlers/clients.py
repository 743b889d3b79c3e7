"""Heartbeats, group membership and queue locks."""

from collections.abc import Callable
from typing import Final

from liftmq.broker.broker import Broker
from liftmq.broker.core.jobs import Job, at_once
from liftmq.broker.filter.filters import filter_for
from liftmq.broker.metadata.clients import check_client_id
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.common import (
    ClientConfigCheck,
    ConsumerIdList,
    Heartbeat,
    LockRequest,
    LockResult,
    MessageQueue,
)
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler, WaitingCommand
from liftmq.remoting.front import as_refusal
from liftmq.remoting.peers import Peers
from liftmq.store.index.consume_queue import ConsumeQueue

# Enough for a heartbeat of 4,096 groups, or a lock on each of a topic's 16,384 queues.
MAX_BODY: Final = 3 * 1024 * 1024
# A request of up to this size is answered at once, and so needs no place among the long ones.
_SMALL_BODY: Final = 8 * 1024


class ClientRequests:
    def __init__(self, broker: Broker, peers: Peers) -> None:
        self._broker = broker
        self._locked_through = 0
        self._peers = peers

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.HEART_BEAT: self.heartbeat,
            Request.UNREGISTER_CLIENT: self.unregister,
            Request.GET_CONSUMER_LIST_BY_GROUP: self.list_consumers,
            Request.CHECK_CLIENT_CONFIG: self.check_subscription,
            Request.LOCK_BATCH_MQ: self.lock,
            Request.UNLOCK_BATCH_MQ: self.unlock,
        }

    def on_close(self, connection: Connection) -> None:
        if peer := self._peers.forget(connection):
            self._broker.positions.disconnect(peer)
            self._broker.clients.disconnect(peer)

    def _run(
        self, connection: Connection, request: Command, job: Job[Command], send: Callable[[Command], None]
    ) -> None:
        def done(outcome: Command | Exception) -> None:
            if request.is_one_way:
                return
            if isinstance(outcome, Exception):
                connection.send(request.refuse(as_refusal(outcome, request)))
            else:
                send(outcome)

        if len(request.body) > _SMALL_BODY:
            self._broker.jobs.start(job, done)
        else:
            done(at_once(job))

    def heartbeat(self, connection: Connection, request: Command) -> None:
        beat = fastjson.decode_small(request.body, Heartbeat, MAX_BODY)
        clients, peer = self._broker.clients, self._peers.of(connection)
        if beat.consumer_data_set:
            self._broker.positions.reader(peer)  # So that it can be told of a reset.
        steps = clients.take_heartbeat(peer, beat, request.language, request.version, connection.account)

        def job() -> Job[Command]:
            for _ in steps:
                yield
                if connection.closed:  # What it had joined, it has left.
                    break
            # A reply that does not offer the short form of heartbeat keeps clients sending whole ones.
            return request.reply({"IS_SUB_CHANGE": "true"} if beat.without_sub else None)

        self._run(connection, request, job(), connection.send)

    def unregister(self, connection: Connection, request: Command) -> Command:
        peer = self._peers.of(connection)
        self._broker.clients.leave(peer, False, request.fields.get("producerGroup", ""))
        self._broker.clients.leave(peer, True, request.fields.get("consumerGroup", ""))
        return request.reply()

    def list_consumers(self, connection: Connection, request: Command) -> Command:
        group = request.text("consumerGroup")
        ids = self._broker.clients.consumer_ids(group)
        if not ids:
            self._broker.groups.check_usable(group)
            raise Refusal(Status.SYSTEM_ERROR, f"no consumer of the group {quoted(group)} is online")
        return request.reply(body=fastjson.encode(ConsumerIdList(ids)))

    def check_subscription(self, connection: Connection, request: Command) -> Command:
        subscription = fastjson.decode_small(request.body, ClientConfigCheck).subscription_data
        filter_for(
            subscription.expression_type,
            subscription.sub_string,
            self._broker.settings.enable_property_filter,
        )
        return request.reply()

    def lock(self, connection: Connection, request: Command) -> None:
        broker = self._broker
        wanted = fastjson.decode_small(request.body, LockRequest, MAX_BODY)
        check_client_id(wanted.client_id)
        queues = wanted.mq_set or []
        granted: list[MessageQueue] = []

        def job() -> Job[Command]:
            log_end = broker.store.log.end
            group = broker.groups.get(wanted.consumer_group).group_name
            for each in queues:
                queue = self._existing_queue(each.topic, each.queue_id)
                if queue is not None and broker.locks.acquire(
                    group, wanted.client_id, queue, len(queues) > 1
                ):
                    granted.append(each)
                if broker.store.log.end > log_end:
                    self._locked_through = broker.store.log.end
                yield
                log_end = broker.store.log.end
            return request.reply(body=fastjson.encode(LockResult(granted)))

        def send(reply: Command) -> None:
            # A renewal appends nothing, and the lock may not be stable yet.
            needed = max(self._locked_through, broker.epochs.current_start) if granted else 0
            connection.send_when_decided(WaitingCommand(needed, reply))

        self._run(connection, request, job(), send)

    def _existing_queue(self, topic_name: str, queue_id: int) -> ConsumeQueue | None:
        topic = self._broker.topics.find(topic_name)
        return topic.queue(queue_id) if topic is not None and 0 <= queue_id < topic.queue_count else None

    def unlock(self, connection: Connection, request: Command) -> None:
        held = fastjson.decode_small(request.body, LockRequest, MAX_BODY)

        def job() -> Job[Command]:
            for each in held.mq_set or ():
                self._broker.locks.release(held.consumer_group, held.client_id, each.topic, each.queue_id)
                yield
            return request.reply()

        self._run(connection, request, job(), connection.send)
