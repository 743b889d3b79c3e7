from liftmq.kernel.raw cimport *
from liftmq.kernel.headers cimport Header

cimport cython

@cython.final
cdef class Verifier:
    cdef bytes _inner, _outer
    cdef i64[48] _order
    cdef bint verifies(self, Header header, In frames, bytearray work) except -1
    cdef bint _matches(self, Header header, In frames, bytearray work, i64 signature, i64 left_out) except -1
    cdef bint _sort(self, Header header) except -1
