"""SmolLM2 on `openvino` with four LoRA adapters, beside a server with none: 128-token prompts, 64 new tokens."""

import asyncio
import json
import tempfile
import time
from collections.abc import Awaitable, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
from safetensors.numpy import save_file

from scripts.bench.pipeline import request
from scripts.bench.results import Figure, Results, ratios
from testbed.serving import LocalServer
from triton_tally.adapters.peft import CONFIG_FILE, WEIGHTS_FILE
from triton_tally.bench.load import Transport, measure, over_grpc
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.gateway.upstream.client import Client
from triton_tally.runtime.model_files import fetch, read_json

_NAMES = ("first", "second", "third", "fourth")
_RANK = 16
_TOKENS = 64


async def run(results: Results) -> None:
    # An adapter changes the answer, and with it how much speculation would gain.
    flags = "--engine=openvino", f"--model={DEFAULT_MODEL}", "--speculate=off"
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(_NAMES):
            _write_adapter(Path(scratch, name), seed)
        lora = [f"--lora={name}={Path(scratch, name)}" for name in _NAMES]
        with LocalServer(*flags, gateway=False) as plain, LocalServer(*flags, *lora, gateway=False) as adapted:
            more = (adapted.resident_bytes() - plain.resident_bytes()) / 1e6
            results.add(Figure("four adapters: resident memory beyond a server with none", [more], "MB"))
            async with aclosing(Client(plain.grpc)) as first, aclosing(Client(adapted.grpc)) as second:
                await _compare(results, over_grpc(first), over_grpc(second))
        await _load_while_streaming(results, flags, scratch)


async def _load_while_streaming(results: Results, flags: Sequence[str], folder: str) -> None:
    """Each adapter in turn is loaded beside the earlier ones, while one request of the base model streams."""
    more = f"--lora-dir={folder}", f"--database=sqlite:///{folder}/usage.sqlite", "--api-key=bench"
    times: list[float] = []

    async def stream(client: Client) -> None:
        inputs = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
        async with aclosing(client.stream(inputs)) as responses:
            async for _ in responses:
                times.append(time.monotonic())

    async def longest_gap(work: Awaitable[object]) -> float:
        first = max(len(times) - 1, 0)
        await work
        return float(np.diff([*times[first:], time.monotonic()]).max()) * 1000

    with LocalServer(*flags, *more) as server:
        session = aiohttp.ClientSession(server.openai, headers={"Authorization": "Bearer bench"}, raise_for_status=True)
        async with session, aclosing(Client(server.grpc)) as client:
            streaming, calm, loading, seconds = asyncio.create_task(stream(client)), [], [], []
            for name in _NAMES:
                calm.append(await longest_gap(asyncio.sleep(2)))
                body, started = {"lora_name": name, "lora_path": name}, time.monotonic()
                loading.append(await longest_gap(session.post("/v1/load_lora_adapter", json=body)))
                seconds.append(time.monotonic() - started)
            streaming.cancel()
    results.add(Figure("loading an adapter while serving", seconds, "s"))
    results.add(Figure("a stream's longest wait during a load", loading, "ms"))
    results.add(Figure("a stream's longest wait in 2 s without a load", calm, "ms"))


async def _compare(results: Results, plain: Transport, adapted: Transport) -> None:
    """Each load on the server with adapters, against as many base requests on the other."""
    loads: list[tuple[int, dict[str, tuple[Sequence[str | None], float | None]]]] = [
        (1, {"1 base request": ([None], 0.95), "1 request for an adapter": (_NAMES[:1], None)}),
        (8, {"8 base requests": ([None] * 8, 0.95), "8 requests over all four": (_NAMES * 2, 0.8)}),
    ]
    for count, cases in loads:
        sides = {title: partial(_rate, adapted, names) for title, (names, _) in cases.items()}
        sides["none"] = partial(_rate, plain, [None] * count)
        runs = await results.in_turn(f"adapters, {count} at once", sides, times=3)
        for title, (_, target) in cases.items():
            shares = ratios(runs[title], runs["none"])
            results.add(Figure(f"four adapters, {title}: against a server with none", shares, "times", target))


async def _rate(transport: Transport, adapters: Sequence[str | None]) -> float:
    requests = [request(_TOKENS, lora_name=name) for name in adapters]
    return (await measure(transport, requests, len(requests))).tokens_per_second


def _write_adapter(folder: Path, seed: int) -> None:
    """Random float32 weights on all seven linear modules of every layer, which is the most that a rank can cost."""
    config = read_json(fetch(DEFAULT_MODEL, ["config.json"]) / "config.json")
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    random = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{matrix}.weight": random.normal(0, 0.02, shape)
        for layer in range(config["num_hidden_layers"])
        for module, (inputs, outputs) in shapes.items()
        for matrix, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK)))
    }
    folder.mkdir()
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / WEIGHTS_FILE)
    lora = {"peft_type": "LORA", "base_model_name_or_path": DEFAULT_MODEL, "r": _RANK, "target_modules": list(shapes)}
    (folder / CONFIG_FILE).write_text(json.dumps(lora))
