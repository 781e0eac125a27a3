"""The sides of a comparison on the CPU: Tally through Triton, its engine called directly, and the peers."""

import asyncio
import json
import queue
import random
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.bench.pipeline import request
from testbed import environments
from triton_tally.bench.load import Transport, measure
from triton_tally.engines.registry import start_engine
from triton_tally.protocol.engine import EngineRequest, Update
from triton_tally.runtime.model_files import fetch
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

Rival = Callable[[list[list[int]], int], Awaitable[float]]
"""Generates so many tokens for each prompt, all at once, and gives the tokens per second."""

GENAI = "openvino-genai==2026.4.1.0"
LLAMA_CPP = "llama-cpp-python==0.3.38"
PROMPT_TOKENS, NEW_TOKENS = 128, 64
_PEER = Path(__file__).with_name("peer.py")


def side(rival: Rival, requests: int, seed: str) -> Callable[[], Awaitable[float]]:
    """For `Results.in_turn`. Each round has fresh random prompts, and sides with the same seed get the same ones."""
    ids = random.Random(f"{seed} {requests}")

    async def one_round() -> float:
        rate = await rival([ids.choices(range(1000, 20_000), k=PROMPT_TOKENS) for _ in range(requests)], NEW_TOKENS)
        await asyncio.sleep(0.3)  # its threads may spin for a while
        return rate

    return one_round


def served(transport: Transport, **inputs: object) -> Rival:
    async def generate(prompts: list[list[int]], tokens: int) -> float:
        requests = [request(tokens, prompt_token_ids=prompt, **inputs) for prompt in prompts]
        return (await measure(transport, requests, len(requests))).tokens_per_second

    return generate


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


class Peer:
    """A running `peer.py`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._requests, self._answers = process.stdin, iter(process.stdout or ())
        if next(self._answers, None) is None:
            raise RuntimeError("A peer did not start, and says why above.")

    async def generate(self, prompts: list[list[int]], tokens: int) -> float:
        return self._call("generate", prompts, tokens)

    def score(self, ids: list[int]) -> list[float]:
        return self._call("score", ids)

    def _call(self, *command: object) -> Any:
        print(json.dumps(command), file=self._requests, flush=True)
        return json.loads(next(self._answers))


@contextmanager
def transformers(model: str) -> Iterator[Peer]:
    yield from _run(Path(sys.executable), "transformers", model)


@contextmanager
def genai(model: str) -> Iterator[Peer]:
    """openvino-genai pins another OpenVINO, so it has an environment of its own."""
    python = environments.ensure("peers", GENAI, borrow=["torch", "transformers", "numpy"]) / "bin" / "python"
    folder = environments.once(
        "peers-model", [model], lambda to: environments.run(sys.executable, _PEER, "write-genai", model, to)
    )
    yield from _run(python, "genai", folder)


@contextmanager
def llama_cpp(model: str, weights: str) -> Iterator[Peer]:
    """`weights` is f16 or q8_0. Installing the source package compiles it for this CPU, which takes minutes."""
    flags = ["--no-binary=llama-cpp-python"]
    python = environments.ensure("llama-cpp", LLAMA_CPP, borrow=["numpy"], flags=flags) / "bin" / "python"
    yield from _run(python, "llama.cpp", gguf_file(model, weights))


def gguf_file(model: str, weights: str) -> Path:
    def write(folder: Path) -> None:
        python = environments.ensure("gguf", "gguf", borrow=["numpy"]) / "bin" / "python"
        checkpoint = fetch(model, ["config.json", "tokenizer.json", "model.safetensors"])
        environments.run(python, "-I", _PEER.with_name("write_gguf.py"), checkpoint, weights, folder / "model.gguf")

    return environments.once(f"gguf-{weights}", [model], write) / "model.gguf"


def _run(python: Path, kind: str, model: str | Path) -> Iterator[Peer]:
    with subprocess.Popen(
        [python, _PEER, kind, model], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Peer(process)
