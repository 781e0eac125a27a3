"""Results, which change in place as they are iterated."""

import asyncio
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .messages import Response
from .utils import RequestError


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Any] = field(default_factory=list)
    prompt_logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    request_perf_metrics: Any = None

    @property
    def length(self) -> int:
        return len(self.token_ids)


class RequestOutput:
    __slots__ = (
        *("request_id", "prompt", "prompt_token_ids", "outputs", "finished", "context_logits", "cached_tokens"),
        *("_params", "_abort", "_loop", "_queue"),
    )

    def __init__(self, request_id: int, prompt: list[int], params: Any, abort: Callable[[], None]) -> None:
        self.request_id, self.prompt, self.prompt_token_ids = request_id, None, prompt
        self.outputs = [CompletionOutput(0)]
        self.finished, self.context_logits, self.cached_tokens = False, None, 0
        self._params, self._abort = params, abort
        try:
            self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self._loop, self._queue = None, queue.Queue()

    def abort(self) -> None:
        self._abort()

    def result(self) -> "RequestOutput":
        for _ in self:
            pass
        return self

    async def aresult(self) -> "RequestOutput":
        async for _ in self:
            pass
        return self

    def __iter__(self) -> Any:
        while not self.finished:
            yield self._apply(self._queue.get())

    def __aiter__(self) -> "RequestOutput":
        assert self._loop, "generate_async was called with no event loop running"
        return self

    async def __anext__(self) -> "RequestOutput":
        if self.finished:
            raise StopAsyncIteration
        return self._apply(await self._queue.get())

    def _apply(self, response: Response) -> "RequestOutput":
        self.finished = bool(response.finish_reason or response.error)
        if response.error:
            raise RequestError(response.error)
        self.cached_tokens = response.cached_tokens
        if response.context_logits is not None:
            self.context_logits = response.context_logits
        output = self.outputs[0]
        output.token_ids += response.ids
        output.logprobs += response.logprobs
        output.prompt_logprobs = response.prompt_logprobs or output.prompt_logprobs
        output.request_perf_metrics = response.perf_metrics
        output.finish_reason, output.stop_reason = response.finish_reason, response.stop_id
        if response.stop_id is not None and not self._params.include_stop_str_in_output:
            output.token_ids = output.token_ids[:-1]  # and its logprob stays
        return self
