"""Reading a compiled TensorRT engine's folder, whether Tally or `trtllm-build` wrote it."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from triton_tally.engines.trtllm.details import Details
from triton_tally.runtime.errors import TallyError


class _Mapping(Struct):
    world_size: int = 1
    tp_size: int = 1
    pp_size: int = 1


class _Quantization(Struct):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None


class _Model(Struct):
    dtype: str
    vocab_size: int
    mapping: _Mapping = msgspec.field(default_factory=_Mapping)
    quantization: _Quantization = msgspec.field(default_factory=_Quantization)


class _Plugins(Struct):
    context_fmha: bool = True
    use_paged_context_fmha: bool = False


class _Limits(Struct):
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    gather_context_logits: bool = False
    plugin_config: _Plugins = msgspec.field(default_factory=_Plugins)


class Compiled(Struct):
    version: str
    pretrained_config: _Model
    build_config: _Limits

    @classmethod
    def read(cls, folder: Path) -> "Compiled":
        try:
            compiled = msgspec.json.decode((folder / "config.json").read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise TallyError(f"{folder} is not what trtllm-build writes (config.json: {error}).") from None
        for rank in range(compiled.pretrained_config.mapping.world_size):
            if not (folder / f"rank{rank}.engine").is_file():
                raise TallyError(f"The TensorRT engine in {folder} lacks rank{rank}.engine.")
        return compiled

    @property
    def precision(self) -> str:
        model = self.pretrained_config
        return model.quantization.quant_algo or model.quantization.kv_cache_quant_algo or model.dtype

    def details(self) -> Details:
        limits, mapping = self.build_config, self.pretrained_config.mapping
        fused = limits.plugin_config.context_fmha
        return Details(
            backend="tensorrt",
            library=self.version,
            max_batch_size=limits.max_batch_size,
            tensor_parallel_size=mapping.tp_size,
            pipeline_parallel_size=mapping.pp_size,
            max_num_tokens=limits.max_num_tokens,
            max_prompt_len=None if fused else limits.max_input_len,
            chunked_prefill=fused and limits.plugin_config.use_paged_context_fmha,
            context_logits=limits.gather_context_logits,
        )


def ruled_out(details: Details) -> Iterator[str]:
    """The features that a compiled engine lacks, each with its cause."""
    if details.context_logits:
        yield "reuse of cached prefixes, because it was built for prompt logprobs (gather_context_logits)"
    else:
        yield "prompt logprobs, because it was built without gather_context_logits"
    if not details.chunked_prefill:
        longest = min(filter(None, (details.max_num_tokens, details.max_prompt_len)))
        yield f"cached prefixes and prompts above {longest} tokens, because it lacks use_paged_context_fmha"
