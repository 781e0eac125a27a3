"""One request inside the engine: its tokens so far, and what a step's logits add to them."""

from functools import cached_property

import numpy as np

from triton_tally.engines.paged.blocks import Table, block_digests
from triton_tally.engines.paged.prompt_scores import PromptScorer, ScoreCache
from triton_tally.engines.paged.step import BLOCK_SIZE, SequenceSlice
from triton_tally.protocol.engine import EngineRequest, Scores, Update
from triton_tally.protocol.errors import RequestError
from triton_tally.sampling.guides import GuideState
from triton_tally.sampling.logprobs import add_scores
from triton_tally.sampling.numpy_sampler import Sampler


class Sequence:
    def __init__(
        self, key: int, request: EngineRequest, vocab_size: int, guide: GuideState | None, score_cache: ScoreCache
    ) -> None:
        self.key = key
        self.request = request
        self.guide = guide
        self.ids = list(request.prompt)
        self.table = Table()
        self.computed = 0  # ids whose keys and values are in the cache
        self.cached_tokens: int | None = None  # known once it has started
        self._vocab_size = vocab_size
        self._digests = block_digests(request.cache_scope, request.prompt)
        # It lasts until the prompt's scores are sent.
        self._scorer = PromptScorer(request, self._digests, score_cache) if request.prompt_log_probs else None

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def is_ready(self) -> bool:
        """False while it waits for its guide."""
        return self.guide is None or self.guide.is_ready

    @property
    def first_row(self) -> int:
        """The first position whose logits are needed."""
        return self._scorer.next_row if self._scorer else len(self.ids) - 1

    @property
    def reusable(self) -> int:
        """How many ids may come from the KV cache, which holds no logits.

        A run of scored blocks is taken whole, although the row that scores the next token is its last. That one
        position is computed again, which leaves its shared keys and values as they were, apart from rounding.
        """
        return min(self.first_row + 1, len(self.ids) - 1)

    @property
    def resumes(self) -> bool:
        """Whether it picks up its own earlier work, in a beam search or after preemption."""
        return self.request.resumes or self.cached_tokens is not None

    def read_cached_scores(self) -> None:
        if self._scorer:
            self._scorer.read_cache()

    def gains_from(self, other: "Sequence") -> bool:
        """Whether the block that `other` is computing is one that this prompt could then reuse."""
        block = other.computed // BLOCK_SIZE
        if block >= min(len(other._digests), (len(self.request.prompt) - 1) // BLOCK_SIZE):
            return False
        if self._scorer and not (other._scorer and other.request.top_log_probs >= self.request.top_log_probs):
            return False
        return self._digests[block] == other._digests[block]

    def next_slice(self, count: int, shortest: int) -> SequenceSlice:
        """The next `count` ids. Where that is fewer than `shortest`, it begins with some that were computed before."""
        end = self.computed + count
        start = min(self.computed, self.first_row, max(end - shortest, 0))
        rows = max(end - self.first_row, 0)
        return SequenceSlice(self.ids[start:end], start, self.table.blocks, rows, self.request.adapter)

    def advance(self, count: int, logits: np.ndarray) -> Update | None:
        """Take the logits of `next_slice`. There is an update once every id has been computed."""
        if logits.size and not np.isfinite(logits.max()):
            raise RequestError("The model gave logits that are not finite.")
        self.computed += count
        if self._scorer:
            self._scorer.add(logits)
        if self.pending:
            return None
        update = Update(self.key, scores=Scores() if self.request.log_probs else None, finished=True)
        if len(self.ids) == len(self.request.prompt):
            update.cached_tokens = self.cached_tokens
        if self._scorer:
            update.prompt_scores, self._scorer = self._scorer.finish(), None
        if self.request.max_tokens:
            self._generate(logits[-1:], update)
        return update

    def _generate(self, logits: np.ndarray, update: Update) -> None:
        request = self.request
        token = self._sampler.pick(logits[0], self.ids, self.guide.allowed() if self.guide else None)
        self.ids.append(token)
        update.ids = [token]
        update.finished = token in request.end_ids or len(self.ids) - len(request.prompt) >= request.max_tokens
        if update.scores is not None:
            add_scores(update.scores, logits, update.ids, request.top_log_probs, request.log_prob_token_ids)
        if self.guide and not update.finished:
            self.guide.accept(token)

    @cached_property
    def _sampler(self) -> Sampler:
        """Made late, so that a request in the queue holds no arrays of the vocabulary's size."""
        return Sampler(self.request, self._vocab_size)
