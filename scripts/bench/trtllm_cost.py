"""The `trtllm` adapter's own cost per token, against a stand-in for the library that computes nothing.

It covers the path on which the library samples. Tally's sampler runs on the GPU and cannot be timed here.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import msgspec

from testbed import standin
from triton_tally.engines.base import Engine
from triton_tally.engines.registry import start_engine
from triton_tally.engines.trtllm.details import MODEL_FOLDER, Details
from triton_tally.protocol.engine import EngineRequest, Update
from triton_tally.settings import Settings
from triton_tally.store.directory import FORMAT, EngineDir, Manifest

STREAMS, TOKENS, REPEATS = 64, 100, 5
CASES = {
    "logprobs_off": EngineRequest([1] * 100, TOKENS, (2,)),
    "logprobs_on": EngineRequest([1] * 100, TOKENS, (2,), log_probs=True),
    "top_20": EngineRequest([1] * 100, TOKENS, (2,), log_probs=True, top_log_probs=20),
    "logprobs_on_ten_times_longer": EngineRequest([1] * 1000, 10 * TOKENS, (2,), log_probs=True),
}


def measure() -> dict[str, float]:
    """Microseconds of CPU time per token for each case, waking the request's task included."""
    variables = standin.environment("torch-1.3.0") | {"STANDIN_FREE": "1"}
    # In a process of its own, so that the stand-in never shadows a real library in the caller.
    child = subprocess.run(
        [sys.executable, "-m", "scripts.bench.trtllm_cost"], env=os.environ | variables, capture_output=True
    )
    if child.returncode:
        raise RuntimeError(child.stderr.decode())
    return json.loads(child.stdout)


def _measure_here() -> dict[str, float]:
    finished = threading.Semaphore(0)

    def sink(updates: list[Update]) -> None:
        for update in updates:
            if update.error:
                print(update.error, file=sys.stderr, flush=True)
                os._exit(1)
            if update.finished:
                finished.release()

    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(_directory(Path(folder)), Settings(), sink)
        rounds = [{name: _time(engine, case, finished) for name, case in CASES.items()} for _ in range(REPEATS)]
        engine.close()
    return {name: round(statistics.median(one[name] for one in rounds), 2) for name in CASES}


def _time(engine: Engine, request: EngineRequest, finished: threading.Semaphore) -> float:
    start = time.process_time()
    for key in range(STREAMS):
        engine.submit(key, request)
    for _ in range(STREAMS):
        finished.acquire()
    return (time.process_time() - start) / (STREAMS * request.max_tokens) * 1e6


def _directory(folder: Path) -> EngineDir:
    (folder / MODEL_FOLDER).mkdir()
    (folder / MODEL_FOLDER / "config.json").write_text('{"dtype": "float32"}')
    details: dict[str, Any] = msgspec.to_builtins(Details("pytorch", "1.3.0", STREAMS))
    return EngineDir(folder, Manifest(FORMAT, "trtllm", "none", "float32", 4096, 32000, (2,), {}, {}, details, {}))


if __name__ == "__main__":
    print(json.dumps(_measure_here()))
