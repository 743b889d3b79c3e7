# cython: boundscheck=False, wraparound=False, cdivision=True
"""Turns a run of like sends, straight from a connection's bytes, into drafts."""

import cython

if not cython.compiled:
    from liftmq.kernel.drafts import Draft, Drafts
    from liftmq.kernel.headers import Header
    from liftmq.kernel.raw import (
        In,
        Out,
        equal,
        get_i32,
        get_i64,
        i64,
        put_i32,
        put_i64,
        resize,
        spells,
        wrap_i32,
    )
    from liftmq.kernel.signatures import Verifier

_LONG_NAMES = cython.declare(i64, 10)  # SEND_MESSAGE. The other two name their fields by letters.
_SHORT_NAMES = cython.declare(i64, 310)
_BATCH = cython.declare(i64, 320)
_RESPONSE = cython.declare(i64, 1)
# A run ends at either bound, which keeps each call short.
_MAX_SENDS = cython.declare(i64, 256)
_MAX_BYTES = cython.declare(i64, 256 * 1024)


class SendRun(Drafts):
    """Sends that follow each other and are alike, so that the broker's rules can judge them all at once.

    They have one request code, encoding, flag, topic, access key and token. Either all are plain or none is.
    Their queues may differ. A batch is a run of its own, whose one draft has the packed entries as its body.

    `begin` reads the first. The caller then looks up the sender's rights, and has `extend` read the others.
    """

    def __init__(self, max_frame: i64, max_header: i64, sys_flag_mask: i64) -> None:
        Drafts.__init__(self)
        self._header = Header([_LONG_NAMES, _SHORT_NAMES, _BATCH], max_frame, max_header)
        self._sys_flag_mask = sys_flag_mask
        self._verifier: Verifier | None = None
        self._work = bytearray()
        self._requests = bytearray()  # For each send: `i32 opaque | i64 end of its frame`.
        self.code = self.request_flag = self.version = self.end = 0
        self.is_binary = self.is_batch = False
        self.topic = ""
        self._topic = self.access_key = self.token = self._born_host = b""
        # Of the header that was read last. A field is its number there, or -1.
        self._topic_field = self._key_field = self._token_field = -1
        self._queue_id = 0
        self._says_batch = False

    def begin(self, frames: bytes, start: i64, born_host: bytes) -> bool:
        """False unless a whole send begins at `start`, and needs no general decoder."""
        header: Header = self._header
        if not header.read(frames, start):
            return False
        if len(self._work) > _MAX_BYTES:
            self._work = bytearray()
        self.clear()
        self._verifier, self._born_host = None, born_host
        draft: Draft | None = self._draft(frames)
        if draft is None:
            return False
        self.code, self.request_flag, self.version = header.code, header.flag, header.version
        self.is_binary, self.is_batch = header.is_binary, self._says_batch
        if not self._holds(self._topic_field, self._topic):
            self._topic = header.value(self._topic_field)
            self.topic = self._topic.decode()
        self.access_key = header.value(self._key_field) if self._key_field >= 0 else b""
        self.token = header.value(self._token_field) if self._token_field >= 0 else b""
        self._keep(draft)
        self.is_plain = self._is_plain(draft)
        return True

    def verify(self, frames: bytes, verifier: Verifier) -> bool:
        """Between `begin` and `extend`: whether the first is signed. `extend` then asks that of each."""
        if self._header.frame_end != self.end or self.end > len(frames):
            raise ValueError("the run has not just begun in these frames")
        self._verifier = verifier
        return verifier.verifies(self._header, frames, self._work)

    def extend(self, frames: bytes) -> i64:
        """Returns how many sends the run has."""
        header: Header = self._header
        limit: i64 = min(len(frames), self.end + _MAX_BYTES)
        while (
            not self.is_batch
            and self.count < _MAX_SENDS
            and self.end < limit
            and header.read(frames, self.end)
        ):
            if (
                header.code != self.code
                or header.flag != self.request_flag
                or header.is_binary != self.is_binary
            ):
                break
            draft: Draft | None = self._draft(frames)
            if draft is None or self._says_batch or self._is_plain(draft) != self.is_plain:
                break
            if not (
                self._holds(self._topic_field, self._topic) and self._holds(self._key_field, self.access_key)
            ):
                break
            if not self._holds(self._token_field, self.token):
                break
            if self._verifier is not None and not self._verifier.verifies(header, frames, self._work):
                break
            self._keep(draft)
        return self.count

    def request(self, index: i64) -> tuple[int, int, int]:
        """One send's opaque, its queue id, and the end of its frame."""
        draft: Draft = self.at(index)
        return self.opaque(index), draft.lane.queue_id, get_i64(self._requests, 12 * index + 4)

    def opaque(self, index: i64) -> i64:
        return get_i32(self._requests, 12 * index)

    def _keep(self, draft: Draft) -> i64:
        out: Out = resize(self._requests, 12 * self.count + 12)
        self.end = self._header.frame_end
        put_i64(out, put_i32(out, 12 * self.count, self._header.opaque), self.end)
        return self.keep(draft, self._queue_id)

    def _is_plain(self, draft: Draft) -> bool:
        return draft.id_end > 0 and not draft.has_directive and self._queue_id >= 0 and not self._says_batch

    def _holds(self, field: i64, value: bytes) -> bool:
        header: Header = self._header
        if field < 0:
            return len(value) == 0
        size: i64 = header.value_end[field] - header.value_start[field]
        return size == len(value) and equal(header.text, header.value_start[field], value, 0, size)

    def _draft(self, frames: In) -> Draft | None:
        """Of the header that was read last. None leaves it to the general decoder."""
        header: Header = self._header
        text: In = header.text
        start: i64 = 0
        end: i64 = 0
        flag: i64 = 0
        sys_flag: i64 = 0
        born_time_ms: i64 = 0
        reconsume_times: i64 = 0
        has_queue: bool = False
        says_batch: bool = False
        self._topic_field = self._key_field = self._token_field = -1
        field: i64
        for field in range(header.field_count):
            letter: i64 = _letter(text, header.name_start[field], header.name_end[field], header.code)
            if letter == ord("i"):
                start, end = header.value_start[field], header.value_end[field]
            elif ord("e") <= letter <= ord("j"):
                if not header.read_number(field):
                    return None
                if letter == ord("g"):
                    born_time_ms = header.number
                elif wrap_i32(header.number) != header.number:
                    return None
                elif letter == ord("e"):
                    self._queue_id, has_queue = header.number, True
                elif letter == ord("f"):
                    sys_flag = header.number & self._sys_flag_mask
                elif letter == ord("h"):
                    flag = header.number
                else:
                    reconsume_times = header.number
            elif letter == ord("b"):
                self._topic_field = field
            elif letter == ord("m"):
                says_batch = self._holds(field, b"true") or self._holds(field, b"1")
            elif letter == ord("K"):
                self._key_field = field
            elif letter == ord("T"):
                self._token_field = field
            elif letter == ord("!"):
                return None
        if self._topic_field < 0 or not has_queue or header.flag & _RESPONSE:
            return None
        self._says_batch = says_batch or header.code == _BATCH
        draft: Draft = self.prepare(
            frames, header.body_start, header.frame_end, text, start, end, self._born_host
        )
        draft.flag, draft.sys_flag = flag, sys_flag
        draft.born_time_ms, draft.reconsume_times = born_time_ms, reconsume_times
        return draft


