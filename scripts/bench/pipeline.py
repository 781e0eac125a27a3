"""Direct streams through the pipeline alone, on `replay`."""

import asyncio
import time
from contextlib import aclosing
from functools import partial

from scripts.bench.baseline import serve_baseline
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import (
    Inputs,
    Measurement,
    Transport,
    http_session,
    measure,
    over_grpc,
    over_http,
    random_prompt,
)
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.gateway.upstream.client import Client
from triton_tally.store.directory import EngineDir, default_path

STEP_MS = 4
TOKENS = 1500
REPLAY = ("--engine=replay", f"--replay-step-ms={STEP_MS}")

_LONGEST_GAP_MS = {64: 20 * STEP_MS, 256: 80 * STEP_MS}  # the p99, by the number of streams
_BASELINE_TOKENS = 100  # it is saturated from its first step, so shorter requests give the same rate sooner


def request(tokens: int, **more: object) -> Inputs:
    return {
        "prompt_token_ids": random_prompt(128),
        "max_tokens": tokens,
        "ignore_eos": True,
        "return_log_probs": True,
    } | more


async def load(transport: Transport, streams: int, tokens: int = TOKENS, **more: object) -> Measurement:
    return await measure(transport, [request(tokens, **more) for _ in range(streams)], streams)


def rates(runs: list[Measurement]) -> list[float]:
    return [run.tokens_per_second for run in runs]


async def run(results: Results) -> None:
    # Every server starts before the first client, because gRPC's threads do not survive a fork well.
    with (
        LocalServer(*REPLAY, f"--model={DEFAULT_MODEL}", gateway=False) as server,
        LocalServer(*REPLAY, f"--model={DEFAULT_MODEL}", "--no-pacing", gateway=False) as unpaced,
        serve_baseline(EngineDir.open(default_path(DEFAULT_MODEL, "replay")).tokenizer_file, STEP_MS) as bare,
    ):
        async with (
            aclosing(Client(server.grpc)) as client,
            aclosing(Client(unpaced.grpc)) as unpaced_client,
            aclosing(Client(bare.grpc)) as bare_client,
            http_session() as session,
        ):
            routes = {"gRPC": over_grpc(client), "HTTP": over_http(session, server.http)}
            await _64_streams(results, routes)
            await _256_streams(results, "gRPC", routes["gRPC"], over_grpc(bare_client))
            await _256_streams(results, "HTTP", routes["HTTP"], over_http(session, bare.http))
            await _one_stream(results, routes["gRPC"], over_grpc(unpaced_client))
    await _unary_calls(results)


def _add_share_and_gap(results: Results, title: str, streams: int, runs: list[Measurement]) -> None:
    shares = [100 * rate / (streams * 1000 / STEP_MS) for rate in rates(runs)]
    results.add(Figure(f"{title}: share of the offer", shares, "%", at_least=90))
    results.add(Figure(f"{title}: p99 gap", [run.gap_p99_ms for run in runs], "ms", at_most=_LONGEST_GAP_MS[streams]))


async def _64_streams(results: Results, routes: dict[str, Transport]) -> None:
    sides = {name: partial(load, transport, 64) for name, transport in routes.items()}
    runs = await results.in_turn("replay, 64 streams", sides)
    for name in routes:
        _add_share_and_gap(results, f"replay, 64 streams, {name}", 64, runs[name])
    for name, each in runs.items():
        results.add(Figure(f"load generator, 64 streams, {name}", [run.client_cores for run in each], "cores"))


async def _256_streams(results: Results, route: str, tally: Transport, baseline: Transport) -> None:
    title = f"replay, 256 streams, {route}"
    bare_requests = [{"prompt_token_ids": random_prompt(128), "max_tokens": _BASELINE_TOKENS} for _ in range(256)]
    sides = {"Tally": partial(load, tally, 256), "baseline": partial(measure, baseline, bare_requests, 256)}
    runs = await results.in_turn(title, sides)
    ours, bare = rates(runs["Tally"]), rates(runs["baseline"])
    results.add(Figure(title, ours, "tokens/s"))
    results.add(Figure(f"{title}, the baseline", bare, "tokens/s"))
    # The offer caps this ratio, so the target for throughput is either it or the share of the offer.
    results.add(Figure(f"{title}: against the baseline", ratios(ours, bare), "times", at_least=15))
    _add_share_and_gap(results, title, 256, runs["Tally"])


async def _one_stream(results: Results, paced: Transport, unpaced: Transport) -> None:
    """Pacing should neither merge the tokens of a quiet server nor delay the first."""
    sides = {"paced": partial(load, paced, 1, 50), "unpaced": partial(load, unpaced, 1, 50)}
    runs = await results.in_turn("replay, one stream", sides, times=8)
    alone = [100 * run.responses / (run.tokens - 1) for run in runs["paced"]]
    results.add(Figure("replay, one stream: responses, of the most allowed", alone, "%", at_least=100))
    first = {name: [run.first_token_ms for run in each] for name, each in runs.items()}
    results.add(Figure("replay, one stream: first token, its step included", first["paced"], "ms"))
    results.add(
        Figure("replay, one stream: first token against --no-pacing", ratios(*first.values()), "times", at_most=1)
    )


async def _unary_calls(results: Results) -> None:
    with LocalServer("--engine=replay", "--replay-step-ms=100", "--no-decoupled", gateway=False) as server:
        async with http_session() as session:

            async def call(model: str) -> None:
                url = f"{server.http}/v2/models/{model}/generate"
                async with session.post(url, json=request(5), raise_for_status=True) as reply:
                    await reply.read()

            async def seconds(model: str, calls: int) -> float:
                start = time.perf_counter()
                await asyncio.gather(*(call(model) for _ in range(calls)))
                return time.perf_counter() - start

            for model, title in (("ensemble_sync", "ensemble_sync"), ("ensemble", "--no-decoupled")):
                runs = await results.in_turn(title, {str(n): partial(seconds, model, n) for n in (16, 1)})
                name = f"replay, {title}: 16 calls at once against 1"
                results.add(Figure(name, ratios(*runs.values()), "times", at_most=2))
