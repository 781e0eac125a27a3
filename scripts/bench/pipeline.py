"""The pipeline alone, on `replay`. The baseline is the same server with --no-pacing."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import aiohttp

from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import (
    Inputs,
    Measurement,
    Transport,
    events,
    http_session,
    measure,
    over_grpc,
    over_http,
    random_prompt,
)
from triton_tally.client import Client

STEP_MS = 4
TOKENS = 1500
REPLAY = ("--engine=replay", f"--replay-step-ms={STEP_MS}")


def request(tokens: int, **more: object) -> Inputs:
    return {
        "prompt_token_ids": random_prompt(128),
        "max_tokens": tokens,
        "ignore_eos": True,
        "return_log_probs": True,
    } | more


async def load(transport: Transport, streams: int, tokens: int = TOKENS, **more: object) -> Measurement:
    return await measure(transport, [request(tokens, **more) for _ in range(streams)], streams)


def over_gateway(session: aiohttp.ClientSession, url: str) -> Transport:
    """A chat with logprobs. The count comes from `usage`, in the last chunk."""

    async def stream(inputs: Inputs) -> AsyncGenerator[int, None]:
        body = {
            "model": "ensemble",
            "messages": [{"role": "user", "content": " ".join(map(str, inputs["prompt_token_ids"][:16]))}],
            "max_tokens": inputs["max_tokens"],
            "stream_options": {"include_usage": True},
        } | dict.fromkeys(("stream", "ignore_eos", "logprobs"), True)
        async for event in events(session, f"{url}/v1/chat/completions", body):
            if b'"completion_tokens"' in event:
                yield json.loads(event.removeprefix(b"data: "))["usage"]["completion_tokens"]
            elif not event.endswith(b"[DONE]"):
                yield 0

    return stream


def rates(runs: list[Measurement]) -> list[float]:
    return [run.tokens_per_second for run in runs]


async def run(results: Results) -> None:
    with LocalServer(*REPLAY) as paced, LocalServer(*REPLAY, "--no-pacing", gateway=False) as baseline:
        async with (
            aclosing(Client(paced.grpc)) as client,
            aclosing(Client(baseline.grpc)) as baseline_client,
            http_session() as session,
        ):
            grpc, unpaced = over_grpc(client), over_grpc(baseline_client)
            routes = {"gRPC": grpc, "HTTP": over_http(session, paced.http)}
            await _64_streams(results, routes, over_gateway(session, paced.openai))
            await _256_streams(results, routes, {"gRPC": unpaced, "HTTP": over_http(session, baseline.http)})
            await _one_stream(results, grpc, unpaced)
    await _ensemble_sync(results)


async def _64_streams(results: Results, routes: dict[str, Transport], gateway: Transport) -> None:
    sides = {name: partial(load, transport, 64) for name, transport in (routes | {"gateway": gateway}).items()}
    runs = await results.in_turn("replay, 64 streams", sides)
    for name in routes:
        shares = [100 * rate / (64_000 / STEP_MS) for rate in rates(runs[name])]
        results.add(Figure(f"replay, 64 streams, {name}: share of the offer", shares, "%", at_least=90))
        gaps = [run.gap_p99_ms / STEP_MS for run in runs[name]]
        results.add(Figure(f"replay, 64 streams, {name}: p99 gap", gaps, "steps", at_most=25))
    shares = [100 * ratio for ratio in ratios(rates(runs["gateway"]), rates(runs["gRPC"]))]
    results.add(Figure("replay, 64 streams, gateway: share of the ensemble's rate", shares, "%", at_least=80))
    results.add(
        Figure("replay, 64 streams, gateway: p99 gap", [r.gap_p99_ms / STEP_MS for r in runs["gateway"]], "steps")
    )
    for name, each in runs.items():
        results.add(Figure(f"load generator, 64 streams, {name}", [run.client_cores for run in each], "cores"))


async def _256_streams(results: Results, routes: dict[str, Transport], unpaced: dict[str, Transport]) -> None:
    for name, transport in routes.items():
        # The baseline is saturated from its first step, so shorter requests give the same rate sooner.
        sides = {"paced": partial(load, transport, 256), "baseline": partial(load, unpaced[name], 256, 100)}
        runs = await results.in_turn(f"replay, 256 streams, {name}", sides)
        paced, baseline, title = rates(runs["paced"]), rates(runs["baseline"]), f"replay, 256 streams, {name}"
        results.add(Figure(title, paced, "tokens/s"))
        results.add(Figure(f"{title}, baseline", baseline, "tokens/s"))
        # Either of the next two meets the target.
        results.add(Figure(f"{title}: against the baseline", ratios(paced, baseline), "times", at_least=15))
        shares = [100 * rate / (256_000 / STEP_MS) for rate in paced]
        results.add(Figure(f"{title}: or share of the offer", shares, "%", at_least=90))
        results.add(Figure(f"{title}: p99 gap", [run.gap_p99_ms / STEP_MS for run in runs["paced"]], "steps"))


async def _one_stream(results: Results, paced: Transport, unpaced: Transport) -> None:
    sides = {"paced": partial(load, paced, 1, 50), "baseline": partial(load, unpaced, 1, 50)}
    runs = await results.in_turn("replay, one stream", sides, times=8)
    alone = [100 * run.responses / (run.tokens - 1) for run in runs["paced"]]
    results.add(Figure("replay, one stream: responses, of the most allowed", alone, "%", at_least=100))
    first = {name: [run.first_token_ms for run in each] for name, each in runs.items()}
    results.add(Figure("replay, one stream: first token, its step included", first["paced"], "ms"))
    results.add(
        Figure("replay, one stream: first token against the baseline", ratios(*first.values()), "times", at_most=1)
    )


async def _ensemble_sync(results: Results) -> None:
    with LocalServer("--engine=replay", "--replay-step-ms=100", gateway=False) as server:
        async with http_session() as session:

            async def call() -> None:
                url = f"{server.http}/v2/models/ensemble_sync/generate"
                async with session.post(url, json=request(5), raise_for_status=True) as reply:
                    await reply.read()

            async def seconds(calls: int) -> float:
                start = time.perf_counter()
                await asyncio.gather(*(call() for _ in range(calls)))
                return time.perf_counter() - start

            runs = await results.in_turn("ensemble_sync", {"16": partial(seconds, 16), "1": partial(seconds, 1)})
    results.add(Figure("replay, ensemble_sync: 16 calls at once against 1", ratios(*runs.values()), "times", at_most=2))
