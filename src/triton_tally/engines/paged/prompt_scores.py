"""The scores of prompts, kept so that prompts which begin alike share that work too.

The KV cache holds no logits, so it cannot score a cached prefix. This cache holds the scores themselves: of the tokens
in each whole block, under the digest of all tokens up to that block's end.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from msgspec import msgpack

from triton_tally.engines.paged.blocks import BLOCK_SIZE
from triton_tally.protocol.engine import EngineRequest, Scores
from triton_tally.sampling.logprobs import add_scores

_MAX_ALTERNATIVES = 20  # as many as a client can ask for, which bounds a block at 9 KiB. A beam search may use more


class ScoreCache:
    """Holds so many blocks, and evicts the least recently used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[bytes, tuple[int, bytes]] = OrderedDict()  # alternatives for a token; packed scores

    def get(self, digest: bytes, top: int) -> Scores | None:
        """A block's scores, if it has at least `top` alternatives for each token."""
        kept, packed = self._blocks.get(digest, (-1, b""))
        return msgpack.decode(packed, type=Scores).narrowed(top) if kept >= top else None

    def put(self, digest: bytes, top: int, scores: Scores) -> None:
        top = min(top, _MAX_ALTERNATIVES)
        if digest not in self._blocks or self._blocks[digest][0] < top:
            self._blocks[digest] = top, msgpack.encode(scores.narrowed(top))
        if len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def touch(self, digests: Sequence[bytes]) -> None:
        """Mark a prompt's blocks as used. Its first stays longest, since the others are no use without it."""
        for digest in reversed(digests):
            if digest in self._blocks:
                self._blocks.move_to_end(digest)


class PromptScorer:
    """Collects one prompt's scores, from the cache as far as that has them, and then from logits."""

    def __init__(self, request: EngineRequest, digests: Sequence[bytes], cache: ScoreCache) -> None:
        self._request, self._digests, self._cache = request, digests, cache
        self._scores = Scores()

    @property
    def next_row(self) -> int:
        """The first position whose logits are still needed. They score the token after it."""
        return len(self._scores.log_probs)

    def read_cache(self) -> None:
        for block in range(self._whole_blocks, len(self._digests)):
            if not (cached := self._cache.get(self._digests[block], self._request.top_log_probs)):
                break
            self._scores.extend(cached.part(self.next_row - _first_row(block), BLOCK_SIZE))
        self._cache.touch(self._digests)

    def add(self, logits: np.ndarray) -> None:
        """Take the rows from `next_row` on."""
        top, done = self._request.top_log_probs, self._whole_blocks
        ids = self._request.prompt[self.next_row + 1 :][: len(logits)]
        add_scores(self._scores, logits[: len(ids)], ids, top, ranks=True)  # a later request may want the ranks
        for block in range(done, self._whole_blocks):
            self._cache.put(self._digests[block], top, self._scores.part(_first_row(block), _first_row(block + 1)))

    def finish(self) -> Scores:
        self._cache.touch(self._digests)
        if not self._request.prompt_ranks:
            self._scores.ranks = []
        return self._scores

    @property
    def _whole_blocks(self) -> int:
        return (self.next_row + 1) // BLOCK_SIZE


def _first_row(block: int) -> int:
    """The row that scores a block's first token. The prompt's first token has none."""
    return max(block * BLOCK_SIZE - 1, 0)
