"""The per-token tensors as JSON."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.json import encode

from triton_tally.client import Response

ENTRY_OUTPUTS = (
    *("output_tokens", "output_log_probs", "output_token_bytes", "output_token_byte_lens"),
    *("top_tokens", "top_log_probs", "top_token_bytes", "top_token_byte_lens"),
)


class _Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _Entry(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


def entries_of(response: Response) -> list[Raw]:
    """A column with an entry for each token, as chat completions and Responses both have it."""
    tokens, logprobs, spellings = _spelled(response, "output")
    alternatives = rows_of(list(map(_Alternative, *_spelled(response, "top"))), len(tokens))
    return as_column(list(map(_Entry, tokens, logprobs, spellings, alternatives)))


def _spelled(response: Response, part: str) -> tuple[list[str], list[float], list[list[int]]]:
    joined = values_of(response, f"{part}_token_bytes")
    borders = accumulate(values_of(response, f"{part}_token_byte_lens"), initial=0)
    spellings = [joined[start:end] for start, end in pairwise(borders)]
    return tokens_of(response, part), values_of(response, f"{part}_log_probs"), spellings


def tokens_of(response: Response, part: str) -> list[str]:
    return list(map(bytes.decode, values_of(response, f"{part}_tokens")))


def values_of(response: Response, name: str) -> list[Any]:
    tensor: np.ndarray | None = response.get(name)
    return [] if tensor is None else tensor.ravel().tolist()


def rows_of(items: list[Any], count: int) -> list[list[Any]]:
    if not items:
        return [items] * count
    width = len(items) // count
    return [items[start : start + width] for start in range(0, len(items), width)]


def as_column(items: list[Any]) -> list[Raw]:
    return [Raw(encode(items)[1:-1])] if items else []
