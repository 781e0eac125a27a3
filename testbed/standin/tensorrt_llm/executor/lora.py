"""Adapters as the library reads them: one alpha for all modules, and none that the LLM was not started for."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Weights = dict[str, tuple[torch.Tensor, torch.Tensor]]  # A and the scaled B, by the module's name

_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_dense"}
_NAMES |= {"gate_proj": "mlp_h_to_4h", "up_proj": "mlp_gate", "down_proj": "mlp_4h_to_h"}


def read_adapter(folder: str, lora_config: Any) -> Weights:
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    tensors, weights = load_file(Path(folder, "adapter_model.safetensors")), {}
    for name, a in tensors.items():
        module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        if _NAMES.get(module.rpartition(".")[2]) in lora_config.lora_target_modules:
            assert len(a) <= lora_config.max_lora_rank
            scale = config["lora_alpha"] / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
            weights[module] = a, tensors[name.replace("lora_A", "lora_B")] * scale
    return weights


@contextmanager
def applied(model: torch.nn.Module, weights: Weights) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, (a, b) in weights.items():

            def add(module: Any, inputs: Any, output: torch.Tensor, a: Any = a, b: Any = b) -> torch.Tensor:
                return output + inputs[0] @ a.to(output.dtype).T @ b.to(output.dtype).T

            hooks.enter_context(model.get_submodule(name).register_forward_hook(add))
        yield
