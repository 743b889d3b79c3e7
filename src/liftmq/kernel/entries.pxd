from liftmq.kernel.raw cimport *
from liftmq.kernel.properties cimport PropertySpans
from liftmq.kernel.text cimport java_hash

cpdef i64 put_queue_entry(bytearray entries, i64 log_offset, i64 size, i64 tag_code) except -1
cpdef i64 index_hash(i64 signed_hash) noexcept
cdef i64 put_entries(
    In data, PropertySpans spans, i64 seed, i64 log_offset, i64 size, bytearray entries, bytearray keys
) except -1
