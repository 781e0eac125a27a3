"""Compiles the grammar on standard input, as a script whose crash harms nothing. See `grammar_compiler.py`."""

import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 224 << 20  # a schema that fills `max_guide_chars` with an enum takes 35 MiB
_STACK_BYTES = 1 << 20  # less than any thread of the server has


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    # Both timers end this process by their signal, even if the server is gone. A limit of 0 is none.
    max_seconds, max_cpu_seconds = map(float, sys.argv[1:])
    signal.setitimer(signal.ITIMER_REAL, max_seconds)
    signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
