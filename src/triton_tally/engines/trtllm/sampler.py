"""Tally's sampler for one request, in torch, on whichever device the logits are."""

import hashlib
import math
from collections import defaultdict

import torch

from triton_tally.engines.trtllm.guide import GuideMatcher
from triton_tally.protocol.engine import EngineRequest


class Sampler:
    """A pick depends only on the logits, the tokens so far and the seed.

    So every rank picks the same token, and neither a repeated call nor a resumed request changes the text.
    """

    def __init__(self, request: EngineRequest, guide: GuideMatcher | None, like: torch.Tensor) -> None:
        self._request, self._sampling, self.guide = request, request.sampling, guide
        self._device = like.device
        self._followed = len(request.prompt)
        self._generator = torch.Generator(like.device)
        self._bias_ids = self._ids(list(self._sampling.logit_bias))
        self._bias = like.new_tensor(list(self._sampling.logit_bias.values()), dtype=torch.float64)
        self._counts = torch.zeros_like(like, dtype=torch.float32)
        self._in_prompt = torch.zeros_like(like, dtype=torch.bool)
        if self._sampling.repetition_penalty != 1:
            self._in_prompt[self._ids(request.prompt)] = True
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in self._sampling.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._start_lengths = {len(start) for start in self._banned_after}

    def pick(self, logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        """The id to follow `tokens`, or -1 if none is allowed. It stays on the device."""
        self._follow(tokens)
        position = len(tokens) - len(self._request.prompt)
        # In double precision no temperature or penalty that a client can send overflows.
        scores = self._penalize(logits.to(torch.float64, copy=True))
        self._mask(scores, tokens, position)
        best, token = scores.max(0)
        if self._sampling.temperature:
            token = self._draw(self._truncate((scores - best) / self._sampling.temperature), position)
        return torch.where(best > -math.inf, token, -1)

    def _ids(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._device)

    def _follow(self, tokens: list[int]) -> None:
        new, self._followed = tokens[self._followed :], len(tokens)
        if self.guide:
            self.guide.follow(new)
        sampling = self._sampling
        if new and (sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty):
            self._counts.index_add_(0, self._ids(new), self._counts.new_ones(len(new)))

    def _penalize(self, scores: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[self._bias_ids] += self._bias
        if (penalty := sampling.repetition_penalty) != 1:
            lowered = torch.where(scores > 0, scores / penalty, scores * penalty)
            scores = torch.where(self._in_prompt | (self._counts > 0), lowered, scores)
        if sampling.presence_penalty:
            scores.sub_(self._counts.sign(), alpha=sampling.presence_penalty)
        if sampling.frequency_penalty:
            scores.sub_(self._counts, alpha=sampling.frequency_penalty)
        return scores

    def _mask(self, scores: torch.Tensor, tokens: list[int], position: int) -> None:
        banned = list(self._request.end_ids) if position < self._request.min_tokens else []
        for length in self._start_lengths:
            if length <= len(tokens):
                banned += self._banned_after.get(tuple(tokens[len(tokens) - length :]), ())
        if banned:
            scores.index_fill_(0, self._ids(banned), -math.inf)
        if self.guide:
            scores.masked_fill_(torch.from_numpy(~self.guide.allowed()).to(self._device), -math.inf)

    def _truncate(self, scores: torch.Tensor) -> torch.Tensor:
        """Apply top-k, top-p and min-p to scores whose best is 0."""
        sampling = self._sampling
        if 0 < sampling.top_k < len(scores):
            scores.masked_fill_(scores < scores.topk(sampling.top_k).values[-1], -math.inf)
        if 0 < sampling.top_p < 1:
            ranked, order = scores.softmax(0).sort(descending=True, stable=True)
            beyond = ranked.cumsum(0) - ranked >= sampling.top_p
            scores.masked_fill_(beyond.scatter(0, order, beyond), -math.inf)
        if sampling.min_p:
            scores.masked_fill_(scores < math.log(sampling.min_p), -math.inf)
        return scores

    def _draw(self, scores: torch.Tensor, position: int) -> torch.Tensor:
        """The winner of a race of exponential clocks is a sample from the softmax."""
        digest = hashlib.blake2b(f"{self._sampling.seed} {position}".encode(), digest_size=7).digest()
        self._generator.manual_seed(int.from_bytes(digest, "little"))
        clocks = torch.empty_like(scores).exponential_(generator=self._generator).clamp_min_(1e-300)
        return (scores - clocks.log_()).argmax()
