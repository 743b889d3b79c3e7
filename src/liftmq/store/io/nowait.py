"""Reads that fail instead of waiting for the disk, which Linux offers as preadv2 with RWF_NOWAIT."""

import functools
import os
from collections.abc import Callable

_RWF_NOWAIT = 8


def read_without_waiting(descriptor: int, buffer: bytearray, position: int) -> int:
    """How many bytes were read. BlockingIOError if none is cached, and another OSError if nobody can tell."""
    if hasattr(os, "RWF_NOWAIT"):
        return os.preadv(descriptor, [buffer], position, _RWF_NOWAIT)
    return _from_c_library()(descriptor, buffer, position)


@functools.cache
def _from_c_library() -> Callable[[int, bytearray, int], int]:
    """A Python that was built for an old C library, as conda-forge's is, lacks what today's has."""
    import ctypes

    library = ctypes.CDLL(None, use_errno=True)
    preadv2 = getattr(library, "preadv64v2", None) or getattr(library, "preadv2", None)
    if preadv2 is not None:
        preadv2.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int]
        preadv2.restype = ctypes.c_ssize_t

    def read(descriptor: int, buffer: bytearray, position: int) -> int:
        if len(buffer) == 0:
            return 0
        if preadv2 is None:
            raise OSError("this C library has no preadv2")
        start = ctypes.c_char.from_buffer(buffer)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(start), len(buffer))
        done: int = preadv2(descriptor, vector, 1, position, _RWF_NOWAIT)
        if done < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return done

    return read
