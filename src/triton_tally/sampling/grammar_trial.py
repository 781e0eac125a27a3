"""Compiles the grammar on standard input, as a script in a process that can be lost. See `grammar_compiler.py`."""

import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 512 << 20
_STACK_BYTES = 1 << 20  # less than any thread of the server has


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))  # ends this process even if the server is gone
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
