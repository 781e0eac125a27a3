"""What Triton and logprobs cost SmolLM2 on `openvino`. The targets leave 5%, so these take many rounds."""

from contextlib import aclosing

from scripts.bench import rivals
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import Transport, over_grpc
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.gateway.upstream.client import Client
from triton_tally.store.directory import EngineDir, default_path


async def run(results: Results) -> None:
    with (
        LocalServer("--engine=openvino", f"--model={DEFAULT_MODEL}") as server,
        rivals.direct(EngineDir.open(default_path(DEFAULT_MODEL, "openvino"))) as engine,
    ):
        async with aclosing(Client(server.grpc)) as client:
            await _through_triton(results, over_grpc(client), engine)
            await _top_20(results, over_grpc(client))


async def _through_triton(results: Results, transport: Transport, engine: rivals.Rival) -> None:
    for count, title, times in ((1, "openvino, 1 request", 6), (8, "openvino, 8 requests", 3)):
        both = {"Triton": rivals.served(transport), "direct": engine}
        sides = {name: rivals.side(rival, count, "direct") for name, rival in both.items()}
        runs = await results.in_turn(title, sides, times)
        results.add(Figure(f"{title}: against the engine called directly", ratios(*runs.values()), "times", 0.95))


async def _top_20(results: Results, transport: Transport) -> None:
    both = {  # the salts keep one side from finding the other's prompt in the cache
        "top 20": rivals.served(transport, num_top_log_probs=20, cache_salt="top 20"),
        "none": rivals.served(transport, return_log_probs=False, cache_salt="none"),
    }
    sides = {name: rivals.side(rival, 1, "top 20") for name, rival in both.items()}
    runs = await results.in_turn("openvino, top-20 logprobs", sides, times=8)
    results.add(Figure("openvino: top-20 logprobs against none", ratios(*runs.values()), "times", 0.95))
