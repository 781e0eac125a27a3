"""`/v1/completions`."""

from triton_tally.client import Response
from triton_tally.gateway.core.choice_runner import Plan
from triton_tally.gateway.openai import logprobs
from triton_tally.gateway.openai.choice import OUTPUTS, Choice, Json
from triton_tally.gateway.openai.sampling import (
    PARAMS,
    Inputs,
    answer_schema,
    guide_inputs,
    sampling_inputs,
)
from triton_tally.gateway.openai.schema import CompletionRequest
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.protocol.limits import check_count, check_prompt_chars
from triton_tally.settings import Settings

_DEFAULT_MAX_TOKENS = 16
_PARAMS = PARAMS | {"text_input": "prompt", "prompt_token_ids": "prompt", "num_top_log_probs": "logprobs"}


def plan_completion(request: CompletionRequest, settings: Settings) -> Plan:
    if request.best_of not in (None, request.n):
        raise refuse("best_of", "is not supported unless it equals n", request.best_of)
    scored = request.logprobs is not None
    inputs = sampling_inputs(request, settings) | guide_inputs(answer_schema(request.response_format))
    inputs |= {
        "exclude_input_in_output": not request.echo,
        "return_log_probs": scored or None,
        "return_prompt_log_probs": (scored and request.echo) or None,
        "num_top_log_probs": request.logprobs,
    }
    if request.max_tokens is None and request.max_completion_tokens is None:
        inputs["max_tokens"] = max(_DEFAULT_MAX_TOKENS, request.min_tokens or 0)
    prompts = [inputs | prompt for prompt in _prompts(request, settings)]
    choices = [CompletionChoice(index, scored) for index in range(len(prompts) * request.n)]
    return Plan(request, prompts, choices, OUTPUTS + (logprobs.COMPLETION_OUTPUTS if scored else ()), _PARAMS)


def _prompts(request: CompletionRequest, settings: Settings) -> list[Inputs]:
    prompts: list = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    kinds = set(map(type, prompts))
    if len(kinds) != 1:
        raise InvalidRequest("prompt must be a string, or a list of only strings, ids or id lists", "prompt")
    if kinds == {int}:
        prompts = [prompts]
    check_count("prompt", len(prompts) * request.n, "entries, times n", settings.max_prompts, "max_prompts")
    check_prompt_chars("prompt", max(map(len, prompts)), settings.max_prompt_chars, "characters or ids")
    return [{"text_input" if kinds == {str} else "prompt_token_ids": prompt} for prompt in prompts]


class CompletionChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, index: int, scored: bool) -> None:
        super().__init__(index, logprobs.COMPLETION_COLUMNS if scored else ())

    def whole(self) -> Json:
        text, entries = self._take()
        return {"index": self.index, "text": text, "logprobs": entries, "finish_reason": self.finish_reason}

    def deltas(self, *, cut: bool = False) -> list[Json]:
        return [self.whole()] if self._text else []

    def _add_logprobs(self, entries: logprobs.Columns, response: Response) -> None:
        logprobs.add_completion_entries(entries, response)
