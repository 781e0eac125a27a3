"""SmolLM2 through Triton with logprobs, against llama.cpp with no server and no logprobs: speed, and INT8's error."""

from contextlib import aclosing

import numpy as np

from scripts.bench import rivals
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.bench.load import over_grpc
from triton_tally.builder.build import build_engine
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.engines.recipe import BuildOptions
from triton_tally.gateway.upstream.client import Client
from triton_tally.store.directory import EngineDir


async def run(results: Results) -> None:
    for quantization, weights in ((None, "f16"), ("INT8", "q8_0")):
        directory = build_engine(
            DEFAULT_MODEL, "openvino", BuildOptions(quantization=quantization), print, keep_existing=True
        )
        flag = f"--engine-dir={directory.path}"
        with (
            rivals.llama_cpp(DEFAULT_MODEL, weights) as peer,
            LocalServer(flag, gateway=False) as default,
            LocalServer(flag, "--speculate=off", gateway=False) as plain,
        ):
            async with aclosing(Client(default.grpc)) as first, aclosing(Client(plain.grpc)) as second:
                title = f"{quantization or 'float16'} against llama.cpp {weights}"
                await _speed(results, title, {"default": first, "--speculate off": second}, peer)
                await _error(results, title, directory, first, peer)


async def _speed(results: Results, title: str, clients: dict[str, Client], peer: rivals.Peer) -> None:
    """A model often answers random ids with a loop, which speculation gains from. So it also runs without."""
    everyone = {name: rivals.served(over_grpc(client)) for name, client in clients.items()} | {"peer": peer.generate}
    for count, load in ((1, "1 request"), (8, "8 requests")):
        sides = {name: rivals.side(rival, count, "llama.cpp") for name, rival in everyone.items()}
        runs = await results.in_turn(f"{title}, {load}", sides, times=3 if count == 1 else 1)
        results.add(Figure(f"{title}, {load}: llama.cpp's rate", runs["peer"], "tokens/s"))
        for name in clients:
            results.add(Figure(f"{title}, {load}, {name}", ratios(runs[name], runs["peer"]), "times", at_least=1))


async def _error(results: Results, title: str, directory: EngineDir, client: Client, peer: rivals.Peer) -> None:
    """On the text that a quantized build measures itself with, against transformers in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    from triton_tally.engines.openvino.selfcheck import TextScores

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    reference = TextScores.of(model, directory.path, directory.manifest.context_length)
    scores: dict[str, list[float]] = {"Tally": [], "llama.cpp": []}
    for ids in reference.passages:
        (answer,) = await client.generate({"prompt_token_ids": ids, "max_tokens": 0, "return_prompt_log_probs": True})
        scores["Tally"] += answer["prompt_log_probs"].ravel()[1 - len(ids) :].tolist()
        scores["llama.cpp"] += peer.score(ids)
    errors = {name: float(np.abs(each - reference.log_probs.numpy()).mean()) for name, each in scores.items()}
    results.add(Figure(f"{title}: llama.cpp's mean logprob error", [errors["llama.cpp"]]))
    results.add(Figure(f"{title}: Tally's mean logprob error", [errors["Tally"]], at_most=errors["llama.cpp"]))
