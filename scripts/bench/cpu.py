"""SmolLM2 on `openvino` through Triton: 128-token prompts, 64 new tokens, streamed with logprobs."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from itertools import pairwise

import numpy as np

from scripts.bench import rivals
from scripts.bench.pipeline import load, rates, request
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import Trace, Transport, measure, over_grpc, random_prompt, trace
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.client import Client
from triton_tally.store.directory import EngineDir, default_path

_TOKENS = 64
_TARGETS = {"the engine called directly": (0.95, 0.95), "transformers": (3, 2.5), "openvino-genai": (1, 1)}


async def run(results: Results) -> None:
    with LocalServer("--engine=openvino") as server:
        directory = EngineDir.open(default_path(DEFAULT_MODEL, "openvino"))
        async with aclosing(Client(server.grpc)) as client:
            transport = over_grpc(client)
            await _against_rivals(results, transport, directory)
            await _top_20(results, transport)
            await _shared_prefix(results, transport)
            await _long_prompt(results, transport)
            await _bandwidth(results, transport, directory)
        results.add(
            Figure("openvino: resident memory after all that", [server.resident_bytes() / 1e9], "GB", at_most=2)
        )


async def _against_rivals(results: Results, transport: Transport, directory: EngineDir) -> None:
    async def tally(count: int) -> float:
        return (await load(transport, count, _TOKENS)).tokens_per_second

    async def other(rival: rivals.Rival, count: int) -> float:
        rate = await rival([random_prompt(128) for _ in range(count)], _TOKENS)
        await asyncio.sleep(0.3)  # its threads may spin for a while
        return rate

    with (
        rivals.direct(directory) as itself,
        rivals.peer("transformers", DEFAULT_MODEL) as transformers,
        rivals.peer("genai", DEFAULT_MODEL) as genai,
    ):
        for position, (count, title) in enumerate(((1, "openvino, 1 request"), (8, "openvino, 8 requests"))):
            them = [partial(other, rival, count) for rival in (itself, transformers, genai)]
            sides = {"Tally": partial(tally, count), **dict(zip(_TARGETS, them, strict=True))}
            runs = await results.in_turn(title, sides, times=2)
            results.add(Figure(title, runs["Tally"], "tokens/s"))
            for name, targets in _TARGETS.items():
                figure = Figure(
                    f"{title}: against {name}", ratios(runs["Tally"], runs[name]), "times", targets[position]
                )
                results.add(figure)


async def _top_20(results: Results, transport: Transport) -> None:
    sides = {
        "top 20": partial(load, transport, 1, _TOKENS, num_top_log_probs=20),
        "none": partial(load, transport, 1, _TOKENS, return_log_probs=False),
    }
    runs = await results.in_turn("openvino, top-20 logprobs", sides, times=3)
    results.add(Figure("openvino: top-20 logprobs against none", ratios(*map(rates, runs.values())), "times", 0.95))


async def _first_token_ms(transport: Transport, prompt: list[int]) -> float:
    return (await measure(transport, [request(1, prompt_token_ids=prompt)], 1)).first_token_ms


async def _shared_prefix(results: Results, transport: Transport) -> None:
    async def gain() -> float:
        prefix = random_prompt(1000)
        first, second = [await _first_token_ms(transport, prefix + random_prompt(24)) for _ in range(2)]
        return first / second

    runs = await results.in_turn("openvino, a shared prefix", {"gain": gain})
    results.add(Figure("openvino: first token with a shared 1,000-token prefix", runs["gain"], "times sooner", 5))


async def _long_prompt(results: Results, transport: Transport) -> None:
    async def stall() -> float:
        alone = await _first_token_ms(transport, random_prompt(1500))
        traces: list[Trace] = []
        others = [asyncio.create_task(trace(transport, request(1000), traces)) for _ in range(4)]
        while len(traces) < len(others) or not all(t.times for t in traces):
            await asyncio.sleep(0.05)
        start = time.perf_counter()
        await _first_token_ms(transport, random_prompt(1500))
        await asyncio.sleep(0.2)
        for other in others:
            other.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(0.2)
        return 1000 * max(b - a for t in traces for a, b in pairwise(t.times) if b > start) / alone

    runs = await results.in_turn("openvino, a long prompt among 4 streams", {"stall": stall})
    results.add(Figure("openvino: longest gap over a 1,500-token prefill's time", runs["stall"], "times", at_most=0.25))


async def _bandwidth(results: Results, transport: Transport, directory: EngineDir) -> None:
    """Each token reads all the weights once, so the memory's speed over their size bounds one request."""
    weights = max(directory.manifest.files.values())
    cores = len(os.sched_getaffinity(0))
    parts = np.array_split(np.ones(1 << 28, np.int32), cores)

    async def read() -> float:
        with ThreadPoolExecutor(cores) as pool:
            start = time.perf_counter()
            list(pool.map(lambda part: [part.max() for _ in range(4)], parts))
            return 4 * sum(part.nbytes for part in parts) / (time.perf_counter() - start)

    async def decode() -> float:
        traces: list[Trace] = []
        await trace(transport, request(_TOKENS, prompt_token_ids=random_prompt(8)), traces)
        return (_TOKENS - 1) / (traces[0].times[-1] - traces[0].times[0])

    runs = await results.in_turn("memory bandwidth", {"read": read, "decode": decode})
    results.add(Figure("memory bandwidth, reading on every core", [rate / 1e9 for rate in runs["read"]], "GB/s"))
    results.add(Figure("openvino, 1 request, after a short prompt", runs["decode"], "tokens/s"))
    shares = [100 * share * weights for share in ratios(runs["decode"], runs["read"])]
    results.add(Figure("openvino: that as a share of bandwidth over the weights' size", shares, "%"))
