from liftmq.kernel.raw cimport *

cdef bint is_utf8(In data, i64 start, i64 end) except -1
cdef i64 put_character(Out out, i64 at, i64 point) noexcept
cdef i64 put_decimal(Out out, i64 at, i64 number) noexcept
cdef i64 java_hash(In data, i64 start, i64 end, i64 seed) except? -1
