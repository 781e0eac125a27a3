"""Each backend's sampler and logprobs. Options that some backend may ignore are ignored by all."""

from typing import Any

import torch

from .._version import NEW
from ..sampling_params import is_greedy
from .result import Logprob

_TENSORRT_MAX_TOP_K = 1024


def sample(logits: torch.Tensor, params: Any, generator: torch.Generator, compiled: bool) -> int:
    if is_greedy(params):
        return int(logits.argmax())
    probabilities, order = (logits / (params.temperature or 1)).softmax(0).sort(descending=True)
    if params.top_k:
        probabilities[min(params.top_k, _TENSORRT_MAX_TOP_K) if compiled else params.top_k :] = 0
        probabilities /= probabilities.sum()
    probabilities[probabilities.cumsum(0) - probabilities >= (params.top_p or 1)] = 0
    return int(order[torch.multinomial(probabilities, 1, generator=generator)])


def is_asked(k: int | None) -> bool:
    return k is not None if NEW else bool(k)


def entry(logits: torch.Tensor, k: int, also: int | None) -> dict[int, Logprob]:
    """The best k, and then the token `also` if it is not among them."""
    log_probs = logits.log_softmax(0)
    ids = log_probs.topk(k).indices.tolist()
    ranks = {token: rank for rank, token in enumerate(ids, 1)}
    if also is not None and also not in ranks:
        ranks[also] = int((log_probs > log_probs[also]).sum()) + 1
    return {token: Logprob(float(log_probs[token]), rank) for token, rank in ranks.items()}
