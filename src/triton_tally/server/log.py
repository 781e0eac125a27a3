"""The log of `tally serve`: its own lines, and those of its services."""

import contextlib
import sys


def write(line: str) -> None:
    """Unbuffered, so that a line that cannot be written is dropped, fails no later flush and stops nothing."""
    with contextlib.suppress(OSError), open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
        stream.write(f"{line}\n".encode(errors="backslashreplace"))


def say(text: str) -> None:
    write(f"tally: {text}")
