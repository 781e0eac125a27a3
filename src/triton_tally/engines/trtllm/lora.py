"""LoRA adapters, which the library loads from their PEFT folders and applies to each request that names one.

Whatever it cannot apply it leaves out without a word, and answers with the base model. So that is refused here.

It knows an adapter by a number, never reads the folder of a number that it has cached, and has no call to unload one.
So each content gets a number of its own, for good.
"""

import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from triton_tally.adapters.config import UnusableAdapter, layer_number, other_base
from triton_tally.adapters.peft import Adapter, load_adapters, refusing
from triton_tally.engines.trtllm.details import MODEL_FOLDER, Details, build_config, text_config
from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.options import Options
from triton_tally.protocol.errors import refuse
from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.model_files import read_json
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
        self._directory, self._settings = directory, settings
        self.adapters = load_adapters(settings, directory)  # those of the settings
        self._served = dict(self.adapters)  # by key
        self._numbered = {
            key: (number, str(each.folder)) for number, (key, each) in enumerate(self.adapters.items(), 1)
        }
        self._config: Options = {}  # the modules and the rank that the library was started for
        self._modules: set[str] = set()
        for name, adapter in self.adapters.items():
            with refusing(name):
                self._modules |= _library_modules(adapter)
        if self._modules & _QKV:
            self._modules |= _QKV

    def llm_options(self, library: Library, details: Details, options: Options) -> Options:
        """What the LLM needs to apply them. These win over the user's options."""
        is_open = bool(self._settings.lora_dir)
        if not (self.adapters or is_open):
            return {}
        if options.get("speculative_config"):
            subject = f"The adapter {next(iter(self.adapters))}" if self.adapters else "--lora-dir"
            raise TallyError(f"{subject} cannot be served with speculative_config.")
        ranks, modules, room = [each.rank for each in self.adapters.values()], set(self._modules), len(self.adapters)
        if is_open:
            ranks.append(self._settings.max_lora_rank)
            modules |= set((options.get("lora_config") or {}).get("lora_target_modules") or _MODULES.values())
            modules |= _QKV if modules & _QKV else set()
            room += self._settings.most_held_adapters
        config = {"lora_target_modules": sorted(modules), "max_lora_rank": max(ranks)}
        self._config = self._as_compiled(config) if details.backend == "tensorrt" else config
        # Room for all of them at once. It is an error if the cache is full of adapters that requests are using.
        needed: Options = {"lora_config": self._config | dict.fromkeys(("max_loras", "max_cpu_loras"), room)}
        if details.backend == "pytorch" and not library.since_1_3:
            # A step in a CUDA graph ignores adapters (pull request 5480). 1.2 is not known to have the fix.
            needed["cuda_graph_config"] = None
        return needed

    def prepare(self, adapters: Sequence[Adapter]) -> list[Adapter]:
        """Check and number those that are not served yet, and return them. `call_options` then knows them."""
        new = [adapter for adapter in adapters if adapter.key not in self._served]
        for adapter in new:
            with refusing(adapter.name):
                self._check_room(adapter)
                self._check_sizes(adapter)
            self._numbered.setdefault(adapter.key, (len(self._numbered) + 1, str(adapter.folder)))
        return new

    def serve(self, adapters: Sequence[Adapter]) -> None:
        self._served = self.adapters | {adapter.key: adapter for adapter in adapters}

    def check(self, key: str) -> None:
        if key and key not in self._served:
            raise refuse("lora_name", "must name one of the server's adapters", key)

    def call_options(self, key: str) -> dict[str, Any]:
        """Keywords for `generate_async`."""
        if not key:
            return {}
        request_class = import_module("tensorrt_llm.executor.request").LoRARequest
        return {"lora_request": request_class(key, *self._numbered[key])}

    def _check_room(self, adapter: Adapter) -> None:
        rank, is_compiled = self._config["max_lora_rank"], self._directory.manifest.details["backend"] == "tensorrt"
        if adapter.rank > rank:
            remedy = "Build the engine with a larger max_lora_rank" if is_compiled else "Raise --max-lora-rank"
            raise UnusableAdapter(f"has rank {adapter.rank}, and the server has room for {rank}. {remedy}")
        if missing := _library_modules(adapter) - set(self._config["lora_target_modules"]):
            where = "the engine's build" if is_compiled else "the LLM options"
            raise UnusableAdapter(f"needs {', '.join(sorted(missing))} among the lora_target_modules of {where}")

    def _check_sizes(self, adapter: Adapter) -> None:
        """The library would find a wrong size only in a worker, where an error may end all requests."""
        layers, sizes = _model_sizes(self._directory)
        for module, target in adapter.targets.items():
            own = sizes.get(_library_name(module))
            if (layer_number(module) or 0) >= layers:
                raise other_base(self._directory.manifest.model, f"it has {module}, and the model has {layers} layers")
            if own != (target.inputs, target.outputs):
                has = f"the model's is {own[0]} by {own[1]}" if own else "the model has none"
                evidence = f"its {module} is {target.inputs} by {target.outputs}, and {has}"
                raise other_base(self._directory.manifest.model, evidence)

    def _as_compiled(self, needed: Options) -> Options:
        """An engine's modules and rank are fixed when it is compiled."""
        built = build_config(self._directory)
        has = (built.get("lora_config") or {}) if built.get("plugin_config", {}).get("lora_plugin") else {}
        modules, rank = set(has.get("lora_target_modules", ())), has.get("max_lora_rank", 0)
        unfit = [a for a in self.adapters.values() if a.rank > rank or not _library_modules(a) <= modules]
        if unfit or not modules:
            subject = f"The adapter {unfit[0].name}" if unfit else "--lora-dir"
            raise TallyError(
                f"{subject} needs a new build: this TensorRT engine was not compiled for its modules and rank. "
                "Build with --backend pytorch, or with this in the LLM options: build_config: "
                f"{{plugin_config: {{lora_plugin: auto}}, lora_config: {needed}}}"
            )
        return {"lora_target_modules": sorted(modules), "max_lora_rank": rank}


def _library_modules(adapter: Adapter) -> set[str]:
    for option in ("rank_pattern", "alpha_pattern"):
        if getattr(adapter.config, option):
            raise UnusableAdapter(
                f"uses {option}, which TensorRT-LLM does not read. Merge it into its base, and serve that"
            )
    return set(map(_library_name, adapter.targets))


def _library_name(module: str) -> str:
    if (name := _MODULES.get(_LAYER.sub("", module, count=1))) is None:
        raise UnusableAdapter(f"changes {module}, and the trtllm engine adapts only a layer's {', '.join(_MODULES)}")
    return name


def _model_sizes(directory: EngineDir) -> tuple[int, dict[str, tuple[int, int]]]:
    """The number of layers, and each module's inputs and outputs. A compiled engine's config has the same names."""
    folder = directory.path / MODEL_FOLDER
    config = read_json(folder / "config.json").get("pretrained_config") or text_config(folder)
    try:
        layers, width, heads = (config[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    except KeyError as name:
        raise UnusableAdapter(f"cannot be checked, because the model's config has no {name}. Use --lora") from None
    head = config.get("head_dim") or config.get("head_size") or width // heads
    queries, keys = (width, heads * head), (width, (config.get("num_key_value_heads") or heads) * head)
    sizes = {"attn_q": queries, "attn_k": keys, "attn_v": keys, "attn_dense": queries[::-1]}
    if inner := config.get("intermediate_size"):
        sizes |= {"mlp_h_to_4h": (width, inner), "mlp_gate": (width, inner), "mlp_4h_to_h": (inner, width)}
    return layers, sizes
