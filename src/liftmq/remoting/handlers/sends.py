"""Sends: the hottest path, so the usual acknowledgement is written straight into the output buffer."""

from librt.strings import BytesWriter, read_i8, write_i64_be
from mypy_extensions import i64, mypyc_attr

from liftmq.broker.core.jobs import Job, Jobs
from liftmq.broker.growth.router import Diverted
from liftmq.broker.metadata.topics import Topic, Topics
from liftmq.broker.produce.put_result import PutResult
from liftmq.broker.produce.sending import Sending
from liftmq.cluster.growth_relay import GrowthRelay
from liftmq.protocol.codes import Request, Status, SysFlag
from liftmq.protocol.errors import MalformedError, Refusal, Unfinished
from liftmq.protocol.message.batch import decode_batch, has_more_entries_than
from liftmq.protocol.message.hosts import offset_message_id
from liftmq.protocol.message.record import Message
from liftmq.protocol.remoting.command import RESPONSE, Command
from liftmq.protocol.remoting.frames import begin_reply, end_reply, with_fields, write_decimal, write_frame
from liftmq.protocol.remoting.json_header import encode_json
from liftmq.protocol.remoting.send_fields import send_fields_of
from liftmq.protocol.remoting.send_header import ScannedSend, read_send_header
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.front import as_refusal
from liftmq.remoting.waiting import WaitingCommand, WaitingReply
from liftmq.store.store import Store


def _write_hex(out: BytesWriter, number: i64) -> None:
    """Eight digits for the low 32 bits: each nibble gets a byte of its own, and all become text at once."""
    word = (number & 0xFFFF | (number & 0xFFFF_0000) << 16) & 0x0000_FFFF_0000_FFFF
    word = (word | word << 8) & 0x00FF_00FF_00FF_00FF
    word = (word | word << 4) & 0x0F0F_0F0F_0F0F_0F0F
    letters = (word + 0x0606_0606_0606_0606) >> 4 & 0x0101_0101_0101_0101
    write_i64_be(out, word + 0x3030_3030_3030_3030 + 7 * letters)


def _needs_no_escape(text: bytes) -> bool:
    for at in range(i64(len(text))):
        byte = i64(read_i8(text, at))
        if byte < 0x20 or byte == 0x22 or byte == 0x5C:
            return False
    return True


class SendReplyFormat:
    """What all of one broker's acknowledgements share."""

    def __init__(self, host: bytes, fields: dict[str, str]) -> None:
        self.host = host
        self.fields = fields
        self.host_hex = host.hex().upper().encode()
        self.opening = b'{"code":0,"extFields":' + encode_json(fields)[:-1] + b',"msgId":"'


@mypyc_attr(acyclic=True)
class SendReply(WaitingReply):
    """The answer to a send, which waits in its connection until the high watermark reaches `log_end`.

    `write` is the fast form of `command`, and the two must say the same.
    """

    def __init__(self, log_end: int, form: SendReplyFormat, request: Command, result: PutResult) -> None:
        super().__init__(log_end)
        self._form = form
        self._opaque = request.opaque
        self._is_binary = request.binary
        self._result = result

    def write(self, out: BytesWriter) -> None:
        result = self._result
        is_usual = not self._is_binary and self._opaque >= 0 and result.recall_handle is None
        if not is_usual or not _needs_no_escape(result.message_id):
            write_frame(out, self.command(Status.SUCCESS))
            return
        start = begin_reply(out)
        out.write(self._form.opening)
        self._write_offset_id(out, result.log_offset)
        if result.batch_offsets is not None:
            for log_offset in result.batch_offsets:
                out.append(44)  # A comma.
                self._write_offset_id(out, log_offset)
        out.write(b'","queueId":"')
        write_decimal(out, result.queue_id)
        out.write(b'","queueOffset":"')
        write_decimal(out, result.queue_offset)
        if len(result.message_id) > 0:
            out.write(b'","transactionId":"')
            out.write(result.message_id)
        out.write(b'"}')
        end_reply(out, start, self._opaque, 0)

    def _write_offset_id(self, out: BytesWriter, log_offset: i64) -> None:
        out.write(self._form.host_hex)
        _write_hex(out, log_offset >> 32)
        _write_hex(out, log_offset)

    def is_for_send(self) -> bool:
        return True

    def write_failure(self, out: BytesWriter, status: int, remark: str) -> None:
        if status != Status.SYSTEM_ERROR:  # The message is stored, and the status says how safely.
            write_frame(out, self.command(status))
            return
        remark = f"the message may or may not be stored: {remark}"
        write_frame(
            out,
            Command(Status.SYSTEM_ERROR, None, b"", remark, self._opaque, RESPONSE, binary=self._is_binary),
        )

    def command(self, status: int) -> Command:
        result = self._result
        offsets = [result.log_offset, *(result.batch_offsets or [])]
        fields = dict(self._form.fields)
        fields["msgId"] = ",".join([offset_message_id(self._form.host, offset) for offset in offsets])
        fields["queueId"] = str(result.queue_id)
        fields["queueOffset"] = str(result.queue_offset)
        if result.message_id:
            fields["transactionId"] = result.message_id.decode("utf-8", "replace")
        if result.recall_handle is not None:
            fields["recallHandle"] = result.recall_handle
        return Command(status, fields, b"", "", self._opaque, RESPONSE, binary=self._is_binary)


