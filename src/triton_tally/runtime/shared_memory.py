"""The shared memory through which Triton and its Python stubs pass every tensor."""

import shutil
from pathlib import Path

FOLDER = Path("/dev/shm")


def free_bytes() -> int:
    return shutil.disk_usage(FOLDER).free
