"""Who picks a request's tokens: the library's sampler, Tally's, or nobody.

The library gets whatever it does exactly. But its backends ignore some options without a word, and define others
differently. It is never asked for logprobs: it takes them after bias, penalties and masks, and the PyTorch backend of
1.2 stops when a batch has requests with and without them.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from triton_tally.protocol.engine import EngineRequest, Sampling
from triton_tally.protocol.errors import refuse
from triton_tally.protocol.limits import too_many_tokens

Option = Literal["penalties", "logit_bias", "bad_words", "min_p"]
Input = tuple[str, object]  # an input's name and value

# Beyond these, the library's half-precision logits can overflow.
_COLDEST = 0.01
_STRONGEST = 100.0
_TENSORRT_MAX_TOP_K = 1024  # it lowers a larger one silently


@dataclass
class Abilities:
    """What one running library can do exactly, and what Tally's sampler can do beside it."""

    compiled: bool  # a TensorRT engine, and not the PyTorch backend
    since_1_3: bool  # the library's version
    vocab_size: int
    max_prompt_len: int
    max_logit_rows: int  # for how many tokens a TensorRT engine may return all the logits at once
    context_logits: bool = True
    speculation: bool = False
    samples: bool = True  # some kinds of speculation pick greedily whatever the temperature
    seeds: bool = False  # whether the PyTorch backend has a random generator for each request
    prefix_cache: bool = False  # the library turns it off by itself for some models and GPUs
    no_sampler: str | None = None  # why Tally's sampler cannot run in the workers, if it cannot
    no_guides: str | None = None
    no_scoring: str | None = None  # why prompts cannot be scored, where the start-up check has found that
    native: set[Option] = field(default_factory=set)  # those of `expected` that the start-up check has confirmed

    @property
    def expected(self) -> set[Option]:
        """The options that this backend's sampler should apply as Tally defines them.

        The PyTorch backend of 1.2 ignores them, except for a bias. That stops its executor when the last request of
        a batch has none, and the fix is not known to be in 1.3.
        """
        if self.compiled:
            return {"penalties", "logit_bias", "bad_words", "min_p"}
        return {"penalties", "bad_words", "min_p"} if self.since_1_3 else set()


def needs_tally_sampler(request: EngineRequest, abilities: Abilities) -> bool:
    """Whether Tally's sampler takes the request. Raises if nothing can honour it."""
    _check_limits(request, abilities)
    if not request.max_tokens:
        return False
    sampling = request.sampling
    if sampling.guide and abilities.no_guides:
        raise refuse("guided_decoding_guide", f"is unavailable: {abilities.no_guides}", sampling.guide.kind)
    beyond = next(_beyond_the_library(request, abilities), None)
    if not abilities.no_sampler:
        # A seed has to give one text with or without logprobs.
        return bool(beyond) or (not is_greedy(sampling) and sampling.seed is not None)
    if beyond:
        raise refuse(beyond[0], f"is unavailable on this server, because {abilities.no_sampler}", beyond[1])
    return False


def prompt_scoring_obstacle(abilities: Abilities) -> str | None:
    """Why no prompt can be scored, worded as a rule about the input."""
    if cause := abilities.no_sampler if abilities.speculation else abilities.no_scoring:
        return f"is unavailable on this server, because {cause}"
    return None if abilities.context_logits else "needs an engine built with gather_context_logits"


def is_greedy(sampling: Sampling) -> bool:
    return not sampling.temperature or sampling.top_k == 1


def library_sampling(request: EngineRequest, abilities: Abilities, position: int) -> dict[str, Any]:
    """SamplingParams for a call in which the library samples, when `position` tokens have been generated."""
    sampling = request.sampling
    chosen: dict[str, Any] = {"top_k": 1}
    if not is_greedy(sampling):
        # With no seed the C++ runtime uses 0, and gives every client the same sample.
        seed = secrets.randbits(63) if sampling.seed is None else (sampling.seed + (position << 32)) % 2**64
        chosen = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "seed": seed}
        if sampling.min_p:
            chosen["min_p"] = sampling.min_p
    if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
        # TensorRT subtracts these two after it has divided by the temperature.
        scale = 1 / chosen.get("temperature", 1) if abilities.compiled else 1
        chosen["presence_penalty"] = sampling.presence_penalty * scale
        chosen["frequency_penalty"] = sampling.frequency_penalty * scale
        chosen["repetition_penalty"] = sampling.repetition_penalty
        chosen["prompt_ignore_length"] = len(request.prompt)  # for presence and frequency only
    if sampling.logit_bias:
        bias = chosen["embedding_bias"] = torch.zeros(abilities.vocab_size)
        bias[list(sampling.logit_bias)] = bias.new_tensor(list(sampling.logit_bias.values()))
    if sampling.bad_words:
        chosen["bad_token_ids"] = [token for (token,) in sampling.bad_words]
    return chosen


