"""Heartbeats, group membership and queue locks."""

from liftmq.broker.broker import Broker
from liftmq.broker.clients import check_client_id
from liftmq.broker.filters import filter_for
from liftmq.protocol import fastjson
from liftmq.protocol.bodies import ClientConfigCheck, ConsumerIdList, Heartbeat, LockRequest, LockResult
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.command import Command
from liftmq.protocol.errors import Refusal, quoted
from liftmq.remoting.connection import Connection, Handler, UnstableCommand
from liftmq.remoting.peers import Peers
from liftmq.store.queues import Queue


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

    def heartbeat(self, connection: Connection, request: Command) -> Command:
        beat = fastjson.decode(request.body, Heartbeat)
        peer = self._peers.of(connection)
        self._broker.clients.heartbeat(peer, beat, request.language, request.version, connection.account)
        # A reply that does not offer the short form of heartbeat keeps clients sending whole ones.
        return request.reply({"IS_SUB_CHANGE": "true"} if beat.without_sub else None)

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
        subscription = fastjson.decode(request.body, ClientConfigCheck).subscription_data
        filter_for(
            subscription.expression_type,
            subscription.sub_string,
            self._broker.settings.enable_property_filter,
        )
        return request.reply()

    def lock(self, connection: Connection, request: Command) -> None:
        commit_log = self._broker.store.log
        log_end = commit_log.end
        wanted = fastjson.decode(request.body, LockRequest)
        check_client_id(wanted.client_id)
        group = self._broker.groups.get(wanted.consumer_group).group_name
        granted = []
        for each in wanted.mq_set or ():
            queue = self._existing_queue(each.topic, each.queue_id)
            if queue is not None and self._broker.locks.acquire(group, wanted.client_id, queue):
                granted.append(each)
        if commit_log.end > log_end:
            self._locked_through = commit_log.end
        if not request.is_one_way:  # A renewal appends nothing, and the lock may not be stable yet.
            needed = max(self._locked_through, self._broker.epochs.current_start) if granted else 0
            reply = request.reply(body=fastjson.encode(LockResult(granted)))
            connection.send_when_stable(UnstableCommand(needed, reply))

    def _existing_queue(self, topic_name: str, queue_id: int) -> Queue | None:
        topic = self._broker.topics.find(topic_name)
        return topic.queue(queue_id) if topic is not None and 0 <= queue_id < topic.queue_count else None

    def unlock(self, connection: Connection, request: Command) -> Command:
        held = fastjson.decode(request.body, LockRequest)
        for each in held.mq_set or ():
            self._broker.locks.release(held.consumer_group, held.client_id, each.topic, each.queue_id)
        return request.reply()
