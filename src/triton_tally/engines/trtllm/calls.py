"""A request's calls to the library, one at a time, none of which outlives it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from triton_tally.engines.trtllm.runtime import Runtime

_ABORT_SECONDS = 5.0


class Calls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._output: Any = None
        self.aborting = False

    @contextmanager
    def generate(
        self, prompt: list[int], sampling: dict[str, Any], *, streaming: bool = False, **more: Any
    ) -> Iterator[Any]:
        """The library's RequestOutput, which changes in place each time that it is iterated."""
        params = self._runtime.library.sampling_params(
            end_id=self._runtime.end_id,
            # TensorRT would drop its end id and that token's logprob. Stop ids it keeps, when told to.
            ignore_eos=True,
            include_stop_str_in_output=True,
            detokenize=False,
            **sampling,
        )
        self._output = self._runtime.llm.generate_async(prompt, params, streaming=streaming, **more)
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
        """End the task that makes the calls, once the library has let go of the open one."""
        if self.abort():
            # It may never answer for a request that was still in its queue.
            timer = asyncio.get_running_loop().call_later(_ABORT_SECONDS, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()
