"""The ensemble inputs that chat and completions share."""

from triton_tally.gateway.core.inputs import check_stops, id_array, temperature_inputs
from triton_tally.gateway.core.plan import Inputs
from triton_tally.gateway.openai.schema import GenerationRequest
from triton_tally.protocol.errors import refuse
from triton_tally.protocol.limits import check_count
from triton_tally.settings import Settings

PARAMS = {
    "num_return_sequences": "n",
    "stop_words": "stop",
    "logit_bias_ids": "logit_bias",
    "logit_bias_values": "logit_bias",
    "log_prob_token_ids": "logprob_token_ids",
    "return_prompt_ranks": "prompt_logprobs",
}
"""The request's field behind each tensor that has another name."""

_SAME_NAME = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "ignore_eos",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "cache_salt",
    "include_stop_str_in_output",
    "add_special_tokens",
)
_SEEDS = 1 << 64


def sampling_inputs(request: GenerationRequest, settings: Settings) -> Inputs:
    check_stops("stop", request.stop, settings)
    check_count("logit_bias", len(request.logit_bias or ()), "entries", settings.max_bias_entries, "max_bias_entries")
    inputs = {name: getattr(request, name) for name in _SAME_NAME} | _choice_inputs(request, settings)
    inputs |= temperature_inputs(request.temperature, request.top_p)
    inputs["stop"] = request.stop or None
    inputs["top_k"] = 0 if request.top_k == -1 else request.top_k  # vLLM's way to say unset
    for name in ("stop_token_ids", "allowed_token_ids"):
        if ids := getattr(request, name):
            inputs[name] = id_array(name, ids)
    if request.logit_bias:
        inputs["logit_bias_ids"] = list(request.logit_bias)
        inputs["logit_bias_values"] = list(request.logit_bias.values())
    return inputs


def _choice_inputs(request: GenerationRequest, settings: Settings) -> Inputs:
    """A prompt's `n` choices are one request to the ensemble, which gives choice i the seed plus i."""
    if request.n > settings.max_choices:
        raise refuse("n", f"must be at most {settings.max_choices} (max_choices)", request.n)
    if request.seed is not None and not -_SEEDS // 2 <= request.seed < _SEEDS:
        raise refuse("seed", "must fit in 64 bits", request.seed)
    seed = None if request.seed is None else request.seed % _SEEDS
    return {"num_return_sequences": request.n if request.n > 1 else None, "seed": seed}
