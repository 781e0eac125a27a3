"""What a further model costs in memory, beyond its weights and its KV cache."""

import asyncio
import json
import tempfile
from contextlib import aclosing
from pathlib import Path

from scripts.bench.results import Figure, Results
from testbed.serving import LocalServer
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.gateway.upstream.client import Client
from triton_tally.store.directory import EngineDir, default_path


async def run(results: Results) -> None:
    """A server with two copies of a model against one with one. A short request uses next to none of the cache."""
    for engine in ("replay", "openvino"):
        sides = {count: await _proportional_bytes(engine, count) for count in (1, 2)}
        weights = max(EngineDir.open(default_path(DEFAULT_MODEL, engine)).manifest.files.values()) * (
            engine != "replay"
        )
        cost = (sides[2] - sides[1] - weights) / 1e6
        results.add(Figure(f"{engine}: a further model, beyond the file of its weights", [cost], "MB", at_most=250))


async def _proportional_bytes(engine: str, count: int) -> int:
    """The server's proportional set size, in which a page that several processes share counts once."""
    names = [f"model{number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "tally.yaml")
        config.write_text(
            json.dumps({"engine": engine, "models": [{"name": n, "model": DEFAULT_MODEL} for n in names]})
        )
        with LocalServer("--config", config) as server:
            async with aclosing(Client(server.grpc)) as client:
                for name in names:
                    await client.for_model(name).generate({"text_input": "The capital of France is", "max_tokens": 8})
            await asyncio.sleep(1)
            return sum(process.memory_full_info().pss for process in server.family())
