"""Prints the grammar for the guide on standard input and compiles it, as a script whose crash harms nothing.

See `grammar_compiler.py`.
"""

import os
import resource
import signal
import sys
import threading

import msgspec
from llguidance import LLMatcher, LLTokenizer

from triton_tally.protocol.engine import Guide
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.sampling.grammar import grammar_of

REFUSED = 3
"""The exit status when it prints why the guide cannot be used."""

_MEMORY_BYTES = 224 << 20  # a schema that fills `max_guide_chars` with an enum takes 35 MiB
_STACK_BYTES = 1 << 20  # less than any thread of the server has


def _write_grammar() -> str:
    try:
        grammar = grammar_of(msgspec.json.decode(sys.stdin.buffer.read(), type=Guide))
        sys.stdout.buffer.write(grammar.encode())
    except InvalidRequest as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(REFUSED)
    except MemoryError:
        os.abort()  # as llguidance does
    return grammar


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
    threading.Thread(target=_compile, args=[_write_grammar()]).start()
