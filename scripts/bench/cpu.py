"""SmolLM2 on `openvino` through Triton: 128-token prompts, 64 new tokens, streamed with logprobs."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import pairwise

import numpy as np

from scripts.bench import rivals
from scripts.bench.pipeline import request
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import Trace, Transport, measure, over_grpc, random_prompt, trace
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.client import Client
from triton_tally.store.directory import EngineDir, default_path

_SERVER = "--engine=openvino", f"--model={DEFAULT_MODEL}"
_TARGETS = {"the engine called directly": (0.95, 0.95), "transformers": (3, 2.5), "openvino-genai": (1, 1)}


async def run(results: Results) -> None:
    with LocalServer(*_SERVER) as server:
        directory = EngineDir.open(default_path(DEFAULT_MODEL, "openvino"))
        async with aclosing(Client(server.grpc)) as client:
            transport = over_grpc(client)
            await _against_rivals(results, transport, directory)
            await _top_20(results, transport)
            await _shared_prefix(results, transport)
            await _long_prompt(results, transport)
        results.add(
            Figure("openvino: resident memory after all that", [server.resident_bytes() / 1e9], "GB", at_most=2)
        )
    with LocalServer(*_SERVER, "--speculate=off", gateway=False) as server:
        async with aclosing(Client(server.grpc)) as client:
            await _bandwidth(results, over_grpc(client), directory)


async def _against_rivals(results: Results, transport: Transport, directory: EngineDir) -> None:
    with (
        rivals.direct(directory) as itself,
        rivals.transformers(DEFAULT_MODEL) as transformers,
        rivals.genai(DEFAULT_MODEL) as genai,
    ):
        others = dict(zip(_TARGETS, (itself, transformers.generate, genai.generate), strict=True))
        everyone = {"Tally": rivals.served(transport)} | others
        for position, (count, title) in enumerate(((1, "openvino, 1 request"), (8, "openvino, 8 requests"))):
            sides = {name: rivals.side(rival, count, "rivals") for name, rival in everyone.items()}
            runs = await results.in_turn(title, sides, times=3 if count == 1 else 1)
            results.add(Figure(title, runs["Tally"], "tokens/s"))
            for name, targets in _TARGETS.items():
                shares = ratios(runs["Tally"], runs[name])
                results.add(Figure(f"{title}: against {name}", shares, "times", targets[position]))


async def _top_20(results: Results, transport: Transport) -> None:
    both = {  # the salts keep one side from finding the other's prompt in the cache
        "top 20": rivals.served(transport, num_top_log_probs=20, cache_salt="top 20"),
        "none": rivals.served(transport, return_log_probs=False, cache_salt="none"),
    }
    sides = {name: rivals.side(rival, 1, "top 20") for name, rival in both.items()}
    runs = await results.in_turn("openvino, top-20 logprobs", sides, times=4)
    results.add(Figure("openvino: top-20 logprobs against none", ratios(*runs.values()), "times", 0.95))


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
        await trace(transport, request(rivals.NEW_TOKENS, prompt_token_ids=random_prompt(8)), traces)
        return (rivals.NEW_TOKENS - 1) / (traces[0].times[-1] - traces[0].times[0])

    runs = await results.in_turn("memory bandwidth", {"read": read, "decode": decode})
    results.add(Figure("memory bandwidth, reading on every core", [rate / 1e9 for rate in runs["read"]], "GB/s"))
    results.add(Figure("openvino, 1 request, after a short prompt", runs["decode"], "tokens/s"))
    shares = [100 * share * weights for share in ratios(runs["decode"], runs["read"])]
    results.add(Figure("openvino: that as a share of bandwidth over the weights' size", shares, "%"))
