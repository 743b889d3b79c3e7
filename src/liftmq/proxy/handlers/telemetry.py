"""The stream on which a client is given its settings, and its heartbeats and farewell."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Final

from google.protobuf.message import DecodeError

from liftmq.protocol.bodies.common import GroupConfig
from liftmq.protocol.errors import Refusal
from liftmq.proxy import wire
from liftmq.proxy.backend.cache import Spawn
from liftmq.proxy.backend.clients import MAX_TOPICS, Client, Clients, Wish
from liftmq.proxy.backend.directory import Directory, is_passing
from liftmq.proxy.backend.renewals import Renewals
from liftmq.proxy.codec.backoff import SEND_BACKOFF, retry_backoff
from liftmq.proxy.codec.decoder import millis
from liftmq.proxy.codec.encoder import set_time
from liftmq.proxy.codec.failures import OK, Failure, group_name, status_of, topic_name
from liftmq.proxy.grpc.headers import GrpcStatus
from liftmq.proxy.grpc.http2 import Call
from liftmq.proxy.handlers.receives import MAX_COUNT, PUSH_WAIT, wish_of

_MAX_UNANSWERED: Final = 64
_RETRY_SECONDS: Final = 0.25

_DONE: Final = wire.Reply(status=OK)


class Telemetry:
    def __init__(
        self, clients: Clients, directory: Directory, renewals: Renewals, max_body: int, spawn: Spawn
    ) -> None:
        self._clients = clients
        self._directory = directory
        self._renewals = renewals
        self._max_body = max_body
        self._spawn = spawn

    async def heartbeat(self, call: Call, client: Client, beat: wire.Beat) -> wire.Reply:
        if beat.group.name and beat.role != wire.PRODUCER:
            self._clients.note_group(client, group_name(beat.group))
            client.is_push = beat.role == wire.PUSH_CONSUMER
        return _DONE

    async def farewell(self, call: Call, client: Client, farewell: wire.Farewell) -> wire.Reply:
        self._clients.clear(client)
        self._renewals.give_back_all(client)
        return _DONE

    def open(self, call: Call) -> None:
        """The stream counts from now, since Python reopens one and sends nothing on it for minutes."""
        try:
            client = self._clients.caller(call)
        except Failure as failure:
            is_denied = failure.code == wire.UNAUTHORIZED
            call.fail(GrpcStatus.UNAUTHENTICATED if is_denied else GrpcStatus.INVALID_ARGUMENT, str(failure))
            return
        streams = client.streams
        streams[call] = None
        self._clients.changed.add(client)
        unanswered: list[tuple[wire.Settings, int]] = []

        def on_message(_: Call, data: bytes) -> None:
            try:
                signal = wire.Signal.FromString(data)
            except DecodeError:
                call.fail(GrpcStatus.INVALID_ARGUMENT, "the command is not valid protobuf")
                return
            if not signal.HasField("settings"):  # An answer to a question that liftmq never asks.
                return
            if call.connection.is_congested or len(unanswered) >= _MAX_UNANSWERED:
                call.fail(GrpcStatus.RESOURCE_EXHAUSTED, "settings come faster than they are answered")
                return
            unanswered.append((signal.settings, len(data)))
            call.connection.count_served(len(data))
            if len(unanswered) == 1:
                self._spawn(self._answer_all(call, client, unanswered))

        def on_close(is_complete: bool) -> None:
            del streams[call]
            self._clients.changed.add(client)

        call.on_message, call.on_close = on_message, on_close
        call.on_input_over = lambda _: None if unanswered else call.end()

    async def _answer_all(
        self, call: Call, client: Client, unanswered: list[tuple[wire.Settings, int]]
    ) -> None:
        while unanswered:
            try:
                answer = await self._answer(call, client, unanswered[0][0])
                call.write([wire.Signal(status=OK, settings=answer).SerializeToString()])
            except Failure as failure:
                call.fail(GrpcStatus.INVALID_ARGUMENT, status_of(failure).text)
            finally:
                call.connection.count_served(-unanswered.pop(0)[1])
        if call.is_input_over:
            call.end()

    async def _answer(self, call: Call, client: Client, asked: wire.Settings) -> wire.Settings:
        if asked.role > wire.SIMPLE_CONSUMER:
            raise Failure(wire.UNSUPPORTED, "liftmq serves producers, push consumers and simple consumers")
        if millis(asked.request_timeout) > 0:
            client.request_timeout = millis(asked.request_timeout) / 1000
        answer = wire.Settings()
        answer.CopyFrom(asked)
        answer.metrics.Clear()
        answer.metrics.SetInParent()
        if asked.HasField("consuming"):
            await self._settle_consumer(call, client, answer)
            return answer
        for name in asked.producing.topics[:MAX_TOPICS]:
            self._clients.note_producer(client, topic_name(name))
        answer.producing.max_body = self._max_body
        answer.producing.checks_kind = True
        answer.backoff.CopyFrom(SEND_BACKOFF)
        return answer

    async def _settle_consumer(self, call: Call, client: Client, settings: wire.Settings) -> None:
        consuming = settings.consuming
        group = group_name(consuming.group)
        wishes: dict[str, Wish] = {}
        pacer = call.connection.front.pacer
        for each in consuming.wishes[:MAX_TOPICS]:
            wishes[topic_name(each.topic)] = await wish_of(each.filter, pacer)
            await pacer.wait_for_time()
        config = await self._config(call, client, group, list(wishes))
        client.is_push = settings.role == wire.PUSH_CONSUMER
        if not call.is_over:
            self._clients.replace_wishes(client, group, wishes)
        consuming.is_ordered = config.consume_message_orderly
        # Go works on through a batch while it retries a message of it, which would break the order.
        consuming.batch = 1 if consuming.is_ordered and client.language == "GO" else MAX_COUNT
        if client.is_push:
            set_time(consuming.wait, PUSH_WAIT)
        version = call.headers.version.decode("latin-1")
        settings.backoff.CopyFrom(retry_backoff(config, client.language, version))

    async def _config(self, call: Call, client: Client, group: str, topics: list[str]) -> GroupConfig:
        """A refusal is left for the first receive to report: some SDKs would wait for settings for ever.

        A push consumer decides once whether to keep order, so there is no guessing while brokers are away.
        """
        is_ordered = False
        found: dict[str, wire.Kind | None] = {}
        while not call.is_over:
            try:
                for name in topics:
                    if client.may_consume(group, name):
                        with _unless_lasting():
                            found[name] = (await self._directory.topic(name, client.may_publish(name))).kind
                # A new group is ordered if any of its topics is.
                for name in sorted(found, key=lambda name: found[name] != wire.FIFO):
                    is_ordered |= found[name] == wire.FIFO
                    with _unless_lasting():
                        return await self._directory.groups.get((group, name), max_age=0)
                break
            except Refusal:
                await asyncio.sleep(_RETRY_SECONDS)
        return GroupConfig(group, consume_message_orderly=is_ordered)


@contextlib.contextmanager
def _unless_lasting() -> Iterator[None]:
    """Lets only a passing refusal through."""
    try:
        yield
    except Refusal as refusal:
        if is_passing(refusal):
            raise
