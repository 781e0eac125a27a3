"""A stack on which Triton's HTTP threads can read any body that the server accepts.

Triton 2.51 parses a body that is sent as a form, as `curl -d` does, in buffers on the stack, and it follows nested
JSON by recursion. Either ends in a segmentation fault on the usual 8 MiB. A thread's stack has the size of the
process's limit, and takes memory only where it is used.
"""

import mmap
import resource
from contextlib import ExitStack, suppress

_STACK_PER_BODY_BYTE = 128  # nested lists take about 110, and a form 2
_THREADS = 256  # more than Triton starts
_SMALLEST_BYTES = 8 << 20


def stack_limit(max_body_bytes: int) -> tuple[int, int]:
    """The soft and hard limit to start Triton with, as far as the machine allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = _SMALLEST_BYTES + _STACK_PER_BODY_BYTE * max_body_bytes
    if hard != resource.RLIM_INFINITY:
        size = min(size, hard)
    while size > _SMALLEST_BYTES and not _can_reserve(size):
        size //= 2
    # With no limit, a thread gets only 2 MiB.
    return size if soft == resource.RLIM_INFINITY else max(size, soft), hard


def _can_reserve(size: int) -> bool:
    """Whether the kernel grants that much address space to each thread. Strict overcommit and `ulimit -v` may not."""
    with suppress(OSError, OverflowError), ExitStack() as stacks:
        for _ in range(_THREADS):
            stacks.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        return True
    return False
