"""gRPC calls on HTTP/2, in TLS or in the clear. libnghttp2 does the framing, HPACK and flow control."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Final

import ngh2
from librt.strings import BytesWriter, read_i32_be, write_i32_be
from ngh2 import ConnectionClosed, DataReceived, RequestReceived, StreamClosed

from liftmq.acl.rules import Account
from liftmq.clock import Clock
from liftmq.limited_log import LimitedLog
from liftmq.protocol.errors import MalformedError
from liftmq.protocol.message.hosts import NO_HOST, pack_host
from liftmq.proxy.grpc.headers import OPENING, SUCCESS, Fields, GrpcStatus, Headers, trailers_of
from liftmq.proxy.grpc.pacer import Pacer
from liftmq.remoting.connection import WRITE_HIGH_WATER, Tls, TlsSession, tls_session_for
from liftmq.remoting.front import IDLE_LIMIT_MS, MAX_BUFFERED

MAX_STREAMS: Final = 4096  # Of a connection. Its further calls wait in the client.
MAX_CALLS: Final = 100_000
MAX_HEADER_BYTES: Final = 16 * 1024
# Past this many bytes of requests that are being served, a connection's further ones wait in its socket.
MAX_SERVED = 16 * 1024 * 1024  # Not final, nor is the next, so that tests can lower them once compiled.
# Past this many bytes of unfinished requests and unread replies, its further calls are refused.
MAX_HELD = 64 * 1024 * 1024
_WINDOW: Final = 4 * 1024 * 1024
# Input is parsed this much at a time, so that the many small objects of its headers stay in the CPU's cache.
_SLICE: Final = 4096
_PREFIX: Final = 5  # A compression flag and a length go before each message.
_LIMITS: Final = ngh2.Configuration(
    max_inbound_header_list_size=MAX_HEADER_BYTES,
    max_inbound_header_count=128,
    # An honest client resets all its streams at once when their deadlines pass.
    stream_reset_rate_limit=(2 * MAX_STREAMS, 1000),
)

log = logging.getLogger(__name__)

OnMessage = Callable[["Call", bytes], None]


def _write_prefixed(out: BytesWriter, start: bytes, size: int) -> None:
    out.append(0)
    write_i32_be(out, size)
    out.write(start)


class Call:
    def __init__(self, connection: "Http2Connection", stream_id: int, fields: Fields) -> None:
        self.connection = connection
        self.headers = Headers(fields)
        self.is_over = False  # Nothing more can be written.
        self.is_input_over = False
        self.on_message: OnMessage | None = None
        self.on_input_over: Callable[[Call], None] | None = None
        self.on_close: Callable[[bool], None] | None = None  # Told whether all that was written has left.
        self._id = stream_id
        self._is_served = False
        self._served = 0
        self._is_opened = False
        self._chunks: list[bytes] = []
        self._size = 0
        self._needed = _PREFIX

    @property
    def timeout(self) -> float | None:
        """In seconds from the call's start, if the client has set one."""
        return self.headers.timeout()

    def begin_work(self, size: int) -> bool:
        """On its one request, of `size` bytes. It counts until it ends, even if the call is cancelled."""
        front = self.connection.front
        if front.serving >= MAX_CALLS:
            self.fail(GrpcStatus.RESOURCE_EXHAUSTED, f"the proxy is already serving {MAX_CALLS} calls")
            return False
        front.serving += 1
        self._is_served = True
        self.add_work(size)
        return True

    def add_work(self, size: int) -> None:
        self._served += size
        self.connection.count_served(size)

    def end_work(self) -> None:
        if self._is_served:
            self._is_served = False
            self.connection.front.serving -= 1
            self.add_work(-self._served)

    def answer(self, message: bytes) -> None:
        """The last of its reply."""
        self.write([message])
        self.end()
        self.end_work()

    def write(self, messages: list[bytes]) -> None:
        out = BytesWriter()
        for message in messages:
            _write_prefixed(out, message, len(message))
        self.write_bytes(out.getvalue())

    def begin_message(self, start: bytes, more: int) -> None:
        """Of a long message, whose `more` other bytes follow through `write_bytes`."""
        out = BytesWriter()
        _write_prefixed(out, start, len(start) + more)
        self.write_bytes(out.getvalue())

    def write_bytes(self, data: bytes) -> None:
        if self.is_over:
            return
        connection = self.connection
        try:
            if not self._is_opened:
                self._is_opened = True
                connection.h2.send_response(self._id, OPENING)
            connection.h2.send_data(self._id, data)
        except ngh2.NGH2Error:  # The client has reset the stream, which an event is about to say.
            self.is_over = True
        connection.schedule(len(data))

    def fail(self, status: GrpcStatus, text: str) -> None:
        self.end(trailers_of(status, text))

    def end(self, trailers: Fields = SUCCESS) -> None:
        if self.is_over:
            return
        self.is_over = True
        self.drop_input()
        try:
            if self._is_opened:
                self.connection.h2.send_trailers(self._id, trailers)
            else:
                self.connection.h2.send_response(self._id, OPENING + trailers, end_stream=True)
        except ngh2.NGH2Error:
            pass
        self.connection.schedule(0)

    def feed(self, data: bytes) -> None:
        connection = self.connection
        if self.is_over or self.on_message is None:
            return
        size = len(data) - _PREFIX
        if not self._chunks and size >= 0 and data[0] == 0 and int(read_i32_be(data, 1)) == size:
            self.on_message(self, data[_PREFIX:])  # Nearly always, one frame holds one message.
            return
        if not data:
            return
        self._chunks.append(data)
        self._size += len(data)
        connection.unfinished += len(data)
        if self._size >= self._needed:
            self._take_messages()
        elif connection.held() > connection.front.max_held:
            self.fail(GrpcStatus.RESOURCE_EXHAUSTED, "the connection has too much unfinished or unread")
        elif len(self._chunks) > 4096:  # Tiny frames would cost more than the bytes that are counted.
            self._chunks = [b"".join(self._chunks)]

    def _take_messages(self) -> None:
        data = b"".join(self._chunks)
        self.drop_input()
        at = 0
        limit = self.connection.front.max_message
        while len(data) - at >= _PREFIX and not self.is_over and self.on_message is not None:
            size = int.from_bytes(data[at + 1 : at + _PREFIX])
            if data[at]:
                self.fail(GrpcStatus.UNIMPLEMENTED, "compressed calls are not supported")
            elif size > limit:
                text = f"the request takes {size} bytes, over the limit of {limit} (maxMessageSize)"
                self.fail(GrpcStatus.RESOURCE_EXHAUSTED, text)
            elif len(data) - at < _PREFIX + size:
                self._needed = _PREFIX + size
                break
            else:
                at += _PREFIX + size
                self.on_message(self, data[at - size : at])
        if at < len(data) and not self.is_over and self.on_message is not None:
            self._chunks = [data[at:]]
            self._size = len(data) - at
            self.connection.unfinished += self._size

    def end_input(self) -> None:
        self.is_input_over = True
        if self.on_input_over is not None:
            self.on_input_over(self)
        elif self.on_message is not None:
            self.fail(GrpcStatus.INVALID_ARGUMENT, "the call holds no whole request")

    def drop_input(self) -> None:
        if self._chunks:
            self.connection.unfinished -= self._size
            self._chunks = []
            self._size = 0
            self._needed = _PREFIX


