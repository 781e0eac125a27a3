"""Refusing an input that is too long, before time and memory are spent on reading all of it."""

from collections.abc import Callable, Mapping

import numpy as np

from triton_tally.protocol.errors import refuse
from triton_tally.protocol.limits import check_count, too_many_tokens
from triton_tally.protocol.tensors import MAX_LOG_PROB_TOKEN_IDS
from triton_tally.settings import Settings
from triton_tally.store.directory import Manifest

CONTEXT = "the model's context"

_PIECE_CHARS = 32_000
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add to its count
_BIAS_INPUTS = ("logit_bias_ids", "logit_bias_values", "embedding_bias_words", "embedding_bias_weights")


def check_list_lengths(arrays: Mapping[str, np.ndarray], manifest: Manifest, settings: Settings) -> None:
    """As Python objects, the numbers of a list take eight times the bytes that they took on the wire."""
    context = manifest.context_length
    if (ids := arrays.get("prompt_token_ids")) is not None and ids.shape[-1] > context:
        raise too_many_tokens("prompt_token_ids", ids.shape[-1], context, CONTEXT)
    limits = dict.fromkeys(_BIAS_INPUTS, (settings.max_bias_entries, "max_bias_entries")) | {
        "stop_token_ids": (settings.max_stop_words, "max_stop_words"),
        "allowed_token_ids": (manifest.vocab_size, "the vocabulary"),
    }
    for name, (limit, setting) in limits.items():
        if name in arrays:
            check_count(name, arrays[name].shape[-1], "entries", limit, setting)
    if (ids := arrays.get("log_prob_token_ids")) is not None and ids.shape[-1] > MAX_LOG_PROB_TOKEN_IDS:
        raise refuse("log_prob_token_ids", f"must have at most {MAX_LOG_PROB_TOKEN_IDS} entries", ids.shape[-1])


def check_text_may_fit(name: str, text: str, encode: Callable[[str], list[int]], context: int) -> None:
    """Count a long text piece by piece, and stop once it is certain not to fit.

    A tokenizer takes some hundred bytes for each character, so a text that passes costs about what the context does.
    """
    at_least = 0
    for start in range(0, len(text) - _PIECE_CHARS, _PIECE_CHARS):
        at_least += len(encode(text[start : start + _PIECE_CHARS])) - _TOKENS_PER_CUT
        # A text with little left is counted whole, so that the client learns by how much it is over.
        if at_least > context and len(text) - start > 4 * _PIECE_CHARS:
            raise too_many_tokens(name, at_least, context, CONTEXT, exact=False)
