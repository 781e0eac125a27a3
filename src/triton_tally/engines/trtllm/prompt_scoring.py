"""The logprobs of a prompt. They take a call of their own: a stream would carry the logits in every response."""

import asyncio
import secrets

from triton_tally.engines.trtllm import scores
from triton_tally.engines.trtllm.calls import Calls
from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.protocol.engine import EngineRequest, Scores


async def score_prompt(request: EngineRequest, runtime: Runtime, calls: Calls) -> Scores:
    abilities, prompt, top, ranks = runtime.abilities, request.prompt, request.top_log_probs, request.prompt_ranks
    if len(prompt) == 1:
        return Scores()
    # A cached prefix is not computed again, and so has no logits. A fresh salt matches no prefix.
    salt = {} if abilities.compiled else {"cache_salt": secrets.token_hex(16)}
    has_room = len(prompt) < runtime.directory.manifest.context_length
    async with runtime.logits_budget.take(len(prompt)):
        if abilities.since_1_3 and has_room and not abilities.compiled:
            async with runtime.phase("scoring"):
                output = await calls.one_token(prompt, {"prompt_logprobs": max(top, 1)}, **salt)
            # The last entry is about the token that this call generated.
            entries = output.outputs[0].prompt_logprobs[:-1]
            return scores.from_entries(entries, prompt[1:], top, greedy=False, ranks=ranks)
        async with runtime.phase("scoring"):
            output = await calls.one_token(prompt[:-1], {"return_context_logits": True}, **salt)
        logits = output.context_logits
        return await asyncio.to_thread(scores.from_logits, logits, prompt[1:], top, abilities.vocab_size, ranks)
