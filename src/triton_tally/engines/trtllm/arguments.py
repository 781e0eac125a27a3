"""The arguments with which the library's LLM is started on an engine directory."""

from triton_tally.engines.trtllm.abilities import SamplerMode
from triton_tally.engines.trtllm.details import DEFAULT_MAX_NUM_TOKENS, MODEL_FOLDER, Details
from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.options import BUILD_ONLY, Options, check_options, merged, read_options, take_backend
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir


def serving_options(settings: Settings, library: Library, details: Details) -> Options:
    """The LLM options of the build, overridden by those of this start. One file can be given to both."""
    given = read_options(settings.llm_options)
    if take_backend(given, library, details.backend) != details.backend:
        raise TallyError(f"This engine directory is for the {details.backend} backend: build it again.")
    if details.backend == "tensorrt" and details.library != library.version:
        raise TallyError(
            f"This engine was compiled by TensorRT-LLM {details.library}, but {library.version} is "
            "installed: build it again with `tally build-engine`."
        )
    options = merged(details.options, given)
    if settings.gpu_memory_fraction:
        options = merged(options, {"kv_cache_config": {"free_gpu_memory_fraction": settings.gpu_memory_fraction}})
    check_options(options, library, details.backend)
    return {name: value for name, value in options.items() if name not in BUILD_ONLY}


def llm_arguments(
    directory: EngineDir, settings: Settings, details: Details, options: Options, mode: SamplerMode | None
) -> Options:
    arguments: Options = {
        "model": str(directory.path / MODEL_FOLDER),
        "skip_tokenizer_init": True,
        "trust_remote_code": settings.trust_remote_code,
        "max_batch_size": settings.max_batch_size or details.max_batch_size,
        "max_beam_width": 1,
        "max_num_tokens": details.max_num_tokens or DEFAULT_MAX_NUM_TOKENS,
        "enable_chunked_prefill": details.chunked_prefill,
        # Whole blocks only, or cached_token_len would let a client guess another's prompt one token at a time.
        "kv_cache_config": {"enable_partial_reuse": False},
    }
    if details.backend == "pytorch":
        arguments |= {
            "max_seq_len": directory.manifest.context_length,
            "max_input_len": directory.manifest.context_length,  # a request that it pauses may be cut to this length
            "tensor_parallel_size": details.tensor_parallel_size,
            "pipeline_parallel_size": details.pipeline_parallel_size,
            # The overlap scheduler calls a request's logits processor before it records the previous token.
            "disable_overlap_scheduler": mode != "batch",
            # By default only some batch sizes up to 128 have a CUDA graph, and the others run without one.
            "cuda_graph_config": {"enable_padding": True, "max_batch_size": arguments["max_batch_size"]},
        }
        if (options.get("cuda_graph_config") or {}).get("batch_sizes"):  # the library refuses both together
            del arguments["cuda_graph_config"]["max_batch_size"]
        return merged(arguments, options)
    if settings.max_batch_size > details.max_batch_size:
        raise TallyError(
            f"--max-batch-size must be at most the {details.max_batch_size} that the engine was "
            f"compiled for, got {settings.max_batch_size}."
        )
    arguments = merged(arguments, options)
    # The library's own logprobs need this, and it moves a one-GPU engine out of its worker and into the stub.
    arguments["gather_generation_logits"] = mode == "request"
    return arguments | {"max_num_tokens": min(arguments["max_num_tokens"], details.max_num_tokens or 1 << 31)}


def sampler_obstacle(details: Details, arguments: Options, mode: SamplerMode | None) -> str | None:
    """Why Tally's sampler cannot run with these arguments, if that is known beforehand."""
    if arguments.get("speculative_config"):
        return "it decodes speculatively (speculative_config)"
    if mode == "batch":
        return None
    if details.backend == "tensorrt":
        # A request's logits processor exists only in the first rank, and the logits only in the last stage.
        return "it is a TensorRT engine with pipeline stages" if details.pipeline_parallel_size > 1 else None
    return None if arguments["disable_overlap_scheduler"] else "the overlap scheduler is on"
