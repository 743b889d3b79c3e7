"""Administration requests about consumer groups: their settings and their offsets."""

from liftmq.broker.access_rules import Right
from liftmq.broker.broker import Broker
from liftmq.broker.stats import GROUP_GET_NUMS, MINUTE
from liftmq.protocol import fastjson
from liftmq.protocol.admin_bodies import GroupList, LeaseProgress, QueueProgress
from liftmq.protocol.bodies import GroupConfig, MessageQueue
from liftmq.protocol.codes import Request
from liftmq.protocol.command import Command
from liftmq.remoting.admin_broker import asked_topics, data_version, json_reply, possible_topic
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.peers import RemotePeer
from liftmq.store.queues import Queue


class GroupAdminRequests:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.UPDATE_AND_CREATE_SUBSCRIPTION_GROUP: self.update,
            Request.DELETE_SUBSCRIPTION_GROUP: self.delete,
            Request.GET_SUBSCRIPTION_GROUP_CONFIG: self.group,
            Request.QUERY_TOPIC_CONSUME_BY_WHO: self.groups_of_topic,
            Request.GET_CONSUME_STATS: self.progress,
            Request.GET_ALL_CONSUMER_OFFSET: self.all_offsets,
            Request.INVOKE_BROKER_TO_RESET_OFFSET: self.reset,
        }

    def update(self, connection: Connection, request: Command) -> Command:
        self._broker.groups.update(fastjson.decode(request.body, GroupConfig))
        return request.reply()

    def delete(self, connection: Connection, request: Command) -> Command:
        # Version 4 calls the field removeOffset.
        with_offsets = request.boolean("cleanOffset") or request.boolean("removeOffset")
        self._broker.groups.delete(request.text("groupName"), with_offsets)
        return request.reply()

    def group(self, connection: Connection, request: Command) -> Command:
        return json_reply(request, self._broker.groups.existing(request.text("group")))

    def groups_of_topic(self, connection: Connection, request: Command) -> Command:
        topic = possible_topic(request.text("topic"))
        account, groups = connection.account, self._broker.progress.groups_of(topic)
        return json_reply(request, GroupList([g for g in groups if not account or account.may_use_group(g)]))

    def progress(self, connection: Connection, request: Command) -> Command:
        broker, group = self._broker, request.text("consumerGroup")
        asked = [possible_topic(name) for name in asked_topics(request)]
        broker.stats.refresh()
        table: dict[MessageQueue, QueueProgress] = {}
        rate = 0.0
        for topic in asked or broker.progress.topics_of(group):
            if connection.account and not connection.account.may_use_topic(topic, Right.EITHER):
                continue
            for each in broker.progress.standings(group, topic):
                leases = each.leases
                table[self._named(each.queue)] = QueueProgress(
                    *(each.queue.visible, each.committed, each.pulled, each.last_stored or 0),
                    LeaseProgress(each.lag, leases.in_flight, leases.retrying) if leases else None,
                    each.oldest_stored or 0,
                )
            if meter := broker.stats.meter(GROUP_GET_NUMS, f"{topic}@{group}"):
                rate += meter.read(broker.stats.uptime, MINUTE)[1]
        return json_reply(request, {"consumeTps": rate, "offsetTable": fastjson.bare_keys(table)})

    def all_offsets(self, connection: Connection, request: Command) -> Command:
        offsets: dict[str, dict[int, int]] = {}
        for cursor in self._broker.offsets.all():
            if cursor.committed >= 0:
                offsets.setdefault(f"{cursor.topic}@{cursor.group}", {})[cursor.queue_id] = cursor.committed
        table = {key: fastjson.bare_keys(queues) for key, queues in offsets.items()}
        return json_reply(request, {"dataVersion": data_version(self._broker), "offsetTable": table})

    def reset(self, connection: Connection, request: Command) -> Command:
        progress, group = self._broker.progress, request.text("group")
        queue_id, offset = request.int32("queueId", -1), request.int64("offset", -1)
        is_one_queue = queue_id >= 0
        targets = progress.targets(
            *(group, request.text("topic"), request.int64("timestamp")),
            queue_id=queue_id if is_one_queue else None,
            offset=offset if is_one_queue and offset != -1 else None,
            # mqadmin leaves isForce off when it names a queue, whichever way it means to move.
            force=is_one_queue or request.boolean("isForce"),
        )
        is_broadcasting = progress.is_broadcasting(group)
        if not is_broadcasting:
            targets = progress.reset(group, targets)
        table = {self._named(queue): target for queue, target in targets.items()}
        if is_broadcasting:
            self._tell_members(request, table)
        return json_reply(request, {"offsetTable": fastjson.bare_keys(table)})

    def _tell_members(self, request: Command, table: dict[MessageQueue, int]) -> None:
        """Broadcasting members keep their own offsets, so each has to move itself."""
        group, offsets = request.text("group"), {queue.queue_id: offset for queue, offset in table.items()}
        for member in self._broker.clients.consumers[group].values():
            if isinstance(member.peer, RemotePeer):
                member.peer.tell_reset(group, request.text("topic"), offsets, member.language)

    def _named(self, queue: Queue) -> MessageQueue:
        return MessageQueue(self._broker.settings.broker_name, queue.queue_id, queue.topic)
