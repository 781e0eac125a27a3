"""The files through which `tally serve` and its processes signal to each other.

A request to a stub that is paused for one second makes Triton give that stub up, so signs of life do not go
through Triton. Each process touches a heartbeat file instead. Under plain `tritonserver` there are no such files.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "TALLY_RUN_PREFIX"
HEARTBEAT_SECONDS = 0.5
GATEWAY = "the gateway"  # no model can have this name


@dataclass(frozen=True)
class RunFiles:
    prefix: str  # of each file's path

    @classmethod
    def from_environment(cls) -> "RunFiles | None":
        return cls(prefix) if (prefix := os.environ.get(VARIABLE)) else None

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: self.prefix}

    def begin_drain(self) -> None:
        """From now on the server admits nothing."""
        self._path("drain").touch()

    def is_draining(self) -> bool:
        return self._path("drain").exists()

    def beat(self, process: str) -> None:
        with contextlib.suppress(OSError):
            self._path(f"beat_{process}").touch()

    def last_beat(self, process: str) -> float:
        """As `time.time()`, or 0 if there was none."""
        with contextlib.suppress(OSError):
            return self._path(f"beat_{process}").stat().st_mtime
        return 0

    def beating_stubs(self) -> list[str]:
        """The models whose stubs have had a heartbeat since Triton was last started."""
        start = self._path("beat_")
        processes = (path.name.removeprefix(start.name) for path in start.parent.glob(f"{start.name}*"))
        return [process for process in processes if process != GATEWAY]

    def report_load_failure(self, model: str, cause: str) -> None:
        with contextlib.suppress(OSError):  # Triton's log has it too
            unfinished = self._path(f"writing_{model}")
            unfinished.write_bytes(f"{model} did not load: {cause}".encode(errors="backslashreplace"))
            unfinished.replace(self._path("load_failure"))

    def load_failure(self) -> str | None:
        with contextlib.suppress(OSError):
            return self._path("load_failure").read_bytes().decode()
        return None

    def _path(self, name: str) -> Path:
        return Path(self.prefix + name)
