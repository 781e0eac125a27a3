"""What a token costs in each process, and whether that grows with the request."""

import re
from contextlib import aclosing
from functools import partial
from pathlib import Path

import psutil

from scripts.bench import trtllm_cost
from scripts.bench.apis import CHAT, over_route
from scripts.bench.pipeline import REPLAY, load, request
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import Transport, http_session, measure, over_grpc, random_prompt
from triton_tally.gateway.upstream.client import Client

_STEPS = ("preprocessing", "tensorrt_llm", "postprocessing")
_BASE = {"prompt": 512, "output": 512, "stops": 16}


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def run(results: Results) -> None:
    await _stages(results)
    await _flatness(results)
    for case, microseconds in trtllm_cost.measure().items():
        results.add(Figure(f"cost of the trtllm engine, {case.replace('_', ' ')}", [microseconds], "µs/token"))


async def _stages(results: Results) -> None:
    with LocalServer(*REPLAY) as server:
        stages = {name: server.find(name) for name in (*_STEPS, "gateway")}
        stages["tritonserver"] = psutil.Process(stages["preprocessing"].ppid())

        async def costs(transport: Transport, **options: object) -> dict[str, float]:
            before = {name: _cpu_seconds(process) for name, process in stages.items()}
            tokens = (await load(transport, 256, 750, **options)).tokens
            return {name: (_cpu_seconds(p) - before[name]) / tokens * 1e6 for name, p in stages.items()}

        async with aclosing(Client(server.grpc)) as client, http_session() as session:
            sides = {
                "logprobs off": partial(costs, over_grpc(client), return_log_probs=False),
                "logprobs on": partial(costs, over_grpc(client)),
                "top 20": partial(costs, over_grpc(client), num_top_log_probs=20),
                "gateway": partial(costs, over_route(session, server.openai, CHAT, scored=True)),
            }
            runs = await results.in_turn("replay, each stage's cost at 256 streams", sides)
    results.add(Figure("cost of the gateway, logprobs on", [run["gateway"] for run in runs.pop("gateway")], "µs/token"))
    for stage in (*_STEPS, "tritonserver"):
        for case, each in runs.items():
            results.add(Figure(f"cost of {stage}, {case}", [run[stage] for run in each], "µs/token"))


async def _flatness(results: Results) -> None:
    sides = {"base": partial(_footprint, **_BASE)}
    sides |= {name: partial(_footprint, **_BASE | {name: 10 * size}) for name, size in _BASE.items()}
    runs = await results.in_turn("replay, ten times the prompt, the output and the stop strings", sides)
    for name in _BASE:
        for position, what in enumerate(("time", "memory")):
            grown = ratios(*([run[position] for run in runs[side]] for side in (name, "base")))
            results.add(Figure(f"replay, {what} per token at ten times the {name}", grown, "times", at_most=1.5))


async def _footprint(prompt: int, output: int, stops: int) -> tuple[float, float]:
    """On a fresh server: CPU time per generated token, and the growth of peak memory per token held."""
    streams, words = 64, [f" the{number}th end" for number in range(stops)]
    requests = [request(output, prompt_token_ids=random_prompt(prompt), stop=words) for _ in range(streams)]
    with LocalServer("--engine=replay", "--replay-step-ms=2", gateway=False) as server:
        async with aclosing(Client(server.grpc)) as client:
            await load(over_grpc(client), 1, 8)
            family = server.family()
            for process in family:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak of the start
            seconds, peak = sum(map(_cpu_seconds, family)), sum(map(_peak_bytes, family))
            tokens = (await measure(over_grpc(client), requests, streams)).tokens
            seconds, peak = sum(map(_cpu_seconds, family)) - seconds, sum(map(_peak_bytes, family)) - peak
    return seconds / tokens, peak / (tokens + streams * prompt)


def _peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
