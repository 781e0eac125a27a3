"""What applies a model's head, under the name that Tally's hook wraps."""

from typing import Any

import torch


class LogitsProcessor:
    def forward(
        self, hidden_states: torch.Tensor, lm_head: Any, attn_metadata: Any, return_context_logits: bool = False
    ) -> torch.Tensor:
        if not return_context_logits:
            hidden_states = hidden_states[attn_metadata.seq_lens_cuda.cumsum(0) - 1]
        return lm_head(hidden_states).float()
