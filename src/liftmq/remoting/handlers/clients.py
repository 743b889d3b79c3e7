"""Heartbeats, group membership and queue locks."""

from collections.abc import Callable
from typing import Final

from liftmq.broker.consume.positions import Positions
from liftmq.broker.core.epochs import Epochs
from liftmq.broker.core.jobs import Job, Jobs, at_once
from liftmq.broker.filter.filters import filter_for
from liftmq.broker.metadata.clients import Clients, check_client_id
from liftmq.broker.metadata.groups import Groups
from liftmq.broker.metadata.locks import QueueLocks
from liftmq.broker.metadata.topics import Topics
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
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.front import as_refusal
from liftmq.remoting.peers import Peers
from liftmq.remoting.waiting import WaitingCommand
from liftmq.store.index.consume_queue import ConsumeQueue
from liftmq.store.log.commit_log import CommitLog

# Enough for a heartbeat of 4,096 groups, or a lock on each of a topic's 16,384 queues.
MAX_BODY: Final = 3 * 1024 * 1024
# A request of up to this size is answered at once, and so needs no place among the long ones.
_SMALL_BODY: Final = 8 * 1024


def _run(
    jobs: Jobs, connection: Connection, request: Command, job: Job[Command], send: Callable[[Command], None]
) -> None:
    """A large request becomes a job. `send` is given the reply, unless the request fails."""

    def done(outcome: Command | Exception) -> None:
        if request.is_one_way:
            return
        if isinstance(outcome, Exception):
            connection.send(request.refuse(as_refusal(outcome, request)))
        else:
            send(outcome)

    if len(request.body) > _SMALL_BODY:
        jobs.start(job, done)
    else:
        done(at_once(job))


class ClientRequests:
    """Clients join and leave their groups, and ask who else is in them."""

    def __init__(
        self,
        clients: Clients,
        groups: Groups,
        positions: Positions,
        jobs: Jobs,
        peers: Peers,
        allow_sql: bool,
    ) -> None:
        self._clients = clients
        self._groups = groups
        self._positions = positions
        self._jobs = jobs
        self._peers = peers
        self._allow_sql = allow_sql

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.HEART_BEAT: self.heartbeat,
            Request.UNREGISTER_CLIENT: self.unregister,
            Request.GET_CONSUMER_LIST_BY_GROUP: self.list_consumers,
            Request.CHECK_CLIENT_CONFIG: self.check_subscription,
        }

    def on_close(self, connection: Connection) -> None:
        if peer := self._peers.forget(connection):
            self._positions.disconnect(peer)
            self._clients.disconnect(peer)

    def heartbeat(self, connection: Connection, request: Command) -> None:
        beat = fastjson.decode_small(request.body, Heartbeat, MAX_BODY)
        peer = self._peers.of(connection)
        if beat.consumer_data_set:
            self._positions.consumer(peer)  # So that it can be told of a reset.
        steps = self._clients.take_heartbeat(
            peer, beat, request.language, request.version, connection.account
        )

        def job() -> Job[Command]:
            for _ in steps:
                yield
                if connection.closed:  # Closing took it out of its groups, and it must not join more.
                    break
            # A reply that does not offer the short form of heartbeat keeps clients sending whole ones.
            return request.reply({"IS_SUB_CHANGE": "true"} if beat.without_sub else None)

        _run(self._jobs, connection, request, job(), connection.send)

    def unregister(self, connection: Connection, request: Command) -> Command:
        peer = self._peers.of(connection)
        self._clients.leave(peer, False, request.fields.get("producerGroup", ""))
        self._clients.leave(peer, True, request.fields.get("consumerGroup", ""))
        return request.reply()

    def list_consumers(self, connection: Connection, request: Command) -> Command:
        group = request.text("consumerGroup")
        ids = self._clients.consumer_ids(group)
        if not ids:
            self._groups.check_usable(group)
            raise Refusal(Status.SYSTEM_ERROR, f"no consumer of the group {quoted(group)} is online")
        return request.reply(body=fastjson.encode(ConsumerIdList(ids)))

    def check_subscription(self, connection: Connection, request: Command) -> Command:
        subscription = fastjson.decode_small(request.body, ClientConfigCheck).subscription_data
        filter_for(subscription.expression_type, subscription.sub_string, self._allow_sql)
        return request.reply()


class LockRequests:
    """Orderly consumers lock the queues that they read."""

    def __init__(
        self, locks: QueueLocks, topics: Topics, groups: Groups, epochs: Epochs, log: CommitLog, jobs: Jobs
    ) -> None:
        self._locks = locks
        self._topics = topics
        self._groups = groups
        self._epochs = epochs
        self._log = log
        self._jobs = jobs
        self._locked_through = 0  # The log's end after the last lock that was journalled.

    def handlers(self) -> dict[int, Handler]:
        return {Request.LOCK_BATCH_MQ: self.lock, Request.UNLOCK_BATCH_MQ: self.unlock}

    def lock(self, connection: Connection, request: Command) -> None:
        wanted = fastjson.decode_small(request.body, LockRequest, MAX_BODY)
        check_client_id(wanted.client_id)
        queues = wanted.mq_set or []
        granted: list[MessageQueue] = []

        def job() -> Job[Command]:
            log_end = self._log.end
            group = self._groups.get(wanted.consumer_group).group_name
            for each in queues:
                queue = self._existing_queue(each.topic, each.queue_id)
                if queue is not None and self._locks.acquire(group, wanted.client_id, queue, len(queues) > 1):
                    granted.append(each)
                if self._log.end > log_end:
                    self._locked_through = self._log.end
                yield
                log_end = self._log.end
            return request.reply(body=fastjson.encode(LockResult(granted)))

        def send(reply: Command) -> None:
            # A renewal appends nothing, but the lock's own record may still be past the high watermark.
            needed = max(self._locked_through, self._epochs.current_start) if granted else 0
            connection.send_when_decided(WaitingCommand(needed, reply))

        _run(self._jobs, connection, request, job(), send)

    def _existing_queue(self, topic_name: str, queue_id: int) -> ConsumeQueue | None:
        topic = self._topics.find(topic_name)
        return topic.queue(queue_id) if topic is not None and 0 <= queue_id < topic.queue_count else None

    def unlock(self, connection: Connection, request: Command) -> None:
        held = fastjson.decode_small(request.body, LockRequest, MAX_BODY)

        def job() -> Job[Command]:
            for each in held.mq_set or ():
                self._locks.release(held.consumer_group, held.client_id, each.topic, each.queue_id)
                yield
            return request.reply()

        _run(self._jobs, connection, request, job(), connection.send)