class _DivertedSend:
    """A Remoting client's `RelayedSend`."""

    def __init__(self, sends: "SendRequests", connection: Connection, request: Command) -> None:
        self.request = request
        self.born_host = connection.born_host
        self._sends = sends
        self._connection = connection

    def answer(self, reply: Command, log_end: int) -> None:
        self._connection.owed_replies -= 1
        if not self.request.is_one_way:
            self._connection.send_when_decided(WaitingCommand(log_end, reply))

    def resend(self) -> None:
        self._sends.send(self._connection, self.request)
        self._connection.owed_replies -= 1


class SendRequests:
    """Turns a send request into a call of `Sending`, and queues a `SendReply` for it.

    A long batch becomes a job, and a send that a growth diverts goes to the relay. Both are answered later.
    """

    def __init__(
        self,
        sending: Sending,
        topics: Topics,
        store: Store,
        jobs: Jobs,
        form: SendReplyFormat,
        relay: GrowthRelay,
    ) -> None:
        self._jobs = jobs
        self._relay = relay
        self._sending = sending
        self._topics = topics
        self._store = store
        self._form = form

    def handlers(self) -> dict[int, Handler]:
        return dict.fromkeys(
            (Request.SEND_MESSAGE, Request.SEND_MESSAGE_V2, Request.SEND_BATCH_MESSAGE), self._take
        )

    def _take(self, connection: Connection, request: Command) -> Command | None:
        self._send(connection, request, True)
        return None

    def send(self, connection: Connection, request: Command) -> Command | None:
        """Handle a send that has waited elsewhere. It never pauses, so such sends keep their order."""
        self._send(connection, request, False)
        return None

    def _send(self, connection: Connection, request: Command, may_pause: bool) -> None:
        try:
            result = self._store_or_start(connection, request, connection.born_host, may_pause)
        except Diverted as diverted:
            self._divert(connection, request, diverted)
            return
        if result is not None and not request.is_one_way:
            connection.send_when_decided(SendReply(self._store.log.end, self._form, request, result))

    def _divert(self, connection: Connection, request: Command, diverted: Diverted) -> None:
        self._relay.take(_DivertedSend(self, connection, with_fields(request)), diverted)
        connection.owed_replies += 1  # Only now, since `take` may refuse.

    def store(self, connection: Connection, request: Command, born_host: bytes | None = None) -> SendReply:
        """Store a send, and leave it to the caller when to queue the reply."""
        host = connection.born_host if born_host is None else born_host
        result = self._store_or_start(connection, request, host, False)
        assert result is not None
        return SendReply(self._store.log.end, self._form, request, result)

    def _store_or_start(
        self, connection: Connection, request: Command, born_host: bytes, may_pause: bool
    ) -> PutResult | None:
        """None if it is a long batch, which is answered later."""
        header = request.header if isinstance(request, ScannedSend) else read_send_header(request)
        topic = self._topics.find(header.topic) or self._create_topic(header.topic, with_fields(request))
        message = Message(
            request.body,
            header.properties,
            header.flag,
            header.sys_flag & SysFlag.BODY_MASK,
            header.born_time_ms,
            born_host,
            header.reconsume_times,
        )
        if header.is_batch:
            most = self._sending.most_at_once(topic)
            if may_pause and self._jobs.is_crowded and has_more_entries_than(message.body, most):
                raise Unfinished(Status.SYSTEM_BUSY, "the broker is working on other long requests")
            messages = self._unpack(message)
            if may_pause and len(messages) > most:
                self._start(
                    connection, request, self._sending.sending_batch(topic, header.queue_id, messages)
                )
                return None
            return self._sending.send_batch(topic, header.queue_id, messages)
        if topic.is_retry:
            max_retries = with_fields(request).int32(send_fields_of(request.code).max_retries, -1)
            return self._sending.send(topic, header.queue_id, message, max_retries)
        return self._sending.send(topic, header.queue_id, message)

    def _start(self, connection: Connection, request: Command, batch: Job[PutResult]) -> None:
        """The connection's later requests wait, so that its sends keep their order."""

        def done(outcome: PutResult | Exception) -> None:
            connection.release()
            try:
                if isinstance(outcome, Diverted):
                    self._divert(connection, request, outcome)
                elif isinstance(outcome, Exception):
                    raise outcome
                elif not request.is_one_way:
                    connection.send_when_decided(SendReply(self._store.log.end, self._form, request, outcome))
            except Exception as error:
                if not request.is_one_way:
                    connection.send(request.refuse(as_refusal(error, request)))

        connection.hold()
        try:
            self._jobs.start(batch, done)
        except Refusal:
            connection.release()
            raise

    def _create_topic(self, name: str, request: Command) -> Topic:
        names = send_fields_of(request.code)
        template = request.fields.get(names.template, "")
        return self._sending.create_topic(name, template, request.int32(names.template_queues, 4))

    def _unpack(self, batch: Message) -> list[Message]:
        self._sending.check_batch(batch)
        try:
            return decode_batch(batch.body, batch.sys_flag, batch.born_time_ms, batch.born_host)
        except MalformedError as error:
            raise Refusal(Status.MESSAGE_ILLEGAL, str(error)) from None
