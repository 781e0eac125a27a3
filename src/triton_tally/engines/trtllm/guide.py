"""Guides, through llguidance, which TensorRT-LLM depends on.

The library's own guided decoding compiles inside its generation loop, where a slow schema stops every
stream, and it masks the logits before their logprobs are taken.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from triton_tally.engines.base import Guide
from triton_tally.errors import InvalidRequest, refuse

FIELD = "guided_decoding_guide"
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    """All that a process needs to compile a guide, since a compiled one cannot be sent."""

    guide: Guide
    tokenizer_file: str
    vocab_size: int
    end_id: int


@lru_cache(maxsize=64)
def compile_grammar(grammar: Grammar) -> Any:
    """A matcher at the start of the text. It is shared, so use a copy."""
    from llguidance import LLMatcher

    tokenizer = _tokenizer(grammar.tokenizer_file, grammar.vocab_size, grammar.end_id)
    matcher = LLMatcher(tokenizer, _source(grammar.guide), log_level=0)
    matcher.compute_bitmask()  # part of the work is put off until here
    if matcher.is_error():
        raise refuse(FIELD, f"does not compile ({_cause(matcher)})", grammar.guide.text)
    return matcher


class Follower:
    """Which tokens a guide allows, as the text grows."""

    def __init__(self, grammar: Grammar, end_ids: tuple[int, ...]) -> None:
        self._grammar, self._end_ids = grammar, list(end_ids)
        self._matcher = compile_grammar(grammar).deep_copy()

    def follow(self, tokens: list[int]) -> None:
        for token in tokens:
            self._matcher.consume_token(token)

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(f"{FIELD} cannot be followed any further: {_cause(self._matcher)}", FIELD)
        allowed = np.unpackbits(bits, count=self._grammar.vocab_size, bitorder="little").view(bool)
        allowed[self._grammar.end_id] = False  # the matcher knows one end id, and the request has its own
        allowed[self._end_ids] = self._matcher.is_accepting()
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
def _tokenizer(path: str, vocab_size: int, end_id: int) -> Any:
    from llguidance import LLTokenizer

    with open(path, encoding="utf-8") as file:
        return LLTokenizer(file.read(), n_vocab=vocab_size, eos_token=end_id)


def _source(guide: Guide) -> str:
    from llguidance import LLMatcher

    try:
        if guide.kind == "regex":
            return LLMatcher.grammar_from_regex(guide.text)
        schema = guide.text if guide.kind == "json_schema" else json.dumps({"type": "object"})
        return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
    except ValueError as error:
        raise refuse(FIELD, f"does not compile ({error})", guide.text) from None


def _cause(matcher: Any) -> str:
    return " ".join(matcher.get_error().split("<state>")[0].split())[:300]
