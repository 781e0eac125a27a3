"""The log of `tally serve`. Serving goes on if nobody reads it any more."""

import contextlib
import sys


def write(line: str) -> None:
    """Unbuffered, so that a line that cannot be written is dropped and does not fail a later flush."""
    with contextlib.suppress(OSError), open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
        stream.write(f"{line}\n".encode(errors="backslashreplace"))


def say(text: str) -> None:
    write(f"tally: {text}")