class Http2Connection:
    def __init__(self, front: "GrpcFront", transport: asyncio.Transport) -> None:
        self.front = front
        self.h2 = ngh2.Connection(ngh2.Role.SERVER, _LIMITS)
        self.calls: dict[int, Call] = {}
        self.closed = False
        self.last_active = front.clock.monotonic_ms()
        self.accounts: dict[str, Account] = {}  # Under access control, all that it has used, by key.
        self.unfinished = 0  # Bytes of open calls' headers, and of requests that are not yet whole.
        self._served = 0
        self._input = b""
        self._parsed = 0
        self._requests: deque[tuple[Call, bytes]] = deque()
        self._is_deferred = False  # It waits for a turn with time for the rest of what it has read.
        self._tls: TlsSession | None = None
        self._has_spoken = False
        self._is_heard = False  # HTTP/2 has arrived, so any TLS handshake is over and ours may leave.
        self._is_scheduled = False
        self._is_write_paused = False
        self._is_read_paused = False
        self._transport = transport
        transport.set_write_buffer_limits(WRITE_HIGH_WATER)
        ip, port = (transport.get_extra_info("peername") or ("0.0.0.0", 0))[:2]
        self.ip: str = ip.removeprefix("::ffff:")
        self.address = f"{self.ip}:{port}"
        self.born_host = NO_HOST if ":" in self.ip else pack_host(self.ip, port)
        self.own_address: tuple[str, int] = transport.get_extra_info("sockname")[:2]
        self.h2.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
                ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW,
            }
        )
        self.h2.set_local_window_size(4 * _WINDOW)
        front.connections.add(self)

    def receive(self, data: bytes) -> None:
        if self.closed:
            return
        self.last_active = self.front.clock.monotonic_ms()
        try:
            if not self._has_spoken:
                self._has_spoken = True
                self._tls = tls_session_for(data, self.front.tls)
            plain = data if self._tls is None else self._tls.decrypt(data)
        except MalformedError as error:
            self.drop(str(error))
            return
        self._is_heard = self._is_heard or len(plain) > 0
        self._input, self._parsed = self._input[self._parsed :] + plain, 0
        self.schedule(len(data))
        if not self._is_deferred:
            self._work()

    def _work(self) -> None:
        """Requests come last, so that a cancellation in the same read is known by then."""
        pacer = self.front.input_pacer
        while not pacer.is_spent():
            if self._parsed < len(self._input) and not self.closed:
                self._parse_slice()
            elif len(self._requests) > 0:
                call, request = self._requests.popleft()
                self.front.methods[call.headers.path](call, request)
            else:
                self._input, self._parsed = b"", 0
                return
        self._is_deferred = True
        pacer.defer(self._resume)
        self._pace()

    def _resume(self) -> None:
        self._is_deferred = False
        self._work()
        self._pace()
        self.schedule(0)

    def _parse_slice(self) -> None:
        start = self._parsed
        self._parsed += _SLICE
        try:
            self.h2.receive_data(self._input[start : self._parsed])
            self._handle_events()
        except ngh2.NGH2Error as error:
            self.drop(f"it does not speak gRPC within the limits ({error})")

    def _keep_request(self, call: Call, request: bytes) -> None:
        call.on_message = None
        self._requests.append((call, request))

    def _handle_events(self) -> None:
        calls = self.calls
        for event in self.h2.events():
            if type(event) is DataReceived:
                if (call := calls.get(event.stream_id)) is not None:
                    call.feed(event.data)
                    if event.end_stream:
                        call.end_input()
            elif type(event) is RequestReceived:
                self._open(event)
            elif type(event) is StreamClosed:
                if (call := calls.pop(event.stream_id, None)) is not None:
                    self._forget(call, call.is_over and event.error_code == 0)
            elif type(event) is ConnectionClosed:
                self.close()

    def _open(self, event: RequestReceived) -> None:
        front = self.front
        stream_id = event.stream_id
        call = self.calls[stream_id] = Call(self, stream_id, event.headers)
        front.call_count += 1
        front.traffic += call.headers.size
        self.unfinished += call.headers.size
        if front.is_stopping:
            call.fail(GrpcStatus.UNAVAILABLE, "the proxy is stopping")
        elif front.call_count > MAX_CALLS:
            self.h2.reset_stream(stream_id, ngh2.ErrorCode.REFUSED_STREAM)
        elif front.served > front.max_total:
            call.fail(GrpcStatus.RESOURCE_EXHAUSTED, "the proxy is serving as much as it has room for")
        elif self.held() > front.max_held:
            call.fail(GrpcStatus.RESOURCE_EXHAUSTED, "the connection has too much unfinished or unread")
        else:
            if call.headers.path in front.methods:
                call.on_message = self._keep_request
            else:
                front.on_other_call(call)
            if event.end_stream:
                call.end_input()

    def _forget(self, call: Call, is_complete: bool) -> None:
        self.front.call_count -= 1
        self.unfinished -= call.headers.size
        call.is_over = True
        call.drop_input()
        on_close = call.on_close
        call.on_close = call.on_message = call.on_input_over = None
        if on_close is not None:
            on_close(is_complete)

    def held(self) -> int:
        if self.closed:
            return 0
        return self.unfinished + self.h2.queued_body_size() + self._transport.get_write_buffer_size()

    @property
    def is_congested(self) -> bool:
        return self.closed or self.held() - self.unfinished > MAX_SERVED

    @property
    def is_overloaded(self) -> bool:
        """Requests can grow after they are read, so pausing the socket does not bound them."""
        return self._served > self.front.max_held or self.front.served > self.front.max_total

    @property
    def has_unsent(self) -> bool:
        return self.held() > self.unfinished

    def count_served(self, size: int) -> None:
        """Adds the bytes of a request whose work has begun, or takes away those of one that is done."""
        self._served += size
        self.front.served += size
        if self._is_read_paused or self._served > MAX_SERVED:
            self._pace()

    def _pace(self) -> None:
        must_wait = self._is_deferred or self._is_write_paused or self._served > MAX_SERVED
        if must_wait != self._is_read_paused and not self._transport.is_closing():
            self._is_read_paused = must_wait
            if must_wait:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self._pace()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self.last_active = self.front.clock.monotonic_ms()
        self._pace()
        self.schedule(0)

    def schedule(self, traffic: int) -> None:
        """Have all that this turn of the loop brings written at once."""
        front = self.front
        if not self._is_scheduled:
            self._is_scheduled = True
            front.loop.call_soon(self.flush)
        front.traffic += traffic
        if front.traffic > MAX_BUFFERED // 8:
            front.keep_memory_bounded()

    def flush(self) -> None:
        self._is_scheduled = False
        while not (self._is_write_paused or self._transport.is_closing()):
            plain = self.h2.data_to_send(WRITE_HIGH_WATER) if self._is_heard else b""
            data = plain if self._tls is None else self._tls.encrypt(plain)
            if data:
                self._transport.write(data)
            if len(plain) < WRITE_HIGH_WATER:
                break
        if not self.closed:
            self._handle_events()

    def drop(self, reason: str) -> None:
        self.front.drops.warning(f"closing the gRPC connection from {self.address}: {reason}")
        self.closed = True
        self._transport.abort()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.flush()
        if self._transport.get_write_buffer_size() > 0:  # A close would wait for a client that may not read.
            self._transport.abort()
        else:
            self._transport.close()

    def say_goodbye(self) -> None:
        """The client then makes its next calls on a new connection."""
        if not self.closed:
            self.h2.send_goaway()
            self.schedule(0)

    def note_lost(self) -> None:
        self.closed = True
        self.front.connections.discard(self)
        while self.calls:
            self._forget(self.calls.popitem()[1], False)


