"""LoRA adapters, which the library loads from their PEFT folders and applies to each request that names one.

Whatever it cannot apply it leaves out without a word, and answers with the base model. So that is refused here.
"""

import re
from importlib import import_module
from typing import Any

from triton_tally.adapters.config import UnusableAdapter
from triton_tally.adapters.peft import Adapter, load_adapters, refusing
from triton_tally.engines.trtllm.details import Details, build_config
from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.options import Options
from triton_tally.protocol.errors import refuse
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

# The library's names. Its mlp_gate is indeed up_proj.
_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_dense",
    "mlp.gate_proj": "mlp_h_to_4h",
    "mlp.up_proj": "mlp_gate",
    "mlp.down_proj": "mlp_4h_to_h",
}
_QKV = {"attn_q", "attn_k", "attn_v"}  # one fused layer, so the library takes all three or none
_LAYER = re.compile(r".*?\.layers\.\d+\.")


class Loras:
    def __init__(self, directory: EngineDir, settings: Settings) -> None:
        self._directory = directory
        self.adapters = load_adapters(settings, directory)
        self._ids = {name: number for number, name in enumerate(self.adapters, 1)}
        self._modules: set[str] = set()
        for name, adapter in self.adapters.items():
            with refusing(name):
                self._modules |= _library_modules(adapter)
        if self._modules & _QKV:
            self._modules |= _QKV

    def llm_options(self, library: Library, details: Details, options: Options) -> Options:
        """What the LLM needs to apply them. These win over the user's options."""
        if not self.adapters:
            return {}
        if options.get("speculative_config"):
            raise TallyError(f"The adapter {next(iter(self.adapters))} cannot be served with speculative_config.")
        rank = max(adapter.rank for adapter in self.adapters.values())
        config = {"lora_target_modules": sorted(self._modules), "max_lora_rank": rank}
        if details.backend == "tensorrt":
            config = self._as_compiled(config)
        # Room for all of them at once, so that none is ever loaded again.
        needed: Options = {"lora_config": config | dict.fromkeys(("max_loras", "max_cpu_loras"), len(self.adapters))}
        if details.backend == "pytorch" and not library.since_1_3:
            # A step in a CUDA graph ignores adapters (pull request 5480). 1.2 is not known to have the fix.
            needed["cuda_graph_config"] = None
        return needed

    def check(self, name: str) -> None:
        if name and name not in self.adapters:
            raise refuse("lora_name", "must name one of the server's adapters", name)

    def call_options(self, name: str) -> dict[str, Any]:
        """Keywords for `generate_async`."""
        if not name:
            return {}
        request_class = import_module("tensorrt_llm.executor.request").LoRARequest
        number, folder = self._ids[name], str(self.adapters[name].folder)
        return {"lora_request": request_class(name, number, folder)}

    def _as_compiled(self, needed: Options) -> Options:
        """An engine's modules and rank are fixed when it is compiled."""
        built = build_config(self._directory)
        has = (built.get("lora_config") or {}) if built.get("plugin_config", {}).get("lora_plugin") else {}
        modules, rank = set(has.get("lora_target_modules", ())), has.get("max_lora_rank", 0)
        for name, adapter in self.adapters.items():
            if adapter.rank > rank or not _library_modules(adapter) <= modules:
                raise TallyError(
                    f"The adapter {name} needs a new build: this TensorRT engine was not compiled for its modules and "
                    "rank. Build with --backend pytorch, or with this in the LLM options: build_config: "
                    f"{{plugin_config: {{lora_plugin: auto}}, lora_config: {needed}}}"
                )
        return {"lora_target_modules": sorted(modules), "max_lora_rank": rank}


def _library_modules(adapter: Adapter) -> set[str]:
    for option in ("rank_pattern", "alpha_pattern"):
        if getattr(adapter.config, option):
            raise UnusableAdapter(
                f"uses {option}, which TensorRT-LLM does not read. Merge it into its base, and serve that"
            )
    modules = set()
    for module in adapter.targets:
        if (name := _MODULES.get(_LAYER.sub("", module, count=1))) is None:
            raise UnusableAdapter(
                f"changes {module}, and the trtllm engine adapts only a layer's {', '.join(_MODULES)}"
            )
        modules.add(name)
    return modules
