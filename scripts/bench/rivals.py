"""What the served CPU engine is compared with: itself called directly, and two peers."""

import json
import queue
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from testbed import environments
from triton_tally.engines.registry import start_engine
from triton_tally.protocol.engine import EngineRequest, Update
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

Rival = Callable[[list[list[int]], int], Awaitable[float]]
"""Generates so many tokens for each prompt, all at once, and gives the tokens per second."""

GENAI = "openvino-genai==2026.4.1.0"
_PEER = Path(__file__).with_name("peer.py")


@contextmanager
def direct(directory: EngineDir) -> Iterator[Rival]:
    steps: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
    engine = start_engine(directory, Settings(), steps.put)

    async def generate(prompts: list[list[int]], tokens: int) -> float:
        start, count = time.perf_counter(), 0
        for key, prompt in enumerate(prompts):
            engine.submit(key, EngineRequest(prompt, tokens, log_probs=True))
        while count < len(prompts) * tokens:
            count += sum(len(update.ids) for update in steps.get(timeout=120))
        return count / (time.perf_counter() - start)

    try:
        yield generate
    finally:
        engine.close()


@contextmanager
def peer(kind: str, model: str) -> Iterator[Rival]:
    """openvino-genai pins another OpenVINO, so the peers have an environment of their own."""
    python = environments.ensure("peers", GENAI, borrow=["torch", "transformers", "numpy"]) / "bin" / "python"
    if kind == "genai":
        name = model
        model = str(
            environments.once(
                "peers-model", [name], lambda to: environments.run(sys.executable, _PEER, "export", name, to)
            )
        )
    with subprocess.Popen(
        [python, _PEER, kind, model], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        answers = iter(process.stdout or ())
        if next(answers, None) is None:
            raise RuntimeError(f"The peer {kind} did not start, and says why above.")

        async def generate(prompts: list[list[int]], tokens: int) -> float:
            print(json.dumps([prompts, tokens]), file=process.stdin, flush=True)
            return float(next(answers))

        yield generate
