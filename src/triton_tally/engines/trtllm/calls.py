"""A request's calls to the library, one at a time, none of which outlives it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.watchdog import Watchdog

_ABORT_SECONDS = 5.0


class Calls:
    def __init__(self, llm: Any, library: Library, any_id: int, watchdog: Watchdog, keywords: dict[str, Any]) -> None:
        self._llm, self._library, self._watchdog = llm, library, watchdog
        self._any_id = any_id  # the library insists on an end id, even one that it is to ignore
        self._keywords = keywords  # for every call: the adapter and the cache salt
        self._output: Any = None
        self.aborting = False

    async def one_token(self, prompt: list[int], sampling: dict[str, Any], **more: Any) -> Any:
        with self.generate(prompt, {"max_tokens": 1, "top_k": 1} | sampling, **more) as output:
            await output.aresult()
        self._watchdog.saw_progress()
        return output

    @contextmanager
    def generate(
        self, prompt: list[int], sampling: dict[str, Any], end_id: int | None = None, **more: Any
    ) -> Iterator[Any]:
        """The library's RequestOutput, which changes in place each time that it is iterated."""
        params = self._library.sampling_params(
            end_id=self._any_id if end_id is None else end_id, ignore_eos=end_id is None, detokenize=False, **sampling
        )
        self._output = self._llm.generate_async(prompt, params, **self._keywords | more)
        try:
            yield self._output
        finally:
            self.abort()
            self._output, self.aborting = None, False

    def abort(self) -> bool:
        """Ask the library to end the open call, and say whether there is one. Tokens may still follow."""
        if self._output is None or self._output.finished:
            return False
        if not self.aborting:
            self.aborting = True
            with suppress(Exception):  # a library that has stopped has nothing left to free
                self._output.abort()
        return True

    def end(self, task: "asyncio.Task[None]") -> None:
        """End the task that makes the calls, once the library has ended the open one."""
        if self.abort():
            # It may never answer for a request that was still in its queue.
            timer = asyncio.get_running_loop().call_later(_ABORT_SECONDS, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()
