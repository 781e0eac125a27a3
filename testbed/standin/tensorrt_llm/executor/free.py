"""An executor with no model and no thread, whose steps are passes of the caller's event loop."""

import asyncio
from typing import Any

from .result import Logprob, RequestOutput

_TOKEN = 1000


class _FreeOutput(RequestOutput):
    __slots__ = ("_entry",)

    async def __anext__(self) -> RequestOutput:
        if self.finished:
            raise StopAsyncIteration
        await asyncio.sleep(0)
        output = self.outputs[0]
        output.token_ids.append(_TOKEN)
        if self._entry:
            output.logprobs.append(self._entry)
        self.finished = self._aborted or len(output.token_ids) == self._params.max_tokens
        return self


class FreeExecutor:
    alive = True

    def submit(self, prompt: list[int], params: Any, streaming: bool, salt: str | None) -> RequestOutput:
        output = _FreeOutput(prompt, params)
        output._entry = {_TOKEN + k: Logprob(-0.5 - k, k + 1) for k in range(params.logprobs or 0)}
        return output

    def shutdown(self) -> None:
        self.alive = False
