"""Guides inside the library's workers, with the same grammars as on the CPU.

This keeps to what llguidance 0.7 has, because TensorRT-LLM pins that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from triton_tally.sampling.grammar import Pieces, unusable
from triton_tally.text.vocabulary import Vocabulary

QUICK_GUIDE_SECONDS = 0.02  # about one step, which a guide may spend in the workers' loop


@dataclass(frozen=True)
class GuideSource:
    """All that a process needs to compile a guide, since a compiled one cannot be sent."""

    source: str
    tokenizer_file: Path
    vocab_size: int


@lru_cache(maxsize=64)
def compile_grammar(grammar: GuideSource) -> LLMatcher:
    """A matcher at the start of the text. It is shared, so use a copy."""
    matcher = LLMatcher(_tokenizer(grammar.tokenizer_file, grammar.vocab_size), grammar.source, log_level=0)
    _bitmask(matcher)  # llguidance finishes compiling with the first mask
    return matcher


class GuideMatcher:
    """Which tokens a guide allows, as the text grows."""

    def __init__(self, grammar: GuideSource, end_ids: tuple[int, ...]) -> None:
        self._matcher = compile_grammar(grammar).deep_copy()
        self._end_ids = end_ids
        self._end_marker = grammar.vocab_size  # the id that `Pieces` adds

    def follow(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._matcher.consume_token(token)

    def allowed(self) -> np.ndarray:
        """A bit for each id, in little-endian order. An end id may come once the text matches."""
        mask = bytearray(_bitmask(self._matcher))
        may_end = mask[self._end_marker // 8] >> self._end_marker % 8 & 1
        for token in self._end_ids:
            byte, bit = divmod(token, 8)
            mask[byte] = mask[byte] & ~(1 << bit) | may_end << bit
        return np.frombuffer(mask, np.uint8)


@cache
def _tokenizer(path: Path, vocab_size: int) -> LLTokenizer:
    pieces = Pieces(Vocabulary.load(path, vocab_size).plain)
    return LLTokenizer(TokenizerWrapper(pieces), slices=LLTokenizer.json_slices())


def _bitmask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise unusable(matcher.get_error().partition("<state>")[0])
    return mask
