"""Copying matrices into the layout that matmul.hpp reads."""

import mmap
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

_CACHE_LINE = 64  # bytes


class PackedWeights:
    """One copy of each array [outputs, inputs], as [panels, inputs, panel]. Views of the same data share theirs.

    They lie one after the other in the order given, so that reading ahead in one runs into the next.
    """

    def __init__(self, arrays: Iterable[np.ndarray], panel: int, copied: Callable[[], None] = lambda: None) -> None:
        """`copied` is called after each array, and may drop the originals from memory."""
        distinct = {_identity(array): array for array in arrays}
        sizes = [_packed_bytes(array, panel) for array in distinct.values()]
        self._memory = huge_pages(max(sum(sizes), 1))
        self._addresses: dict[tuple[object, ...], int] = {}
        offset = 0
        for (identity, array), size in zip(distinct.items(), sizes, strict=True):
            outputs, inputs = array.shape
            panels: np.ndarray = np.ndarray((-(-outputs // panel), inputs, panel), array.dtype, self._memory, offset)
            for target, start in zip(panels, range(0, outputs, panel), strict=True):
                target[:, : outputs - start] = array[start : start + panel].T
            self._addresses[identity] = panels.ctypes.data
            offset += size
            copied()

    def address(self, array: np.ndarray) -> int:
        return self._addresses[_identity(array)]


def huge_pages(size: int) -> mmap.mmap:
    """Zeroed memory, which is taken only as it is used. Huge pages are quicker to stream through, if Linux has any."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _identity(array: np.ndarray) -> tuple[object, ...]:
    return array.ctypes.data, array.shape, array.strides


def _packed_bytes(array: np.ndarray, panel: int) -> int:
    outputs, inputs = array.shape
    size = (outputs + -outputs % panel) * inputs * array.itemsize
    return size + -size % _CACHE_LINE
