# cython: boundscheck=False, wraparound=False, cdivision=True
"""The entries that a record gets in its consume queue and in the key index. Each takes 20 bytes.

A queue's is `i64 log offset | i32 size | i64 tag code`. A key's is `i32 hash | i64 log offset | i32 seconds |
i32 previous entry`, whose last two fields are filled in when the index links it.
"""

import cython

if not cython.compiled:
    from liftmq.kernel.properties import PropertySpans
    from liftmq.kernel.raw import In, Out, copy, find, get_i32, i64, prefetch, put_i32, put_i64, resize
    from liftmq.kernel.text import java_hash

_PREFETCHED = cython.declare(i64, 16 * 20)  # The slots are far larger than the processor's caches.


def put_queue_entry(entries: bytearray, log_offset: i64, size: i64, tag_code: i64) -> i64:
    at: i64 = len(entries)
    out: Out = resize(entries, at + 20)
    return put_i64(out, put_i32(out, put_i64(out, at, log_offset), size), tag_code)


def index_hash(signed_hash: i64) -> i64:
    """RocketMQ takes the absolute value, and 0 for the one number that has none."""
    return (-signed_hash if signed_hash < 0 else signed_hash) & 0x7FFF_FFFF


@cython.cfunc
def _put_key(keys: bytearray, signed_hash: i64, log_offset: i64) -> i64:
    at: i64 = len(keys)
    out: Out = resize(keys, at + 20)
    return put_i64(out, put_i64(out, put_i32(out, at, index_hash(signed_hash)), log_offset), 0)


def put_entries(
    data: In, spans: PropertySpans, seed: i64, log_offset: i64, size: i64, entries: bytearray, keys: bytearray
) -> i64:
    """An append and a replay both come here, so they derive the same. `seed` is the hash of `topic#`."""
    put_queue_entry(entries, log_offset, size, java_hash(data, spans.tag_start, spans.tag_end, 0))
    if spans.id_end > 0:
        _put_key(keys, java_hash(data, spans.id_start, spans.id_end, seed), log_offset)
    start: i64 = spans.keys_start
    while start < spans.keys_end:
        end: i64 = find(data, ord(" "), start, spans.keys_end)
        if end > start:
            _put_key(keys, java_hash(data, start, end, seed), log_offset)
        start = end + 1
    return len(keys)


def link_keys(
    keys: bytes, slots: bytearray, slot_count: i64, number: i64, seconds: i64, entries: bytearray
) -> i64:
    """Make each key the newest of its slot, as the entries from `number` on, and add it to `entries`.

    Returns how many of the slots were empty.
    """
    size: i64 = len(keys)
    if not 0 < slot_count <= len(slots) // 4 or size % 20 != 0:
        raise ValueError("the key index has too few slots, or part of an entry")
    start: i64 = len(entries)
    out: Out = resize(entries, start + size)
    table: Out = slots
    data: In = keys
    copy(out, start, data, 0, size)
    empty: i64 = 0
    ahead: i64 = 0
    at: i64
    for at in range(0, size, 20):
        while ahead < min(at + _PREFETCHED, size):
            prefetch(table, _slot(data, ahead, slot_count))
            ahead += 20
        slot: i64 = _slot(data, at, slot_count)
        previous: i64 = get_i32(table, slot)
        put_i32(table, slot, number)
        put_i32(out, put_i32(out, start + at + 12, seconds), previous)
        empty += previous == 0
        number += 1
    return empty


@cython.cfunc
@cython.inline
def _slot(keys: In, at: i64, slot_count: i64) -> i64:
    """The mask is for a hash that was read from a damaged file."""
    return 4 * ((get_i32(keys, at) & 0x7FFF_FFFF) % slot_count)
