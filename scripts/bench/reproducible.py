"""What `--reproducible` costs and gives: SmolLM2 on `openvino`, beside a server without it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import numpy as np

from scripts.bench.pipeline import load
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import over_grpc, random_prompt
from triton_tally.gateway.upstream.client import Client

_TOKENS = 32
_PROMPTS = 20


async def run(results: Results) -> None:
    flags = "--engine=openvino", "--speculate=off"  # what speculation gains differs too much from prompt to prompt
    with (
        LocalServer(*flags, gateway=False) as plain,
        LocalServer(*flags, "--reproducible", gateway=False) as reproducible,
    ):
        async with aclosing(Client(plain.grpc)) as first, aclosing(Client(reproducible.grpc)) as second:
            clients = {"without": first, "with": second}
            loads: dict[str, Callable[[Client], Awaitable[float]]] = {
                "1 request": partial(_generating, count=1),
                "8 requests": partial(_generating, count=8),
                "scoring 600 tokens": _scoring,
            }
            for title, rate in loads.items():
                sides = {name: partial(rate, client) for name, client in clients.items()}
                runs = await results.in_turn(title, sides, times=3)
                shares = ratios(runs["with"], runs["without"])
                results.add(Figure(f"--reproducible, {title}: against a server without it", shares, "times as fast"))
            for name, client in clients.items():
                title = f"{name} --reproducible: of {_PROMPTS} prompts, those with the same bits alone and in a batch"
                results.add(Figure(title, [await _same_bits(client)], at_least=_PROMPTS if name == "with" else None))


async def _generating(client: Client, count: int) -> float:
    return (await load(over_grpc(client), count, _TOKENS)).tokens_per_second


async def _scoring(client: Client) -> float:
    start = time.perf_counter()
    await client.generate({"prompt_token_ids": random_prompt(600), "max_tokens": 0, "return_prompt_log_probs": True})
    return 1 / (time.perf_counter() - start)


async def _same_bits(client: Client) -> int:
    """The prompts have up to two blocks, so the longer ones come from the cache the second time."""
    options = {"max_tokens": 4, "ignore_eos": True, "return_log_probs": True}
    requests = [{"prompt_token_ids": random_prompt(3 * n + 1)} | options for n in range(_PROMPTS)]
    alone = [await client.generate(request) for request in requests]
    together = await asyncio.gather(*map(client.generate, requests))
    pairs = zip(alone, together, strict=True)
    return sum(np.array_equal(first["output_log_probs"], second["output_log_probs"]) for (first,), (second,) in pairs)
