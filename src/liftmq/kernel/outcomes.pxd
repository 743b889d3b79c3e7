from liftmq.kernel.raw cimport *
from liftmq.kernel.headers cimport Header
from liftmq.kernel.sends cimport SendRun

cimport cython

@cython.final
cdef class OutcomeReader:
    cdef Header _header
    cdef bytes _encoded_group
    cdef str _group
    cdef readonly i64 end
