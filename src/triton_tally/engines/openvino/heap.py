"""Keeping a build's memory near what it really uses."""

import ctypes

_LIBC = ctypes.CDLL(None)


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps a freed block of up to 32 MB, and cannot use it for the next matrix once a small allocation has taken a
    part of it. Untrimmed, tracing a model leaves as much behind as all of its matrices take in float32.
    """
    _LIBC.malloc_trim(0)
