"""Exactly the public fields of each version. Slots make any other name an error."""

import os
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from ._version import NEW

_UNSET = """
    end_id pad_id bad bad_token_ids stop stop_token_ids embedding_bias logits_processor best_of top_k top_p
    top_p_min top_p_reset_ids top_p_decay seed temperature min_tokens beam_search_diversity_rate
    repetition_penalty presence_penalty frequency_penalty prompt_ignore_length length_penalty early_stopping
    no_repeat_ngram_size min_p beam_width_array logprobs prompt_logprobs additional_model_outputs
    guided_decoding truncate_prompt_tokens
"""
_OFF = """
    include_stop_str_in_output apply_batched_logits_processor use_beam_search return_context_logits
    return_generation_logits return_encoder_output return_perf_metrics ignore_eos
"""
_ON = """
    exclude_input_from_output detokenize add_special_tokens skip_special_tokens spaces_between_special_tokens
"""
_DEFAULTS: dict[str, Any] = {"max_tokens": 32, "n": 1}
_DEFAULTS |= dict.fromkeys(_UNSET.split()) | dict.fromkeys(_OFF.split(), False) | dict.fromkeys(_ON.split(), True)
if NEW:
    _DEFAULTS |= {"logprobs_mode": "raw", "thinking_token_budget": None, "return_routed_experts": False}
    _DEFAULTS |= {"logprobs_simple_format": False, "prompt_logprobs_simple_format": False}
else:
    _DEFAULTS |= {"lookahead_config": None}


def _validate(self: Any) -> None:
    self.pad_id = self.end_id if self.pad_id is None else self.pad_id
    self.best_of = self.best_of or self.n
    if (self.temperature or 0) < 0 or (self.top_k or 0) < 0 or not 0 <= (self.top_p or 0) <= 1:
        raise ValueError("temperature, top_k or top_p is out of range")
    if self.best_of < self.n:
        raise ValueError("best_of is below n")
    many = self.best_of > 1 and not self.use_beam_search
    if many and is_greedy(self) and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
        raise ValueError("greedy decoding gives one sequence")
    if NEW and not all(0 <= (k or 0) <= 100 for k in (self.logprobs, self.prompt_logprobs)):
        raise ValueError("logprobs must be from 0 to 100")


def is_greedy(params: Any) -> bool:
    unset = params.temperature is None and params.top_k is None and params.top_p is None
    return unset or params.temperature == 0 or params.top_k == 1


SamplingParams = make_dataclass(
    "SamplingParams",
    [(name, Any, field(default=value)) for name, value in _DEFAULTS.items()],
    namespace={"__post_init__": _validate},
    slots=True,
    kw_only=True,
)
SamplingParams.__module__ = __name__  # for pickle


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None
