"""One request, from its submission to its last token."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from triton_tally.engines.trtllm import guide, scores
from triton_tally.engines.trtllm.calls import Calls
from triton_tally.engines.trtllm.logits_processor import SamplerLogitsProcessor
from triton_tally.engines.trtllm.phase_lock import PhaseLock
from triton_tally.engines.trtllm.routing import library_sampling
from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.engines.trtllm.score_file import QUICK_GUIDE_SECONDS, ScoreFile, ScoreFolder
from triton_tally.protocol.engine import EngineRequest, Guide, Scores, Update
from triton_tally.protocol.errors import RequestError, first_line


@dataclass
class Shared:
    """What all requests use."""

    runtime: Runtime
    score_folder: ScoreFolder
    max_guide_seconds: float
    phases: PhaseLock = field(default_factory=PhaseLock)
    compilers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "guide-compiler"))


class TrtllmRequest:
    """Starts at once, on the running event loop."""

    def __init__(
        self, key: int, request: EngineRequest, tally_samples: bool, shared: Shared, emit: Callable[[Update], None]
    ) -> None:
        self._key, self._request, self._tally_samples = key, request, tally_samples
        self._shared, self._runtime, self._emit = shared, shared.runtime, emit
        self._calls = Calls(shared.runtime)
        self._top = request.top_log_probs if request.log_probs else 0
        self._ids: list[int] = []
        self._over = False
        self.task = asyncio.create_task(self._run())

    def stop(self, error: RequestError | None = None) -> None:
        """Report nothing more, except `error`, and free the request in the library."""
        if not self._over:
            self._over = True
            if error:
                self._emit(Update(self._key, error=error))
            self._calls.end(self.task)

    async def finished(self) -> None:
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        request = self._request
        try:
            grammar = await self._compile(request.sampling.guide) if request.sampling.guide else None
            if request.prompt_log_probs and not self._over:
                self._emit(Update(self._key, prompt_scores=await self._score_prompt(), cached_tokens=0))
            if not request.max_tokens:
                self._emit(Update(self._key, scores=Scores() if request.log_probs else None, finished=True))
            elif self._tally_samples:
                await self._sample(grammar)
            elif not self._over:
                await self._stream(library_sampling(request), None)
        except RequestError as error:
            self.stop(error)
        except Exception as error:
            self.stop(RequestError(f"TensorRT-LLM failed: {first_line(error)}"))

    def _phase(self, kind: str) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self._runtime.compiled else self._shared.phases.take(kind)

    async def _compile(self, given: Guide) -> guide.Grammar:
        """Compile here first, where a slow guide can be refused without any stream having waited for it."""
        shared = self._shared
        work = shared.compilers.submit(guide.prepare, given, shared.runtime.directory, shared.max_guide_seconds)
        grammar, seconds = await asyncio.wrap_future(work)
        if seconds > QUICK_GUIDE_SECONDS:
            await self._call_once([shared.runtime.end_id], {"logits_processor": guide.Primer(grammar)})
            if not self._over:
                await asyncio.sleep(seconds)
        return grammar

    async def _call_once(self, prompt: list[int], sampling: dict[str, Any], **more: Any) -> Any:
        with self._calls.generate(prompt, {"max_tokens": 1, "top_k": 1} | sampling, **more) as output:
            await output.aresult()
        return output

    async def _score_prompt(self) -> Scores:
        """A call of its own, because a stream would carry the prompt's logits in every response."""
        runtime, prompt, top = self._runtime, self._request.prompt, self._request.top_log_probs
        if len(prompt) == 1:
            return Scores()
        # A cached prefix is not computed again, and so has no logits. A fresh salt matches no prefix.
        salt = {} if runtime.compiled else {"cache_salt": secrets.token_hex(16)}
        in_worker = runtime.library.scores_any_token and len(prompt) < runtime.directory.manifest.context_length
        async with self._phase("scoring"):
            if in_worker and not runtime.compiled:
                output = await self._call_once(prompt, {"prompt_logprobs": max(top, 1)}, **salt)
                # The last entry is about the token that this call generated.
                return scores.from_entries(output.outputs[0].prompt_logprobs[:-1], prompt[1:], top, False)
            output = await self._call_once(prompt[:-1], {"return_context_logits": True}, **salt)
        logits = output.context_logits
        return await asyncio.to_thread(scores.from_logits, logits, prompt[1:], top, runtime.vocab_size)

    async def _sample(self, grammar: guide.Grammar | None) -> None:
        request = self._request
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(63)))
        with self._shared.score_folder.open(self._top, self._shared.max_guide_seconds) as score_file:
            while not self._over:  # again after each pause
                processor = SamplerLogitsProcessor(
                    request, grammar, self._runtime.vocab_size, score_file.path, self._top
                )
                async with self._phase("sampling"):
                    await self._stream({"top_k": 1, "logits_processor": processor}, score_file)

    async def _stream(self, sampling: dict[str, Any], score_file: ScoreFile | None) -> None:
        """Relay one call's tokens, until the request is over or has paused for others' turn."""
        request, waiting = self._request, self._shared.phases.waiting
        ends = {"max_tokens": request.max_tokens - len(self._ids), "stop_token_ids": list(request.end_ids)}
        with self._calls.generate(request.prompt + self._ids, sampling | ends, streaming=True) as output:
            before = len(self._ids)
            async for _ in output:
                if not self._over:
                    try:
                        self._relay(output, len(self._ids) - before, score_file)
                    except RequestError as error:  # the loop goes on: its turn lasts until the library lets go
                        self.stop(error)
                if score_file and waiting:
                    self._calls.abort()
            if not (self._over or self._calls.aborting):
                raise RequestError(
                    f"TensorRT-LLM stopped after {len(self._ids)} of {request.max_tokens} tokens "
                    f"({output.outputs[0].finish_reason}): its KV cache may be too small for this context"
                )

    def _relay(self, output: Any, cursor: int, score_file: ScoreFile | None) -> None:
        request, completion, count = self._request, output.outputs[0], len(self._ids)
        ids = completion.token_ids[cursor : cursor + request.max_tokens - count]
        if not ids:
            return
        update = Update(self._key, ids, finished=count + len(ids) == request.max_tokens)
        for length, token in enumerate(ids, 1):
            if token in request.end_ids:  # 1.3 runs past stop ids under ignore_eos
                update.ids, update.finished = ids[:length], True
                break
        if score_file:
            picked = score_file.read(count, update.ids)
            update.scores = picked if request.log_probs else None
        elif request.log_probs:
            entries = completion.logprobs[cursor : cursor + len(update.ids)]
            greedy = not request.sampling.temperature or request.sampling.top_k == 1
            update.scores = scores.from_entries(entries, update.ids, self._top, greedy)
        if not count and not request.prompt_log_probs:
            update.cached_tokens = min(output.cached_tokens, len(request.prompt))
        self._ids += update.ids
        self._emit(update)
        if update.finished:
            self.stop()
