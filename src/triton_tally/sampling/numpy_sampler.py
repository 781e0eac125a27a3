"""Picking a request's next token from the model's logits, in the order that `Sampling` gives."""

from collections import defaultdict

import numpy as np

from triton_tally.protocol.engine import EngineRequest, Sampling
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.sampling.logprobs import best_ids


class Sampler:
    """One request's options, random numbers and token counts."""

    def __init__(self, request: EngineRequest, vocab_size: int) -> None:
        self._request = request
        self._options = options = request.sampling
        self._random = np.random.default_rng(options.seed)
        self._bias_ids = np.array(list(options.logit_bias), int)
        self._bias = np.array(list(options.logit_bias.values()), float)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in options.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._ban_lengths = {len(start) for start in self._banned_after}
        self._seen = np.zeros(vocab_size, bool)
        self._seen[request.prompt] = True
        self._counts = np.zeros(vocab_size, np.int32)
        self._is_plain_greedy = options == Sampling(seed=options.seed) and not request.min_tokens

    def pick(self, logits: np.ndarray, ids: list[int], allowed: np.ndarray | None = None) -> int:
        """The token after `ids`, the prompt and all picked so far. `allowed` is the guide's mask."""
        if self._is_plain_greedy:
            return int(logits.argmax())
        scores = self.adjust(logits, ids, allowed)
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            field = "bad_words" if self._options.bad_words else "min_tokens"
            raise InvalidRequest(f"{field} leaves no token that may come next", field)
        if self._options.temperature:
            # A race of exponential clocks. Unlike a search in cumulative sums, its winner all but never
            # changes with the last bits of the logits, which depend on what else is in the batch.
            token = int((self.weights(scores) / self._random.standard_exponential(len(scores))).argmax())
        self._seen[token] = True
        self._counts[token] += 1
        return token

    def adjust(self, logits: np.ndarray, ids: list[int], allowed: np.ndarray | None = None) -> np.ndarray:
        """The logits after bias, penalties and masks, in float64, where no float32 option can overflow."""
        scores = logits.astype(float)
        scores[self._bias_ids] += self._bias
        self._penalize(scores)
        for length in self._ban_lengths:
            scores[self._banned_after.get(tuple(ids[-length:]) if length else (), [])] = -np.inf
        if len(ids) - len(self._request.prompt) < self._request.min_tokens:
            scores[list(self._request.end_ids)] = -np.inf
        return scores if allowed is None else np.where(allowed, scores, -np.inf)

    def weights(self, scores: np.ndarray) -> np.ndarray:
        """Each token's chance, relative to the best one's, after temperature, top-k, top-p and min-p."""
        options = self._options
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / options.temperature)
        if 0 < options.top_k < len(scores):
            weights *= scores >= scores[best_ids(scores, options.top_k)[-1]]
        if options.top_p < 1:
            descending = np.sort(weights[weights > 0])[::-1]
            mass = np.cumsum(descending)
            weights *= weights >= descending[np.searchsorted(mass, options.top_p * mass[-1])]
        if options.min_p:
            weights *= weights >= options.min_p
        return weights

    def _penalize(self, scores: np.ndarray) -> None:
        options = self._options
        if (penalty := options.repetition_penalty) != 1:
            seen = np.flatnonzero(self._seen)
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if options.presence_penalty or options.frequency_penalty:
            used = np.flatnonzero(self._counts > 0)
            scores[used] -= options.presence_penalty + options.frequency_penalty * self._counts[used]
