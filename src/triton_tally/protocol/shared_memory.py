"""The shared memory through which Triton and its Python stubs pass every tensor."""

import shutil
from pathlib import Path

from triton_tally.protocol.errors import Unavailable

FOLDER = Path("/dev/shm")

_NEEDED_BYTES = 2 << 20  # the Python backend grows a region by 1 MiB at a time


def free_bytes() -> int:
    return shutil.disk_usage(FOLDER).free


def check_free(free: int) -> None:
    """A probe is small enough to pass when nothing larger would, so the space itself is checked."""
    if free < _NEEDED_BYTES:
        raise Unavailable(f"The server's {FOLDER} is full: it needs {_NEEDED_BYTES} free bytes, and has {free}")