@cython.cfunc
@cython.inline
def _letter(text: In, start: i64, end: i64, code: i64) -> i64:
    """A field's short name, as in `protocol.remoting.send_fields`, or 0 if it is of no use here.

    K is the access key and T the token. `!` is a topic under the other kind of name, which access control
    would want to see too.
    """
    if end - start == 1:
        if code == _LONG_NAMES:
            return ord("!") if text[start] == ord("b") else 0
        return text[start] if text[start] >= ord("a") else 0
    if spells(text, start, end, b"AccessKey"):
        return ord("K")
    if spells(text, start, end, b"SecurityToken"):
        return ord("T")
    if spells(text, start, end, b"topic"):
        return ord("b") if code == _LONG_NAMES else ord("!")
    if code != _LONG_NAMES:
        return 0
    if spells(text, start, end, b"queueId"):
        return ord("e")
    if spells(text, start, end, b"sysFlag"):
        return ord("f")
    if spells(text, start, end, b"bornTimestamp"):
        return ord("g")
    if spells(text, start, end, b"flag"):
        return ord("h")
    if spells(text, start, end, b"properties"):
        return ord("i")
    if spells(text, start, end, b"reconsumeTimes"):
        return ord("j")
    return ord("m") if spells(text, start, end, b"batch") else 0