def _check_limits(request: EngineRequest, abilities: Abilities) -> None:
    length = len(request.prompt) + len(request.reply)
    if length > abilities.max_prompt_len:
        raise too_many_tokens("prompt", length, abilities.max_prompt_len, "max_num_tokens")
    if not request.prompt_log_probs:
        return
    if rule := prompt_scoring_obstacle(abilities):
        raise refuse("return_prompt_log_probs", rule, True)
    if abilities.compiled and length > abilities.max_logit_rows:
        rule = f"takes a prompt of at most {abilities.max_logit_rows} tokens with this vocabulary (max_logits_mib)"
        raise refuse("return_prompt_log_probs", rule, length)


def _beyond_the_library(request: EngineRequest, abilities: Abilities) -> Iterator[Input]:
    """The inputs that the library's sampler would not honour exactly."""
    if request.log_probs and request.log_prob_token_ids:
        yield "log_prob_token_ids", list(request.log_prob_token_ids)
    if request.sampled_log_probs:
        yield "return_sampled_log_probs", True
    if request.log_probs:
        yield "return_log_probs", True
    if request.images and request.sampling.repetition_penalty != 1:  # its prompt has ids beyond the vocabulary
        yield "repetition_penalty", request.sampling.repetition_penalty
    if request.sampling.allowed_ids:  # it has no such option
        yield "allowed_token_ids", list(request.sampling.allowed_ids)
    for name, value, option, fits in _logit_changes(request.sampling, abilities.vocab_size):
        if option not in abilities.native or not fits:
            yield name, value
    # Its guides have other grammars, know only the tokenizer's end id, and compile inside its generation loop.
    if request.sampling.guide:
        yield "guided_decoding_guide", request.sampling.guide.kind
    if request.min_tokens and request.end_ids:  # it holds back only one end id, and 1.2 counts the prompt
        yield "min_tokens", request.min_tokens
    if not is_greedy(request.sampling):
        yield from _beyond_its_sampling(request, abilities)


def _logit_changes(sampling: Sampling, vocab_size: int) -> Iterator[tuple[str, object, Option, bool]]:
    """Each input that changes the logits, its value, its kind, and whether the library can take that value."""
    if (repetition := sampling.repetition_penalty) != 1:
        yield "repetition_penalty", repetition, "penalties", 1 / _STRONGEST <= repetition <= _STRONGEST
    for name in ("presence_penalty", "frequency_penalty"):
        if penalty := getattr(sampling, name):
            yield name, penalty, "penalties", abs(penalty) <= _STRONGEST
    if bias := sampling.logit_bias:
        yield "logit_bias_ids", list(bias), "logit_bias", max(map(abs, bias.values())) <= _STRONGEST
    if words := sampling.bad_words:
        yield "bad_words", words, "bad_words", len(words) < vocab_size and all(len(word) == 1 for word in words)


def _beyond_its_sampling(request: EngineRequest, abilities: Abilities) -> Iterator[Input]:
    sampling = request.sampling
    if sampling.min_p and ("min_p" not in abilities.native or sampling.top_p < 1):  # it applies min-p before top-p
        yield "min_p", sampling.min_p
    if sampling.top_k > (_TENSORRT_MAX_TOP_K if abilities.compiled else abilities.vocab_size):
        yield "top_k", sampling.top_k
    if not sampling.top_p:  # the C++ runtime refuses 0
        yield "top_p", sampling.top_p
    if sampling.temperature < _COLDEST or not abilities.samples:
        yield "temperature", sampling.temperature
    if sampling.seed is not None and (abilities.speculation or not (abilities.compiled or abilities.seeds)):
        yield "seed", sampling.seed
