"""Answers that a guide allows, written by a random model that knows no JSON."""

from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from triton_tally.protocol.engine import Guide
from triton_tally.sampling.grammar import Pieces, grammar_of, unusable

END = 256
TOKENIZER = LLTokenizer(TokenizerWrapper(Pieces([bytes([byte]) for byte in range(END)])))
# Mostly ASCII, and often what ends a value, so that an answer is short.
_WEIGHTS = np.array([1.0 if 32 < byte < 127 else 0.02 for byte in range(END)] + [20.0])
_WEIGHTS[list(b'"]},')] = 8
_WEIGHTS[list(b"0123.")] = 2


@cache
def compiled(schema_text):
    """Tests share the matcher, so they advance only copies of it."""
    matcher = LLMatcher(TOKENIZER, grammar_of(Guide("json_schema", schema_text)), log_level=0)
    matcher.compute_logit_bias()
    if matcher.is_error():
        raise unusable(matcher.get_error())
    return matcher


def answers(matcher, count, seed=0):
    """Those of `count` tries that end within 300 bytes. It fails if a guide leads into a dead end."""
    generator = np.random.default_rng(seed)
    for _ in range(count):
        state, text = matcher.deep_copy(), bytearray()
        while len(text) < 300:
            weights = (np.frombuffer(state.compute_logit_bias(), np.uint8) > 0) * _WEIGHTS
            assert weights.any() and not state.is_error(), f"stuck after {bytes(text)}: {state.get_error()[:200]}"
            sums = weights.cumsum()
            if (token := int(sums.searchsorted(generator.random() * sums[-1], "right"))) == END:
                yield text.decode()
                break
            state.consume_token(token)
            text.append(token)


def accepts(matcher, text):
    state = matcher.deep_copy()
    return all(map(state.consume_token, text.encode())) and state.is_accepting()
