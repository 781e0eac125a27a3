"""Trying a grammar in a process of its own. Some take minutes, gigabytes or the whole stack to compile."""

import os
import signal
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import llguidance

from triton_tally.protocol.engine import Guide
from triton_tally.protocol.errors import RequestError
from triton_tally.sampling.grammar import grammar_of, too_slow, unusable

_SHOWN = 300


@lru_cache(maxsize=64)
def tried_grammar(guide: Guide, max_seconds: float) -> str:
    grammar = grammar_of(guide)
    trial = subprocess.run(
        [_python(), "-S", Path(__file__).with_name("grammar_trial.py"), str(max(max_seconds, 1e-6))],
        input=grammar.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parents[1])},
    )
    if trial.returncode == -signal.SIGALRM:
        raise too_slow("compile", max_seconds)
    if trial.returncode < 0:
        raise unusable("it is too large or too deeply nested to compile")
    if trial.returncode:
        raise RequestError(f"Cannot compile guides: {trial.stderr.decode(errors='replace')[-_SHOWN:]}")
    return grammar


def _python() -> str:
    """In Triton's stub, `sys.executable` need not be a Python."""
    is_python = Path(sys.executable or "").name.startswith("python")
    return sys.executable if is_python else str(Path(sys.prefix, "bin", "python3"))
