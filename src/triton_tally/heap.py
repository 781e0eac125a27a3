"""Keeping a process's memory near what it really uses."""

import ctypes
import gc

import psutil

_LIBC = ctypes.CDLL(None)


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps a freed block of up to 32 MB, and cannot use it for the next large one once a small allocation has taken
    a part of it. Untrimmed, tracing a model leaves as much behind as all of its matrices take in float32.
    """
    if hasattr(_LIBC, "malloc_trim"):  # only glibc has it
        _LIBC.malloc_trim(0)


class Collector:
    """Collects garbage by its bytes, where Python goes by the number of objects.

    A request that is refused or cancelled leaves reference cycles of tasks, exceptions and frames. Those are few
    objects, but they hold the request's whole body.
    """

    def __init__(self, allowed_bytes: int) -> None:
        self._allowed_bytes = allowed_bytes
        self._process = psutil.Process()
        self._lowest = self._resident_bytes()  # since the last collection

    def collect_if_grown(self) -> None:
        resident = self._resident_bytes()
        self._lowest = min(self._lowest, resident)
        if resident - self._lowest > self._allowed_bytes:
            gc.collect()
            trim_heap()  # or the next garbage would fill the freed memory unseen
            self._lowest = self._resident_bytes()

    def _resident_bytes(self) -> int:
        return self._process.memory_info().rss
