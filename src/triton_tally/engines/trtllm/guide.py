"""Guides inside the library's workers, with the same grammars as on the CPU.

The library's own guided decoding compiles inside its generation loop, where a slow schema stops every
stream, and it masks the logits before their logprobs are taken. This keeps to what llguidance 0.7 has,
because TensorRT-LLM pins that.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from triton_tally.protocol.engine import Guide
from triton_tally.sampling.grammar import Pieces, unusable
from triton_tally.sampling.grammar_compiler import tried_grammar
from triton_tally.store.directory import EngineDir
from triton_tally.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Grammar:
    """All that a process needs to compile a guide, since a compiled one cannot be sent."""

    source: str
    tokenizer_file: Path
    vocab_size: int


def prepare(guide: Guide, directory: EngineDir, max_seconds: float) -> tuple[Grammar, float]:
    """A grammar that is safe to hand to the workers, and the seconds that they will need for it."""
    source = tried_grammar(guide, max_seconds)
    grammar = Grammar(source, directory.tokenizer_file, directory.manifest.vocab_size)
    start = time.monotonic()
    compile_grammar(grammar)
    return grammar, time.monotonic() - start


@lru_cache(maxsize=64)
def compile_grammar(grammar: Grammar) -> LLMatcher:
    """A matcher at the start of the text. It is shared, so use a copy."""
    matcher = LLMatcher(_tokenizer(grammar.tokenizer_file, grammar.vocab_size), grammar.source, log_level=0)
    _mask(matcher)  # part of the work is put off until here
    return matcher


class GuideMatcher:
    """Which tokens a guide allows, as the text grows."""

    def __init__(self, grammar: Grammar, end_ids: tuple[int, ...]) -> None:
        self._matcher = compile_grammar(grammar).deep_copy()
        self._end_ids = list(end_ids)
        self.seconds = 0.0  # that the latest mask took

    def follow(self, tokens: list[int]) -> None:
        for token in tokens:
            self._matcher.consume_token(token)

    def allowed(self) -> np.ndarray:
        start = time.monotonic()
        mask = _mask(self._matcher)
        self.seconds = time.monotonic() - start
        allowed = mask[:-1]
        allowed[self._end_ids] = mask[-1]
        return allowed


@dataclass
class Primer:
    """A logits processor that only makes the library's workers compile a guide, beside their loop."""

    grammar: Grammar

    def __call__(self, req_id: int, logits: Any, token_ids: Any, stream_ptr: Any, client_id: Any) -> None:
        threading.Thread(target=self._compile, name="guide", daemon=True).start()

    def _compile(self) -> None:
        with suppress(Exception):  # the request itself will meet the same error, and report it
            compile_grammar(self.grammar)


@cache
def _tokenizer(path: Path, vocab_size: int) -> LLTokenizer:
    pieces = Pieces(Vocabulary.load(path, vocab_size).plain)
    return LLTokenizer(TokenizerWrapper(pieces), slices=LLTokenizer.json_slices())


def _mask(matcher: LLMatcher) -> np.ndarray:
    """For each id whether it may come next, and last, whether the text may end."""
    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    if matcher.is_error():
        raise unusable(matcher.get_error().partition("<state>")[0])
    return mask
