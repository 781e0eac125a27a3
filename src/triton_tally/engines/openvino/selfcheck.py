"""Comparing an exported model with transformers, so that a wrong export is never served.

transformers is given the weights as they are stored, quantized or not. So the limit stays as tight for INT8.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from triton_tally.engines.openvino.runner import Runner
from triton_tally.engines.paged.step import BLOCK_SIZE, SequenceSlice, blocks_for
from triton_tally.runtime.errors import TallyError

_TOKENS = BLOCK_SIZE + 8
# Far above float32's noise on the unlikeliest token of a random text, and far below a missing feature.
_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Reference:
    """What transformers makes of a random text."""

    ids: list[int]
    log_probs: Any

    @classmethod
    def of(cls, model: Any, context_length: int) -> "Reference":
        vocab_size = model.config.get_text_config().vocab_size
        ids = np.random.default_rng(0).integers(vocab_size, size=min(_TOKENS, context_length)).tolist()
        with torch.no_grad():
            return cls(ids, model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1))

    def compare(self, runner: Runner) -> float:
        """The largest difference of any logprob, over a first slice, a later one and a single token."""
        count = len(self.ids)
        cuts = sorted({0, count // 2, count - 1, count})
        logits = [
            runner.run([SequenceSlice(self.ids[start:end], start, range(blocks_for(count)), end - start)]).copy()
            for start, end in pairwise(cuts)
        ]
        log_probs = torch.from_numpy(np.concatenate(logits)).log_softmax(-1)
        difference = float((log_probs - self.log_probs).abs().max())
        if not difference <= _TOLERANCE:
            raise TallyError(f"once exported, its logprobs differ from transformers' by {difference:.2g}")
        return difference
