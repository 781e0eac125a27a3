"""How Tally's sampler, in the library's worker processes, reports each token and its logprobs.

The library has no way back from a logits processor, so each request gets a file with one record of floats
for each position: id + 1, logprob, top ids, top logprobs, and the seconds that the guide's mask took. A
record is written before the library learns of its token, so reading never waits. Ranks that write the same
record do no harm, and no writer ever blocks.
"""

import fcntl
import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from triton_tally.protocol.engine import Scores
from triton_tally.protocol.errors import InvalidRequest, RequestError, from_tagged
from triton_tally.sampling.grammar import FIELD

QUICK_GUIDE_SECONDS = 0.02  # about one step, which a guide may spend in the workers' loop

_PREFIX = f"tally-ledgers-{socket.gethostname()}-"  # a lock on a shared disk may not show on other nodes
_FAILED = -1.0
_MESSAGE_BYTES = 2048


def _layout(top: int) -> struct.Struct:
    return struct.Struct(f"{3 + 2 * top}f")


def write_record(path: str, top: int, position: int, record: bytes) -> None:
    # The file is absent once the request is over, and on other nodes. The reader notices any loss.
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY)
        try:
            os.pwrite(descriptor, record, position * _layout(top).size)
        finally:
            os.close(descriptor)


def write_failure(path: str, top: int, position: int, error: RequestError) -> None:
    record = _layout(top).pack(_FAILED, *[0.0] * (2 + 2 * top))
    write_record(path, top, position, record + error.tagged().encode()[:_MESSAGE_BYTES])


class ScoreFile:
    def __init__(self, path: Path, top: int, max_guide_seconds: float) -> None:
        self.path = str(path)
        self._top = top
        self._layout = _layout(top)
        self._max_delay, self._delay = max_guide_seconds, 0.0

    def read(self, start: int, ids: Sequence[int]) -> Scores:
        """The scores of `ids`, after checking that they are the tokens that the sampler picked."""
        top, scores = self._top, Scores()
        descriptor = os.open(self.path, os.O_RDONLY)  # holding it would cost a descriptor per request
        try:
            for position, token in enumerate(ids, start):
                record = self._record(descriptor, position)
                if record[0] != token + 1:
                    raise RequestError("TensorRT-LLM did not return the token that Tally's sampler picked")
                scores.log_probs.append(record[1])
                scores.top_ids += map(int, record[2 : 2 + top])
                scores.top_log_probs += record[2 + top : -1]
                self._charge(record[-1])
        finally:
            os.close(descriptor)
        return scores

    def _charge(self, seconds: float) -> None:
        """Every stream waits for a slow mask. It is judged here, since the ranks' clocks would disagree."""
        if seconds > QUICK_GUIDE_SECONDS:
            self._delay += seconds - QUICK_GUIDE_SECONDS
            if self._delay > self._max_delay:
                rule = f"may hold up the batch for at most {self._max_delay:g} s (max_guide_seconds)"
                raise InvalidRequest(f"{FIELD} {rule}", FIELD)

    def _record(self, descriptor: int, position: int) -> tuple[float, ...]:
        size = self._layout.size
        record = self._layout.unpack(os.pread(descriptor, size, position * size).ljust(size, b"\0"))
        if record[0] == _FAILED:
            message = os.pread(descriptor, _MESSAGE_BYTES, (position + 1) * size).decode(errors="replace")
            raise from_tagged(message) or RequestError(message)
        return record


class ScoreFolder:
    """A private folder of ledgers. It is locked while in use, so that a killed server's can be told apart."""

    def __init__(self) -> None:
        _clear_abandoned()
        unlocked = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
        self._lock = os.open(unlocked, os.O_RDONLY)
        with suppress(OSError):  # some network file systems have no locks, and then nothing is cleared
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._folder = unlocked.rename(unlocked.with_name(unlocked.name[1:]))
        self._numbers = count()

    @contextmanager
    def open(self, top: int, max_guide_seconds: float) -> Iterator[ScoreFile]:
        path = self._folder / str(next(self._numbers))
        path.touch()
        try:
            yield ScoreFile(path, top, max_guide_seconds)
        finally:
            path.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)


def _clear_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)
