"""The `trtllm` engine. One event loop makes every call, since the library's sockets are not thread-safe."""

import asyncio
import gc
import threading
from collections.abc import Coroutine
from typing import Any

from triton_tally.engines.base import Engine, Sink
from triton_tally.engines.trtllm.request import Shared, TrtllmRequest
from triton_tally.engines.trtllm.routing import needs_tally_sampler
from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.engines.trtllm.score_file import ScoreFolder
from triton_tally.engines.trtllm.startup_check import startup_check
from triton_tally.protocol.engine import EngineRequest, Update
from triton_tally.protocol.errors import Unavailable
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

_HEALTH_SECONDS = 0.5


class TrtllmEngine(Engine):
    def __init__(self, directory: EngineDir, settings: Settings, sink: Sink) -> None:
        self._runtime = Runtime.start(directory, settings)
        self.batch_size = self._runtime.batch_size
        self.max_beam_width = self._runtime.details.max_beam_width
        self._shared = Shared(self._runtime, ScoreFolder(), settings.max_guide_seconds)
        self._sink = sink
        self._requests: dict[int, TrtllmRequest] = {}
        self._updates: list[Update] = []
        self._failure: str | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trtllm", daemon=True)
        self._thread.start()
        try:
            self._wait_for(self._open())
        except BaseException:
            self.close()
            raise

    def submit(self, key: int, request: EngineRequest) -> None:
        self._loop.call_soon_threadsafe(self._start, key, request, needs_tally_sampler(request, self._runtime))

    def abort(self, key: int) -> None:
        self._loop.call_soon_threadsafe(self._stop, key)

    def failure(self) -> str | None:
        return self._failure

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._wait_for(self._drop_all())
        try:
            self._runtime.llm.shutdown()  # while the loop runs, because its last responses go there
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._shared.score_folder.close()
            self._shared.compilers.shutdown(cancel_futures=True)
            self._runtime.llm = None
            gc.collect()  # what still refers to the MPI session would keep the stub from exiting

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open(self) -> None:
        await startup_check(self._shared)
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """Requests that are open when the workers die get no response, not even an error."""
        while self._runtime.healthy():
            await asyncio.sleep(_HEALTH_SECONDS)
        self._failure = "TensorRT-LLM's workers have stopped; the server's log has the cause"
        for running in self._requests.values():
            running.stop(Unavailable(self._failure))

    async def _drop_all(self) -> None:
        for running in self._requests.values():
            running.stop()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, key: int, request: EngineRequest, tally_samples: bool) -> None:
        if self._failure:
            self._emit(Update(key, error=Unavailable(self._failure)))
            return
        running = self._requests[key] = TrtllmRequest(key, request, tally_samples, self._shared, self._emit)
        running.task.add_done_callback(lambda _: self._requests.pop(key, None))

    def _stop(self, key: int) -> None:
        if running := self._requests.get(key):
            running.stop()

    def _emit(self, update: Update) -> None:
        """A step wakes all its requests in one pass of the loop, so their updates leave together."""
        if not self._updates:
            self._loop.call_soon(self._flush)
        self._updates.append(update)

    def _flush(self) -> None:
        updates, self._updates = self._updates, []
        self._sink(updates)
