"""The constructor's arguments: a part of the real ones, and no others."""

from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from .._version import NEW


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(_Strict):
    free_gpu_memory_fraction: float = 0.9
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    event_buffer_max_size: int = 0
    max_tokens: int | None = None
    dtype: str = "auto"


class SchedulerConfig(_Strict):
    capacity_scheduler_policy: Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION"] = "GUARANTEED_NO_EVICT"


class CudaGraphConfig(_Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False

    @model_validator(mode="after")
    def _one_way(self) -> "CudaGraphConfig":
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError("batch_sizes and max_batch_size disagree")
        return self


class LoraConfig(_Strict):
    lora_target_modules: list[str] = []
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class _Arguments(_Strict):
    model: str
    tokenizer: Any = None
    tokenizer_mode: str = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    guided_decoding_backend: str | None = None
    speculative_config: Any = None
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_beam_width: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    gather_generation_logits: bool = False
    batched_logits_processor: Any = None
    lora_config: LoraConfig | None = None


class TorchLlmArgs(_Arguments):
    stream_interval: int = 1
    disable_overlap_scheduler: bool = False
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()


if not NEW:
    QuantAlgo = Enum("QuantAlgo", {name: name for name in ("W8A16", "W4A16_AWQ", "FP8", "NVFP4", "INT8")})

    class QuantConfig(_Strict):
        quant_algo: QuantAlgo | None = None
        kv_cache_quant_algo: QuantAlgo | None = None

    class PluginConfig(_Strict):
        context_fmha: bool = True
        use_paged_context_fmha: bool = True
        tokens_per_block: int = 32
        lora_plugin: str | None = None

    class BuildConfig(_Strict):
        max_batch_size: int = 2048
        max_input_len: int = 1024
        max_seq_len: int | None = None
        max_num_tokens: int = 8192
        max_beam_width: int = 1
        gather_context_logits: bool = False
        gather_generation_logits: bool = False
        plugin_config: PluginConfig = PluginConfig()
        lora_config: LoraConfig = LoraConfig()

    class TrtLlmArgs(_Arguments):
        build_config: BuildConfig | None = None
        quant_config: QuantConfig | None = None
        workspace: str | None = None
        normalize_log_probs: bool = False
