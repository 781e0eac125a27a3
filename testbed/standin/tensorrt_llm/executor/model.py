"""The forward pass."""

import inspect
import os
from functools import cache
from typing import Any

import torch

from .lora import Weights, applied
from .setup import Setup

_FREE_VOCABULARY = 1024


class Model:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(1)
        self._model = _load(setup.weights, setup.dtype)
        self.vocab_size = self._model.config.vocab_size
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # in transformers 5
        self._cache_name = "cache" if renamed else "past_key_values"

    def forward(self, ids: list[int], cache: Any, rows: int, adapter: Weights) -> tuple[torch.Tensor, Any]:
        """The logits of the last `rows` ids, and the KV cache with all of them in it."""
        with applied(self._model, adapter):
            result = self._model(torch.tensor([ids]), **{self._cache_name: cache}, use_cache=True, logits_to_keep=rows)
        return result.logits[0].float(), getattr(result, "cache", None) or result.past_key_values


class FreeModel:
    vocab_size = _FREE_VOCABULARY

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._logits = torch.randn(1, self.vocab_size, generator=torch.Generator().manual_seed(0))

    def forward(self, ids: list[int], cache: Any, rows: int, adapter: Weights) -> tuple[torch.Tensor, Any]:
        return self._logits.expand(rows, -1), None


def load_model(setup: Setup) -> Model | FreeModel:
    return FreeModel() if os.environ.get("STANDIN_FREE") else Model(setup)


@cache
def _load(weights: str, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(weights, dtype=getattr(torch, dtype)).eval()
