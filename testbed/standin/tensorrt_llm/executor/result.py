"""Results, which change in place as they are iterated."""

import asyncio
import queue
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from .utils import RequestError

_request_ids = count(1)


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
    generation_logits: Any = None
    _last_ids: int = 0
    _last_logprobs: int = 0

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._last_ids :]

    @property
    def logprobs_diff(self) -> list[Any]:
        return self.logprobs[self._last_logprobs :]


@dataclass(slots=True)
class Response:
    """What one sequence gained."""

    index: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    logits: list[Any] = field(default_factory=list)
    finish_reason: str | None = None
    stop_id: int | None = None
    final: bool = False
    cached_tokens: int = 0
    context_logits: Any = None
    prompt_logprobs: list[Any] | None = None
    error: str | None = None


class RequestOutput:
    __slots__ = (
        *("request_id", "prompt", "prompt_token_ids", "outputs", "finished", "context_logits", "cached_tokens"),
        *("_params", "_aborted", "_loop", "_queue"),
    )

    def __init__(self, prompt: list[int], params: Any) -> None:
        self.request_id, self.prompt, self.prompt_token_ids = next(_request_ids), None, prompt
        self.outputs = [CompletionOutput(index) for index in range(params.best_of)]
        self.finished, self.context_logits, self.cached_tokens = False, None, 0
        self._params, self._aborted = params, False
        try:
            self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self._loop, self._queue = None, queue.Queue()

    def abort(self) -> None:
        self._aborted = True

    def aborted(self) -> bool:
        return self._aborted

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

    def _put(self, response: Response) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, response)
        else:
            self._queue.put(response)

    def _apply(self, response: Response) -> "RequestOutput":
        self.finished = response.final
        if response.error:
            raise RequestError(response.error)
        self.cached_tokens = response.cached_tokens
        if response.context_logits is not None:
            self.context_logits = response.context_logits
        output = self.outputs[response.index]  # the others keep their last diff
        output._last_ids, output._last_logprobs = len(output.token_ids), len(output.logprobs)
        if self._params.use_beam_search:
            output.token_ids = list(response.ids)
        else:
            output.token_ids += response.ids
        output.logprobs += response.logprobs
        output.prompt_logprobs = response.prompt_logprobs or output.prompt_logprobs
        if response.logits:
            import torch

            output.generation_logits = torch.stack(response.logits)
        output.finish_reason, output.stop_reason = response.finish_reason, response.stop_id
        if response.stop_id is not None and not self._params.include_stop_str_in_output:
            output.token_ids = output.token_ids[:-1]  # and its logprob stays
        return self
