"""Exactly the public fields of each version. Slots make any other name an error."""

import os
from collections.abc import Callable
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

_INT32, _UINT64 = range(-(2**31), 2**31), range(2**64)
_RANGES = dict.fromkeys(("max_tokens", "end_id", "pad_id", "top_k", "min_tokens", "prompt_ignore_length"), _INT32)
_RANGES |= {"seed": _UINT64, "logprobs": _INT32, "prompt_logprobs": _INT32, "n": _INT32, "best_of": _INT32}
_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_TYPES: dict[str, Any] = dict.fromkeys(_RANGES, int | None) | dict.fromkeys(_FLOATS, float | int | None)
_TYPES |= {name: bool for name, default in _DEFAULTS.items() if isinstance(default, bool)}
_TYPES |= {"bad_token_ids": list | None, "stop_token_ids": list | None, "logits_processor": Callable | list | None}


def check_types(params: Any) -> None:
    """The dataclass takes anything. Its values meet their types in the bindings of the C++ request."""
    for name, kind in _TYPES.items():
        value = getattr(params, name)
        if not isinstance(value, kind) or (name in _RANGES and value is not None and value not in _RANGES[name]):
            raise TypeError(f"incompatible function arguments: {name}={value!r}")
    if any(type(token) is not int for token in (params.bad_token_ids or []) + (params.stop_token_ids or [])):
        raise TypeError("incompatible function arguments: token ids must be Python ints")
    if (bias := params.embedding_bias) is not None and (str(bias.dtype), bias.dim()) != ("torch.float32", 1):
        raise TypeError("embedding_bias must be a float32 vector")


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
    [(name, _TYPES.get(name, object), field(default=value)) for name, value in _DEFAULTS.items()],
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
