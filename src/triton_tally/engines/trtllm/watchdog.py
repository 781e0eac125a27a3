"""Noticing that the library has died, which it does not report.

On 1.2 an exception in its generation loop only ends that thread, and `_check_health` stays true.
"""

import threading
from collections.abc import Callable

from triton_tally.engines.trtllm.processes import LlmProcesses

_TICK_SECONDS = 0.25
_PROBES = 4  # how often a silent library is asked for a token before it counts as dead


class Watchdog:
    """Watches the workers and the library's progress, from a thread that no call to the library can block.

    Whenever the library has been silent for a while, `probe` asks it for a token. So an idle one is checked too.
    """

    def __init__(
        self, processes: LlmProcesses, max_seconds: float, probe: Callable[[], object], failed: Callable[[], object]
    ) -> None:
        self.failure: str | None = None
        self._silent_ticks = 0  # not read off a clock, which also runs while this process is suspended
        self.max_seconds = max_seconds  # how long the library may be silent; 0 is no limit
        self._processes, self._probe, self._failed = processes, probe, failed
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trtllm-watchdog", daemon=True)
        self._thread.start()

    def saw_progress(self) -> None:
        self._silent_ticks = 0

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if cause := self._processes.failure() or self._reported_failure() or self._silence():
                self.failure = f"TensorRT-LLM has stopped: {cause}"
                self._failed()
                return

    def _reported_failure(self) -> str | None:
        check = getattr(self._processes.llm, "_check_health", None)
        return None if check is None or check() else "it reports itself unhealthy"

    def _silence(self) -> str | None:
        if not self.max_seconds:
            return None
        ticks = self._silent_ticks = self._silent_ticks + 1
        if ticks * _TICK_SECONDS > self.max_seconds:
            return f"it produced no token for {self.max_seconds:g} s (engine_hang_seconds)"
        if ticks % max(int(self.max_seconds / _TICK_SECONDS / _PROBES), 1) == 0:
            self._probe()
        return None
