from liftmq.kernel.raw cimport *

cdef i64 put_checksum(Out out, i64 start, i64 at) except -1
cdef bint has_checksum(In data, i64 start, i64 end) except -1
