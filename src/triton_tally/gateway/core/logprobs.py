"""The per-token tensors as JSON."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.json import encode

from triton_tally.gateway.upstream.client import Response

ENTRY_OUTPUTS = (
    *("output_tokens", "output_log_probs", "output_token_bytes", "output_token_byte_lens"),
    *("top_tokens", "top_log_probs", "top_token_bytes", "top_token_byte_lens"),
)

_POSITIONS_AT_ONCE = 256


class _Alternative(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    id: int | None = None


class _Entry(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: list[int]
    top_logprobs: list[_Alternative]
    id: int | None = None


def entries_of(response: Response, part: str = "output", top: str = "top", *, with_ids: bool = False) -> list[Raw]:
    """A column with an entry for each token, as chat completions and Responses both have it."""
    tokens, logprobs, spellings, ids = _fields(response, part, with_ids)
    column = []
    if len(tokens) > len(logprobs):  # nothing predicts a prompt's first token
        column = as_column([_Entry(tokens.pop(0), None, spellings.pop(0), [], ids.pop(0))])
    for rows, piece in in_pieces(response, top, len(tokens)):
        alternatives = rows_of(list(map(_Alternative, *_fields(piece, top, with_ids))), len(tokens[rows]))
        column += as_column(list(map(_Entry, tokens[rows], logprobs[rows], spellings[rows], alternatives, ids[rows])))
    return column


def in_pieces(response: Response, top: str, count: int) -> Iterator[tuple[slice, Response]]:
    """The alternatives of a few hundred positions at a time, since as Python objects they take ten times the memory."""
    if count <= _POSITIONS_AT_ONCE:
        yield slice(None), response
        return
    names = [
        name for kind in ("ids", "tokens", "log_probs", "token_byte_lens") if (name := f"{top}_{kind}") in response
    ]
    end = 0
    for first in range(0, count, _POSITIONS_AT_ONCE):
        rows = slice(first, first + _POSITIONS_AT_ONCE)
        piece = {name: response[name][:, rows] for name in names}
        if (lengths := piece.get(f"{top}_token_byte_lens")) is not None:
            start, end = end, end + lengths.sum()
            piece[f"{top}_token_bytes"] = response[f"{top}_token_bytes"][:, start:end]
        yield rows, piece


def _fields(response: Response, part: str, with_ids: bool) -> tuple[list[str], list[float], list[list[int]], list]:
    """The labels, logprobs, bytes and ids of some tokens."""
    tokens, spellings = tokens_of(response, part), spellings_of(response, part)
    ids = values_of(response, f"{part}_ids") if with_ids else [None] * len(tokens)
    return tokens, values_of(response, f"{part}_log_probs"), spellings, ids


def tokens_of(response: Response, part: str) -> list[str]:
    return list(map(bytes.decode, values_of(response, f"{part}_tokens")))


def spellings_of(response: Response, part: str) -> list[list[int]]:
    """Each token's bytes."""
    joined = values_of(response, f"{part}_token_bytes")
    borders = accumulate(values_of(response, f"{part}_token_byte_lens"), initial=0)
    return [joined[start:end] for start, end in pairwise(borders)]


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
