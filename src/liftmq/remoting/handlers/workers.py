"""What the other workers of a broker ask of this one."""

from liftmq.broker.core.jobs import Jobs
from liftmq.broker.metadata.spanning import Spanning
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.codes import Request
from liftmq.protocol.extensions.workers import Offer, Shortfall
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.admin.late_replies import LateReplies
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.front import as_refusal
from liftmq.remoting.replies import json_reply


class WorkerRequests:
    """The receiving end of `cluster.worker_links`."""

    def __init__(self, spanning: Spanning, jobs: Jobs, replies: LateReplies) -> None:
        self._spanning = spanning
        self._jobs = jobs
        self._replies = replies

    def handlers(self) -> dict[int, Handler]:
        return {Request.OFFER_TO_WORKER: self.take_up}

    def take_up(self, connection: Connection, request: Command) -> None:
        """The reply waits for the name servers, so that a new topic's first route has every worker."""

        def done(outcome: Shortfall | Exception) -> None:
            connection.owed_replies -= 1
            if request.is_one_way:
                return
            if isinstance(outcome, Exception):
                connection.send(request.refuse(as_refusal(outcome, request)))
            elif reply := self._replies.send(connection, request, json_reply(request, outcome)):
                connection.send_after_writes(reply)

        self._jobs.start(self._spanning.take_up(fastjson.decode(request.body, Offer)), done)
        connection.owed_replies += 1
