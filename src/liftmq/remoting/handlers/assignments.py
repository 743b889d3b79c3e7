"""For Java clients that leave it to a broker which queues they read, and whether they pull or pop."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Final

from liftmq.broker.metadata.clients import Clients
from liftmq.broker.metadata.request_modes import RequestModes
from liftmq.cluster.worker_links import WorkerLinks
from liftmq.net.routes import readable_queues
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.allocation import allocate
from liftmq.protocol.bodies.common import MessageQueue
from liftmq.protocol.bodies.pop import Assignment, AssignmentQuery, Assignments, ModeSetting
from liftmq.protocol.bodies.routes import TopicRoute
from liftmq.protocol.codes import Request, Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.extensions.pop import ALL_QUEUES
from liftmq.protocol.names import check_group_name, check_topic_name
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler

MAX_PENDING: Final = 4096
_STRATEGIES: Final = ("AVG", "AVG_BY_CIRCLE")


@dataclass
class AssignmentRequests:
    """Shares a topic's queues out among a group's members, as those members would otherwise do themselves."""

    _modes: RequestModes
    _clients: Clients
    _route_of: Callable[[str], Awaitable[TopicRoute | None]]
    _workers: WorkerLinks
    _pending: set[asyncio.Task[None]] = field(default_factory=set)

    def handlers(self) -> dict[int, Handler]:
        return {Request.QUERY_ASSIGNMENT: self.query, Request.SET_MESSAGE_REQUEST_MODE: self.set_mode}

    def set_mode(self, connection: Connection, request: Command) -> Command:
        setting = fastjson.decode(request.body, ModeSetting)
        self._modes.set(setting.consumer_group, setting.topic, setting.mode == "POP")
        self._workers.mode_changed(setting.consumer_group, setting.topic)
        for peer in list(self._clients.consumers.get(setting.consumer_group, ())):
            peer.ask_to_rebalance(setting.consumer_group)
        return request.reply()

    def query(self, connection: Connection, request: Command) -> None:
        """A client asks any one broker about all of them, so the answer waits for a name server."""
        query = fastjson.decode(request.body, AssignmentQuery)
        check_group_name(query.consumer_group)
        check_topic_name(query.topic)
        if len(self._pending) >= MAX_PENDING:
            raise Refusal(Status.SYSTEM_BUSY, f"{MAX_PENDING} assignments already wait for a name server")
        query.client_id, query.strategy_name = query.client_id[:256], query.strategy_name[:256]
        if not request.is_one_way:
            task = asyncio.create_task(self._answer(connection, request.reply(), query))
            self._pending.add(task)
            task.add_done_callback(self._pending.discard)

    async def _answer(self, connection: Connection, reply: Command, query: AssignmentQuery) -> None:
        route = await self._route_of(query.topic)
        try:
            found = None if route is None else self._assign(query, readable_queues(query.topic, route))
            connection.send(reply.reply(body=fastjson.encode(Assignments(found))))
        except Refusal as refusal:
            connection.send(reply.refuse(refusal))

    def _assign(self, query: AssignmentQuery, queues: list[MessageQueue]) -> list[Assignment] | None:
        if query.message_model == "BROADCASTING":
            return [Assignment(queue, "PULL") for queue in queues]
        if self._modes.is_pop(query.consumer_group, query.topic):
            brokers = sorted({queue.broker_name for queue in queues})
            return [Assignment(MessageQueue(name, ALL_QUEUES, query.topic), "POP") for name in brokers]
        if query.strategy_name not in _STRATEGIES:
            raise Refusal(
                Status.INVALID_PARAMETER,
                f"a broker shares queues by {' or '.join(_STRATEGIES)}, not {quoted(query.strategy_name)}: "
                "leave clientRebalance on",
            )
        members = self._clients.consumer_ids(query.consumer_group)
        if query.client_id not in members:
            return None
        if query.strategy_name == "AVG":
            return [Assignment(queue, "PULL") for queue in allocate(queues, members, query.client_id)]
        return [Assignment(queue, "PULL") for queue in queues[members.index(query.client_id) :: len(members)]]
