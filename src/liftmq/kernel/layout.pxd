from liftmq.kernel.raw cimport *
from liftmq.kernel.checksums cimport has_checksum

cdef i64 properties_start(In data, i64 start, i64 end) except -2
cdef bint is_sound(In data, i64 start, i64 end, i64 log_offset, bint is_foreign) except -1
