"""Who picks a request's tokens: the library's sampler, Tally's, or nobody.

The library's is the faster, but its backends ignore some options without a word, define others
differently, and report logprobs after bias and masks. It gets only what all of them do alike.
"""

import secrets
from collections.abc import Iterator
from typing import Any

from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.protocol.engine import EngineRequest
from triton_tally.protocol.errors import refuse

_COLDEST = 0.01  # below this, dividing half-precision logits can overflow
_TENSORRT_MAX_TOP_K = 1024  # it lowers a larger one silently
_MAX_LOGPROBS = 100


def needs_tally_sampler(request: EngineRequest, runtime: Runtime) -> bool:
    """Whether Tally's sampler takes the request. Raises if nothing can honour it."""
    _check_limits(request, runtime)
    if not request.max_tokens:
        return False
    sampling = request.sampling
    if sampling.guide and runtime.no_guides:
        raise refuse("guided_decoding_guide", f"is unavailable: {runtime.no_guides}", sampling.guide.kind)
    beyond = next(_beyond_the_library(request, runtime), None)
    if not runtime.no_sampler:
        # TensorRT's logprobs cost a copy of all the logits. A seed has to give one text with or without them.
        seeded = sampling.temperature > 0 and sampling.seed is not None
        return bool(beyond) or (runtime.compiled and (request.log_probs or seeded))
    if beyond:
        raise refuse(beyond[0], f"is unavailable on this server, because {runtime.no_sampler}", beyond[1])
    if runtime.compiled and request.log_probs and request.max_tokens > _max_logit_rows(runtime):
        rule = f"must be at most {_max_logit_rows(runtime)} with logprobs on this server"
        raise refuse("max_tokens", rule, request.max_tokens)
    return False


def library_sampling(request: EngineRequest) -> dict[str, Any]:
    """SamplingParams for a request that is not tally_samples."""
    sampling = request.sampling
    chosen: dict[str, Any] = {"top_k": 1}
    if sampling.temperature:
        # With no seed the C++ runtime uses 0, and gives every client the same sample.
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        top_p = sampling.top_p or 1.0
        chosen = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": top_p, "seed": seed}
    if request.log_probs:
        chosen["logprobs"] = max(request.top_log_probs, 1)  # before 1.3, 0 means none
    return chosen


def _check_limits(request: EngineRequest, runtime: Runtime) -> None:
    length = len(request.prompt)
    if length > runtime.max_prompt_len:
        rule = f"must have at most {runtime.max_prompt_len} tokens on this server (max_num_tokens)"
        raise refuse("prompt", rule, length)
    if request.prompt_log_probs and not runtime.details.context_logits:
        raise refuse("return_prompt_log_probs", "needs an engine built with gather_context_logits", True)
    if request.prompt_log_probs and length > _max_logit_rows(runtime):
        rule = f"takes a prompt of at most {_max_logit_rows(runtime)} tokens with this vocabulary (max_logits_mib)"
        raise refuse("return_prompt_log_probs", rule, length)


def _max_logit_rows(runtime: Runtime) -> int:
    """The library sets aside a row of logits for each token that they may score."""
    return runtime.max_logits_bytes // (4 * runtime.vocab_size)


def _beyond_the_library(request: EngineRequest, runtime: Runtime) -> Iterator[tuple[str, object]]:
    """The inputs, with their values, that the library's sampler would not honour exactly."""
    sampling = request.sampling
    for name, value, neutral in (
        ("repetition_penalty", sampling.repetition_penalty, 1),
        ("presence_penalty", sampling.presence_penalty, 0),
        ("frequency_penalty", sampling.frequency_penalty, 0),
        ("logit_bias_ids", list(sampling.logit_bias), []),
        ("bad_words", sampling.bad_words, ()),
        ("guided_decoding_guide", sampling.guide and sampling.guide.kind, None),
        ("min_tokens", request.min_tokens if request.end_ids else 0, 0),
    ):
        if value != neutral:
            yield name, value
    if request.log_probs and request.top_log_probs > _MAX_LOGPROBS:
        yield "num_top_log_probs", request.top_log_probs
    if sampling.temperature and sampling.top_k != 1:
        yield from _beyond_its_sampling(request, runtime)


def _beyond_its_sampling(request: EngineRequest, runtime: Runtime) -> Iterator[tuple[str, object]]:
    sampling = request.sampling
    if sampling.min_p:
        yield "min_p", sampling.min_p
    if sampling.temperature < _COLDEST:
        yield "temperature", sampling.temperature
    if sampling.top_k > (_TENSORRT_MAX_TOP_K if runtime.compiled else runtime.vocab_size):
        yield "top_k", sampling.top_k
    if not runtime.compiled:
        if sampling.seed is not None:  # all requests draw from one generator
            yield "seed", sampling.seed
        if request.log_probs and not runtime.library.scores_any_token:
            yield "return_log_probs", True
