"""Turning the library's logprobs and logits into `Scores`. What it left out is an error, never a guess."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from triton_tally.protocol.engine import LOG_PROB_FLOOR, Scores
from triton_tally.protocol.errors import RequestError

_ROWS_AT_ONCE = 256


def from_entries(
    entries: Sequence[dict[int, Any]], ids: Sequence[int], top: int, greedy: bool, ranks: bool = False
) -> Scores:
    """From one `{id: Logprob}` for each token, in no particular order, with or without that token."""
    if len(entries) != len(ids):
        raise RequestError(f"TensorRT-LLM returned {len(entries)} logprobs for {len(ids)} tokens")
    scores = Scores()
    for token, entry in zip(ids, entries, strict=True):
        if len(entry) < max(top, 1) or not (greedy or token in entry):
            raise RequestError(f"TensorRT-LLM left logprobs out for token {token}")
        # A greedy pick can be missing only if it ties with all the best.
        chosen = entry[token].logprob if token in entry else max(one.logprob for one in entry.values())
        scores.log_probs.append(chosen)
        if ranks:
            scores.ranks.append(_rank(entry, token))
        if top:
            values = {candidate: one.logprob for candidate, one in entry.items()}
            best = sorted(values, key=values.__getitem__, reverse=True)[:top]
            scores.top_ids += best
            scores.top_log_probs += map(values.__getitem__, best)
    return _floored(scores)


def from_logits(
    logits: torch.Tensor | None, ids: Sequence[int], top: int, vocab_size: int, ranks: bool = False
) -> Scores:
    """From one row of logits for each token."""
    if logits is None or len(logits) != len(ids):
        rows = 0 if logits is None else len(logits)
        raise RequestError(f"TensorRT-LLM returned logits for {rows} of {len(ids)} prompt tokens")
    scores = Scores()
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        log_probs = logits[part, :vocab_size].float().log_softmax(1)
        chosen = log_probs.gather(1, torch.tensor(ids[part], device=log_probs.device)[:, None])
        best = log_probs.topk(top)
        scores.log_probs += chosen.flatten().tolist()
        scores.top_ids += best.indices.flatten().tolist()
        scores.top_log_probs += best.values.flatten().tolist()
        if ranks:
            scores.ranks += (1 + (log_probs > chosen).sum(1, dtype=torch.int32)).tolist()
    return _floored(scores)


def _rank(entry: dict[int, Any], token: int) -> int:
    """The library numbers tied ids among the best one after another. Here they share the best of those ranks."""
    ranks = [one.rank for one in entry.values() if one.logprob == entry[token].logprob]
    if None in ranks:
        raise RequestError(f"TensorRT-LLM left the rank out for token {token}")
    return min(ranks)


def _floored(scores: Scores) -> Scores:
    total = sum(scores.log_probs) + sum(scores.top_log_probs)
    if math.isnan(total):
        raise RequestError("The model's logits are not numbers")
    if total < LOG_PROB_FLOOR:
        scores.log_probs = [max(value, LOG_PROB_FLOOR) for value in scores.log_probs]
        scores.top_log_probs = [max(value, LOG_PROB_FLOOR) for value in scores.top_log_probs]
    return scores
