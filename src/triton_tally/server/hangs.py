"""Telling a process that hangs from a machine that is busy or was paused."""

import time
from collections.abc import Mapping

_LONGEST_ROUND_SECONDS = 1.0


class HangDetector:
    """Counts the time for which each process's sign of life has stayed the same.

    Only time in which we ran ourselves counts: had we been paused too, the silence would prove nothing.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._signs: dict[str, object] = {}
        self._silence: dict[str, float] = {}
        self._looked = time.monotonic()

    def trouble(self, signs: Mapping[str, object]) -> str | None:
        """`signs` has a value for each process that changes for as long as that is alive."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, _LONGEST_ROUND_SECONDS), now
        for name, sign in signs.items():
            self._silence[name] = self._silence[name] + elapsed if self._signs.get(name) == sign else 0
        self._signs = dict(signs)
        hung = next((name for name in signs if 0 < self._seconds < self._silence[name]), None)
        return hung and f"{hung} gave no sign of life for {self._seconds:g} s (hang_seconds)"
