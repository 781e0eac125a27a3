"""One run's files in shared memory, and those that a killed run left behind.

A run holds a lock on `tally_<id>.lock` for as long as it lives, and all its files start with `tally_<id>`.
The kernel frees the lock however the run ends, so a lock that can be taken marks files that are nobody's.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


class Scratch:
    def __init__(self, name: str) -> None:
        self.name = name
        self.drain_file = SHARED_MEMORY / f"{name}_drain"

    def clear(self) -> None:
        for path in SHARED_MEMORY.glob(f"{self.name}_*"):
            path.unlink(missing_ok=True)


def claim() -> tuple[Scratch, int]:
    """A fresh name, and the descriptor that holds its lock."""
    _clear_abandoned()
    name = f"tally_{secrets.token_hex(8)}"
    # Locked before it gets its name, so that a run that starts at the same time cannot take it for abandoned.
    unnamed = SHARED_MEMORY / f"{name}.new"
    descriptor = os.open(unnamed, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    unnamed.rename(unnamed.with_suffix(".lock"))
    return Scratch(name), descriptor


@contextlib.contextmanager
def claimed() -> Iterator[Scratch]:
    scratch, descriptor = claim()
    try:
        yield scratch
    finally:
        os.close(descriptor)
        _clear_abandoned()


def _clear_abandoned() -> None:
    for lock in SHARED_MEMORY.glob(f"tally_{'[0-9a-f]' * 16}.lock"):
        with contextlib.suppress(OSError), lock.open() as file:  # a living run's, or another user's
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Scratch(lock.stem).clear()
            lock.unlink()
