"""Compiling grammars so that a slow one holds up only other slow ones.

Some grammars take minutes, gigabytes or the whole stack to compile, and a thread cannot be stopped. So each new
one is written from its guide and first tried in a process of its own. The trials form a two-level feedback queue:
every guide gets a short one, the shortest text first, and those that need longer start again in a slow lane, one at
a time.
"""

import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from typing import Any, TypeVar

import msgspec

import triton_tally
from triton_tally.protocol.engine import Guide
from triton_tally.protocol.errors import InvalidRequest, RequestError
from triton_tally.runtime.child import python_executable
from triton_tally.sampling import grammar_trial
from triton_tally.sampling.grammar import FIELD, too_slow, unusable

T = TypeVar("T")

_QUICK_CPU_SECONDS = 0.1
_QUICK_THREADS = 2
_REMEMBERED = 64  # guides whose trial need not be repeated
_REMEMBERED_CHARS = 16 << 20  # of their grammars, which can be fifty times as long as the guides
_SHOWN_CHARS = 300  # of a trial's standard error


@dataclass
class _Task:
    guide: Guide
    then: Callable[[str], Any]
    future: "Future[Any]"


@dataclass(frozen=True)
class _Trial:
    result: str | Exception  # the grammar, or why it is refused
    slow: bool


class _Lane:
    """Threads that run tasks, the lowest rank first and equal ranks in order of arrival."""

    def __init__(self, threads: int, run: Callable[[_Task], None]) -> None:
        self._tasks: PriorityQueue[tuple[int, int, _Task | None]] = PriorityQueue()
        self._arrivals, self._threads, self._run = count(), threads, run
        for _ in range(threads):
            threading.Thread(target=self._work, name="grammar-compiler", daemon=True).start()

    def put(self, rank: int, task: _Task | None) -> None:
        self._tasks.put((rank, next(self._arrivals), task))

    def close(self) -> None:
        for _ in range(self._threads):
            self.put(-1, None)

    def _work(self) -> None:
        while task := self._tasks.get()[2]:
            if not task.future.cancelled():
                self._run(task)


class GrammarCompiler:
    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._trials: OrderedDict[Guide, _Trial] = OrderedDict()
        self._lock = threading.Lock()
        self._quick = _Lane(_QUICK_THREADS, lambda task: self._run(task, slow_lane=False))
        self._slow = _Lane(1, lambda task: self._run(task, slow_lane=True))

    def submit(self, guide: Guide, then: Callable[[str], T]) -> "Future[T]":
        """Call `then` on a thread of ours with the guide's grammar, once that is known to be safe to compile."""
        task = _Task(guide, then, Future())
        self._quick.put(_size(guide), task)
        return task.future

    def close(self) -> None:
        self._quick.close()
        self._slow.close()

    def _run(self, task: _Task, slow_lane: bool) -> None:
        try:
            trial = self._trials.get(task.guide) or self._try(task.guide, slow_lane)
        except Exception as error:
            trial = _Trial(error, slow=False)
        if trial is None or (trial.slow and not slow_lane and isinstance(trial.result, str)):
            self._slow.put(0, task)
        elif task.future.set_running_or_notify_cancel():
            if isinstance(trial.result, Exception):
                task.future.set_exception(trial.result)
                return
            try:
                task.future.set_result(task.then(trial.result))
            except Exception as error:
                task.future.set_exception(error)

    def _try(self, guide: Guide, slow_lane: bool) -> _Trial | None:
        """None if the short trial of the quick lane was not enough."""
        status, output = _run_trial(guide, self._max_seconds, 0 if slow_lane else _QUICK_CPU_SECONDS)
        if status == -signal.SIGPROF:
            return None
        result: str | InvalidRequest = output
        if status == grammar_trial.REFUSED:
            result = InvalidRequest(output, FIELD)
        elif status == -signal.SIGALRM:
            result = too_slow("compile", self._max_seconds)
        elif status:
            result = unusable("it is too large or too deeply nested to compile")
        trial = _Trial(result, slow_lane)
        with self._lock:
            self._trials[guide] = trial
            while len(self._trials) > _REMEMBERED or self._remembered_chars() > _REMEMBERED_CHARS:
                self._trials.popitem(last=False)
        return trial

    def _remembered_chars(self) -> int:
        return sum(len(trial.result) for trial in self._trials.values() if isinstance(trial.result, str))


def _size(guide: Guide) -> int:
    return len(guide.text) + sum(map(_size, guide.parts))


def _run_trial(guide: Guide, max_seconds: float, max_cpu_seconds: float) -> tuple[int, str]:
    """0 and the grammar if it compiled, `REFUSED` and the reason, or else minus the signal that ended the trial."""
    script, import_path = grammar_trial.__file__, [Path(triton_tally.__file__).parents[1], *filter(None, sys.path)]
    trial = subprocess.run(
        [python_executable(), "-S", script, str(max(max_seconds, 1e-6)), str(max_cpu_seconds)],
        input=msgspec.json.encode(guide),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_path))},
    )
    if trial.returncode > 0 and trial.returncode != grammar_trial.REFUSED:
        raise RequestError(f"Cannot compile guides: {trial.stderr.decode(errors='replace')[-_SHOWN_CHARS:]}")
    return trial.returncode, trial.stdout.decode(errors="replace")
