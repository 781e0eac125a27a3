"""Trying the library before the first client does. What does not work here is then routed around, or refused."""

import asyncio
import logging
from typing import Any

from triton_tally.engines.trtllm.request import TrtllmRequest
from triton_tally.engines.trtllm.routing import Option
from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling, Update
from triton_tally.protocol.errors import RequestError
from triton_tally.runtime.errors import TallyError

_PROMPT = (3, 1, 4, 5)
_TOKENS = 6
_ALTERNATIVES = 20
_MLA_BLOCK = 64  # the tokens in a block of DeepSeek's KV cache, whatever the arguments say
_FIRST_GUIDE_SECONDS = 60.0  # it also builds the workers' table of tokens, which takes a second or so

_log = logging.getLogger(__name__)


async def check_generation(runtime: Runtime) -> None:
    try:
        await _generate(runtime, Sampling(), tally_samples=False)
    except RequestError as error:
        raise TallyError(f"TensorRT-LLM started, but cannot generate: {error}") from None


async def check_salts(runtime: Runtime) -> str | None:
    """Note whether there is a prefix cache. If a prompt is found there under another salt, say so."""
    context = runtime.directory.manifest.context_length
    length = min(max(runtime.tokens_per_block, _MLA_BLOCK) + 2, runtime.abilities.max_prompt_len, context - 1)
    found = []
    try:
        for salt in ("first trial", "first trial", "second trial"):
            updates = await _run(runtime, EngineRequest([_PROMPT[0]] * length, 1, cache_salt=salt), tally_samples=False)
            found.append(any(update.cached_tokens for update in updates))
    except RequestError as error:
        return str(error)
    _, runtime.abilities.prefix_cache, leaks = found
    return "a prompt was reused under another salt" if leaks else None


async def check_sampler(runtime: Runtime) -> None:
    """Raise unless each token is the sampler's pick, in a batch that the library's own requests are part of."""
    # So hot that the library's own pick, or one made for another row or position, is all but sure to differ.
    hot = Sampling(temperature=100.0)
    trials = (_generate(runtime, hot, tally_samples) for tally_samples in (True, False, True, True))
    for result in await asyncio.gather(*trials, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def check_options(runtime: Runtime) -> None:
    """Note whether guides work, and which options give the same text in the library's sampler as in Tally's."""
    abilities, limit = runtime.abilities, runtime.max_guide_seconds
    runtime.max_guide_seconds = _FIRST_GUIDE_SECONDS
    try:
        await _generate(runtime, Sampling(guide=Guide("regex", "[0-9a-z]+")))
    except RequestError as error:
        abilities.no_guides = str(error)
        _log.warning("Guides will be refused: %s", error)
    runtime.max_guide_seconds = limit
    if runtime.mode != "batch" or not abilities.expected:
        return
    favourite = (await _generate(runtime, Sampling()))[0]
    trials: dict[Option, list[Sampling]] = {
        # The first token comes three times more, unless the prompt counts. Then the prompt's tokens are favoured.
        "penalties": [Sampling(presence_penalty=-100.0, frequency_penalty=30.0), Sampling(repetition_penalty=0.01)],
        "logit_bias": [Sampling(logit_bias={_PROMPT[0]: 100.0})],
        "bad_words": [Sampling(bad_words=((favourite,),))],
        "min_p": [Sampling(temperature=5.0, min_p=0.9999)],
    }
    for option in sorted(abilities.expected):
        if all([await _samplers_agree(runtime, sampling) for sampling in trials[option]]):
            abilities.native.add(option)
        else:
            _log.warning("TensorRT-LLM's own %s gave another text than Tally's sampler, which takes over", option)


async def check_adapters(runtime: Runtime) -> None:
    """Have the library load each adapter now, and raise if one leaves the base model's logprobs as they are."""
    if not runtime.loras.adapters:
        return
    tally_samples = not runtime.abilities.no_sampler
    base = await _updates(runtime, tally_samples, log_probs=True, top_log_probs=_ALTERNATIVES)
    for name, adapter in runtime.loras.adapters.items():
        try:
            adapted = await _updates(runtime, tally_samples, log_probs=True, top_log_probs=_ALTERNATIVES, adapter=name)
        except RequestError as error:
            raise TallyError(f"The adapter {name} does not work: {error}") from None
        if adapted == base and any(b.any() for _, b in adapter.weights().values()):
            raise TallyError(f"The adapter {name} changes nothing: TensorRT-LLM does not apply it to this model.")


async def _samplers_agree(runtime: Runtime, sampling: Sampling) -> bool:
    try:  # one after the other, so that both have the same logits
        return await _generate(runtime, sampling, tally_samples=False) == await _generate(runtime, sampling)
    except RequestError:
        return False


async def _generate(runtime: Runtime, sampling: Sampling, tally_samples: bool = True) -> list[int]:
    return [token for update in await _updates(runtime, tally_samples, sampling=sampling) for token in update.ids]


async def _updates(runtime: Runtime, tally_samples: bool, **fields: Any) -> list[Update]:
    context = runtime.directory.manifest.context_length
    prompt = list(_PROMPT[: min(context // 2, runtime.abilities.max_prompt_len)])
    return await _run(runtime, EngineRequest(prompt, min(_TOKENS, context - len(prompt)), **fields), tally_samples)


async def _run(runtime: Runtime, request: EngineRequest, tally_samples: bool) -> list[Update]:
    updates: list[Update] = []
    await asyncio.wait([TrtllmRequest(0, request, tally_samples, runtime, updates.append).task])
    if error := next((update.error for update in updates if update.error), None):
        raise error
    return updates