class GrpcFront:
    """All the connections of one port."""

    def __init__(
        self, on_other_call: Callable[[Call], None], clock: Clock, tls: Tls | None, max_message: int
    ) -> None:
        self.methods: dict[bytes, OnMessage] = {}  # By path, those that take one request.
        self.on_other_call = on_other_call
        self.clock = clock
        self.tls = tls
        self.max_message = max_message
        self.max_held = max(MAX_HELD, 2 * max_message)
        self.max_total = max(MAX_BUFFERED, 2 * self.max_held)
        self.loop = asyncio.get_running_loop()
        # Input and tasks have a slice each, so that neither starves the other.
        self.input_pacer = Pacer(self.loop, clock)
        self.pacer = Pacer(self.loop, clock)
        self.drops = LimitedLog(log, clock)
        self.connections: set[Http2Connection] = set()
        self.call_count = 0
        self.serving = 0  # Calls whose work is under way, and their bytes.
        self.served = 0
        self.traffic = 0  # Bytes in and out since what the connections hold was last counted.
        self.is_stopping = False

    def close_idle(self) -> None:
        limit = self.clock.monotonic_ms() - IDLE_LIMIT_MS
        for connection in [each for each in self.connections if each.last_active < limit]:
            connection.say_goodbye()
            connection.close()

    def keep_memory_bounded(self) -> None:
        self.traffic = 0
        holders = sorted(((each.held(), each) for each in self.connections), key=lambda holder: holder[0])
        excess = sum(size for size, _ in holders) - self.max_total
        while excess > 0:
            size, connection = holders.pop()
            connection.drop(f"it has left {size} bytes unfinished or unread, and memory is short")
            excess -= size
