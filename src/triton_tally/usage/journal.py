"""The write-ahead log that records wait in until the database has them.

Each writing process has a folder of numbered segments, and holds a lock on it that the kernel frees when the process
dies. A segment is JSON lines, each a whole record as it stood at that moment. So the last line with a given id is the
truth, and a line that a crash tore is simply skipped.
"""

import fcntl
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from triton_tally.store import atomic
from triton_tally.usage.record import Record

_LOCK = "lock"
_WRITERS = "writer-"
_ENCODE = msgspec.json.Encoder().encode
_DECODE = msgspec.json.Decoder(Record).decode


class Journal:
    """Any thread may append. One thread syncs, seals and closes."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"{_WRITERS}{os.urandom(8).hex()}"
        # Under another name until it is locked, or it could be taken for a dead writer's.
        (unlocked := parent / f".{self.folder.name}").mkdir(0o700)
        self._held = _open(unlocked / _LOCK)
        fcntl.flock(self._held, fcntl.LOCK_EX)
        unlocked.rename(self.folder)
        self._number = 0
        self._file = _open(self._segment(0))
        for folder in (self.folder, parent):
            atomic.sync(folder)
        self._lock = threading.Lock()
        self._open_lines: dict[str, bytes] = {}
        self._synced_size = self.size = 0  # bytes appended to the present segment
        self.has_ended = False  # whether the present segment has the record of a request that ended

    def append(self, record: Record) -> None:
        """Once this returns, the line survives the death of the process."""
        line = _line(record)
        with self._lock:
            _write(self._file, line)
            self.size += len(line)
            if record.outcome:
                self._open_lines.pop(record.id, None)
                self.has_ended = True
            else:
                self._open_lines[record.id] = line

    def sync(self) -> None:
        """Once this returns, the lines so far survive a power cut."""
        if (size := self.size) != self._synced_size:
            os.fdatasync(self._file)
            self._synced_size = size

    def seal(self) -> Path:
        """Go on in a new segment that starts with the open requests, and give the one before."""
        fresh = _open(self._segment(self._number + 1), os.O_TRUNC)
        try:
            with self._lock:
                _write(fresh, b"".join(self._open_lines.values()))
                fresh, self._file = self._file, fresh
                self._number, self.size, self._synced_size, self.has_ended = self._number + 1, 0, 0, False
            for file in (fresh, self._file):
                os.fdatasync(file)
        finally:
            os.close(fresh)
        atomic.sync(self.folder)
        return self._segment(self._number - 1)

    def close(self) -> None:
        """What is still in the folder is left for `abandoned` to find."""
        with self._lock:
            os.close(self._file)
            self._file = -1
        os.close(self._held)

    def _segment(self, number: int) -> Path:
        return self.folder / f"{number:012}.jsonl"


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.jsonl"))


def read(segment: Path) -> Iterator[Record]:
    with segment.open("rb") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield _DECODE(line.rstrip(b"\0\n"))  # a power cut can leave zeros


def ended(segment: Path) -> Iterator[Record]:
    return (record for record in read(segment) if record.outcome)


def compact(sealed: Path) -> None:
    """Drop the lines of open requests, which the next segment repeats."""
    atomic.write(sealed, b"".join(map(_line, ended(sealed))))


def last_states(folder: Path) -> Iterator[Record]:
    """Each record of a dead writer once. Those that were open come last."""
    still_open: dict[str, Record] = {}
    for segment in segments(folder):
        for record in read(segment):
            if record.outcome:
                still_open.pop(record.id, None)
                yield record
            else:
                still_open[record.id] = record
    yield from still_open.values()


def writers(parent: Path) -> list[Path]:
    return sorted(parent.glob(f"{_WRITERS}*"))


@contextmanager
def abandoned(folder: Path) -> Iterator[bool]:
    """Whether the folder's writer is dead. If so the folder is ours, and is removed when the block succeeds."""
    try:
        held = _open(folder / _LOCK)
    except FileNotFoundError:  # another process has just removed it
        yield False
        return
    try:
        yield (ours := _try_lock(held))
        if ours:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(held)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _line(record: Record) -> bytes:
    """The line break comes first, so that a line that a full disk cut short does not spoil the next."""
    return b"\n" + _ENCODE(record)


def _open(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | flags, 0o600)


def _write(file: int, data: bytes) -> None:
    while data:  # a short write is followed by one that raises the cause
        data = data[os.write(file, data) :]
