"""SmolLM2 on `openvino` with four LoRA adapters, beside a server with none: 128-token prompts, 64 new tokens."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path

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
