"""The `trtllm` engine."""

import json
import logging
from concurrent.futures import Future
from dataclasses import asdict

import msgspec

from triton_tally.adapters.peft import Adapter, AdapterRefused
from triton_tally.engines.base import Capabilities, Engine, Sink
from triton_tally.engines.trtllm.gpus import select_gpus
from triton_tally.engines.trtllm.library import FINDINGS
from triton_tally.engines.trtllm.request import TrtllmRequest
from triton_tally.engines.trtllm.routing import needs_tally_sampler
from triton_tally.engines.trtllm.runtime import Runtime
from triton_tally.engines.trtllm.startup_check import StartupCheck, adapter_check
from triton_tally.engines.trtllm.worker.guide import GuideSource, compile_grammar
from triton_tally.protocol.engine import EngineRequest, Update
from triton_tally.protocol.errors import RequestError, Unavailable
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

_log = logging.getLogger(__name__)


class TrtllmEngine(Engine):
    def __init__(self, directory: EngineDir, settings: Settings, sink: Sink) -> None:
        if settings.reproducible:
            raise TallyError(
                "--reproducible does not apply to the trtllm engine: TensorRT-LLM chooses its kernels by the size of "
                "the batch, so its logits depend on what else is running."
            )
        self._sink = sink
        self._requests: dict[int, TrtllmRequest] = {}
        self._updates: list[Update] = []
        self.startup_check = StartupCheck()
        select_gpus(settings.gpus)
        try:
            while not self._start_library(directory, settings):
                self.close()
        finally:
            _log.warning("%s tried: %s", FINDINGS, msgspec.json.encode(self.startup_check.trials).decode())
        if cause := self._runtime.abilities.no_sampler:
            _log.warning("Options that need Tally's sampler will be refused, because %s", cause)
        self._log_findings()
        self._runtime.watchdog.max_seconds = settings.engine_hang_seconds
        capacity, max_beam_width = self._runtime.ranks.capacity, self._runtime.details.max_beam_width
        self.capabilities = Capabilities(
            capacity,
            max_beam_width=max_beam_width,
            block_tokens=self._runtime.tokens_per_block,
            reports_drafts=not self._runtime.abilities.speculation,
        )

    def submit(self, key: int, request: EngineRequest) -> None:
        self._runtime.loras.check(request.adapter)
        tally_samples = needs_tally_sampler(request, self._runtime.abilities)
        self._runtime.loop.call_soon_threadsafe(self._start, key, request, tally_samples)

    def check(self, request: EngineRequest) -> "Future[object] | None":
        runtime, directory = self._runtime, self._runtime.directory
        needs_tally_sampler(request, runtime.abilities)  # which refuses what neither sampler can do

        def compiled(source: str) -> object:
            grammar = GuideSource(source, directory.tokenizer_file, directory.manifest.vocab_size)
            return compile_grammar.__wrapped__(grammar)  # past its cache, because the request times its own compiling

        guide = request.sampling.guide
        return runtime.compiler.submit(guide, compiled, request.caller) if guide else None

    def abort(self, key: int) -> None:
        self._runtime.loop.call_soon_threadsafe(self._stop, key)

    def set_adapters(self, adapters: list[Adapter]) -> None:
        runtime = self._runtime
        for adapter in runtime.loras.prepare(adapters):
            try:
                runtime.run(adapter_check(adapter)(runtime))
            except RequestError as error:
                if cause := self.failure():
                    raise Unavailable(cause) from None
                raise AdapterRefused(f"The adapter {adapter.name} {error}") from None
        runtime.loras.serve(adapters)

    def cache_blocks_used(self) -> int | None:
        """An idle library takes no step, and so does not report that the last request's blocks are free."""
        blocks = self._runtime.cache_stats.blocks
        return blocks and (blocks[0] if self._requests else 0)

    def cache_blocks(self) -> int | None:
        return (blocks := self._runtime.cache_stats.blocks) and blocks[1]

    def failure(self) -> str | None:
        return self._runtime.watchdog.failure

    def close(self) -> None:
        self._runtime.close()

    def _start_library(self, directory: EngineDir, settings: Settings) -> bool:
        """Whether it is ready to serve. If not, the start-up check wants it started again."""
        check = self.startup_check
        self._runtime = Runtime(directory, settings, check.mode, check.prefix_cache, self._fail_all)
        try:
            if (is_ready := check.passes(self._runtime)) and (cause := self.failure()):
                raise Unavailable(cause)
        except BaseException:
            self.close()
            raise
        return is_ready

    def _log_findings(self) -> None:
        runtime, library = self._runtime, self._runtime.library
        if library.is_unknown:
            _log.warning("TensorRT-LLM %s is newer than Tally knows, so run `tally verify` on it.", library.version)
        findings = {"sampler": runtime.mode, "capacity": runtime.ranks.capacity} | asdict(runtime.abilities)
        _log.warning("%s %s found: %s", FINDINGS, library.version, json.dumps(findings, default=sorted))

    def _fail_all(self) -> None:
        """Requests that are open when the library dies get no response from it, not even an error."""
        for running in self._requests.values():
            running.stop(Unavailable(str(self.failure())))

    def _start(self, key: int, request: EngineRequest, tally_samples: bool) -> None:
        if cause := self.failure():
            self._emit(Update(key, error=Unavailable(cause)))
            return
        running = self._requests[key] = TrtllmRequest(key, request, tally_samples, self._runtime, self._emit)
        running.task.add_done_callback(lambda _: self._requests.pop(key, None))

    def _stop(self, key: int) -> None:
        if running := self._requests.get(key):
            running.stop()

    def _emit(self, update: Update) -> None:
        """A step wakes all its requests in one pass of the loop, so their updates leave together."""
        if not self._updates:
            self._runtime.loop.call_soon(self._flush)
        self._updates.append(update)

    def _flush(self) -> None:
        updates, self._updates = self._updates, []
        self._sink(updates)
