"""The per-token tensors in OpenAI's two forms.

Entries become JSON as soon as their response arrives. That keeps a long answer small in memory, spreads the
work over the generation, and makes merging responses a matter of appending to a list.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.json import encode

from triton_tally.client import Response

Columns = dict[str, list[Raw]]
"""OpenAI's `logprobs` object. Each `Raw` is a run of items with no brackets, so a list is one array."""

CHAT_OUTPUTS = (
    *("output_tokens", "output_log_probs", "output_token_bytes", "output_token_byte_lens"),
    *("top_tokens", "top_log_probs", "top_token_bytes", "top_token_byte_lens"),
)
COMPLETION_OUTPUTS = (
    *(f"{part}_{name}" for part in ("output", "prompt") for name in ("ids", "tokens", "log_probs")),
    *(f"{part}_{name}" for part in ("top", "prompt_top") for name in ("ids", "tokens", "log_probs")),
    *("output_text_offsets", "prompt_text_offsets"),
)
CHAT_COLUMNS = ("content",)
COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

_TOKENS_AT_ONCE = 256


class _Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _Entry(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


def add_chat_entries(columns: Columns, response: Response) -> None:
    tokens, logprobs, spellings = _spelled(response, "output")
    alternatives = _rows(list(map(_Alternative, *_spelled(response, "top"))), len(tokens))
    _extend(columns["content"], list(map(_Entry, tokens, logprobs, spellings, alternatives)))


def add_completion_entries(columns: Columns, response: Response) -> None:
    if "prompt_ids" in response:
        _add_scored(columns, response, "prompt", "prompt_top")
    _add_scored(columns, response, "output", "top")


def _add_scored(columns: Columns, response: Response, part: str, top: str) -> None:
    ids, tokens, logprobs = (
        _values(response, f"{part}_ids"),
        _tokens(response, part),
        _values(response, f"{part}_log_probs"),
    )
    unscored = [None] * (len(ids) - len(logprobs))  # nothing predicts a prompt's first token
    _extend(columns["tokens"], tokens)
    _extend(columns["token_logprobs"], unscored + logprobs)
    _extend(columns["text_offset"], _values(response, f"{part}_text_offsets"))
    _extend(columns["top_logprobs"], unscored)
    chosen = list(zip(ids[len(unscored) :], tokens[len(unscored) :], logprobs, strict=True))
    for rows, piece in _pieces(response, top, len(chosen)):
        flat = _values(piece, f"{top}_ids"), _tokens(piece, top), _values(piece, f"{top}_log_probs")
        alternatives = (_rows(column, len(chosen[rows])) for column in flat)
        _extend(columns["top_logprobs"], list(map(_by_token, chosen[rows], *alternatives)))


def _pieces(response: Response, top: str, count: int) -> Iterator[tuple[slice, Response]]:
    """The alternatives of a few hundred tokens at a time, since as Python objects they take ten times the memory."""
    names = [name for name in (f"{top}_ids", f"{top}_tokens", f"{top}_log_probs") if name in response]
    for start in range(0, count, _TOKENS_AT_ONCE):
        rows = slice(start, start + _TOKENS_AT_ONCE)
        yield rows, {name: response[name][:, rows] for name in names}


def _by_token(
    chosen: tuple[int, str, float], ids: list[int], tokens: list[str], values: list[float]
) -> dict[str, float]:
    """The alternatives and the chosen token, which keeps its plain name if another prints the same."""
    chosen_id, chosen_token, chosen_logprob = chosen
    logprobs = dict(zip(tokens, values, strict=True))
    if len(logprobs) < len(tokens) or (chosen_token in logprobs and ids[tokens.index(chosen_token)] != chosen_id):
        logprobs = {}
        for token_id, token, logprob in zip(ids, tokens, values, strict=True):
            clashes = token in logprobs or (token == chosen_token and token_id != chosen_id)
            logprobs[f"{token} (id {token_id})" if clashes else token] = logprob
    logprobs[chosen_token] = chosen_logprob
    return logprobs


def _spelled(response: Response, part: str) -> tuple[list[str], list[float], list[list[int]]]:
    joined = _values(response, f"{part}_token_bytes")
    borders = accumulate(_values(response, f"{part}_token_byte_lens"), initial=0)
    spellings = [joined[start:end] for start, end in pairwise(borders)]
    return _tokens(response, part), _values(response, f"{part}_log_probs"), spellings


def _tokens(response: Response, part: str) -> list[str]:
    return list(map(bytes.decode, _values(response, f"{part}_tokens")))


def _values(response: Response, name: str) -> list[Any]:
    tensor: np.ndarray | None = response.get(name)
    return [] if tensor is None else tensor.ravel().tolist()


def _rows(items: list[Any], count: int) -> list[list[Any]]:
    if not items:
        return [items] * count
    width = len(items) // count
    return [items[start : start + width] for start in range(0, len(items), width)]


def _extend(column: list[Raw], items: list[Any]) -> None:
    if items:
        column.append(Raw(encode(items)[1:-1]))
