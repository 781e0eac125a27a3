"""Starting the library's LLM on an engine directory."""

from dataclasses import dataclass
from typing import Any

import msgspec

from triton_tally.engines.trtllm.details import DEFAULT_MAX_NUM_TOKENS, MODEL_FOLDER, Details
from triton_tally.engines.trtllm.library import Library, check_gpus
from triton_tally.engines.trtllm.options import BUILD_ONLY, Options, check_options, merged, read_options, take_backend
from triton_tally.protocol.errors import TallyError, first_line
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir


@dataclass
class Runtime:
    """A running LLM, and what it can do."""

    llm: Any
    library: Library
    directory: EngineDir
    details: Details
    batch_size: int
    max_prompt_len: int
    max_logits_bytes: int
    no_sampler: str | None  # why Tally's sampler cannot run in the workers, if it cannot
    no_guides: str | None = None

    @classmethod
    def start(cls, directory: EngineDir, settings: Settings) -> "Runtime":
        library = Library()
        details = msgspec.convert(directory.manifest.details, Details)
        arguments = _arguments(directory, settings, details, _options(settings, library, details))
        check_gpus(details.gpus)
        try:
            llm = library.llm_class(details.backend)(**arguments)
        except Exception as error:
            raise TallyError(f"TensorRT-LLM could not start: {first_line(error)}") from error
        limits = [directory.manifest.context_length, details.max_prompt_len]
        if not arguments["enable_chunked_prefill"]:
            limits.append(arguments["max_num_tokens"])
        longest, obstacle = min(filter(None, limits)), _sampler_obstacle(details, arguments)
        logits = settings.max_logits_mib << 20
        return cls(llm, library, directory, details, arguments["max_batch_size"], longest, logits, obstacle)

    @property
    def compiled(self) -> bool:
        return self.details.backend == "tensorrt"

    @property
    def vocab_size(self) -> int:
        return self.directory.manifest.vocab_size

    @property
    def end_id(self) -> int:
        """For the places that insist on one."""
        return next(iter(self.directory.manifest.end_ids), 0)

    def healthy(self) -> bool:
        check = getattr(self.llm, "_check_health", None)
        return check is None or check()


def _options(settings: Settings, library: Library, details: Details) -> Options:
    """Those of the build, overridden by those of this start. One file can be given to both."""
    given = read_options(settings.llm_options)
    if take_backend(given, library, details.backend) != details.backend:
        raise TallyError(f"This engine directory is for the {details.backend} backend: build it again.")
    if details.backend == "tensorrt" and details.library != library.version:
        raise TallyError(
            f"This engine was compiled by TensorRT-LLM {details.library}, but {library.version} is "
            "installed: build it again with `tally build-engine`."
        )
    options = merged(details.options, given)
    check_options(options, library, details.backend)
    return {name: value for name, value in options.items() if name not in BUILD_ONLY}


def _arguments(directory: EngineDir, settings: Settings, details: Details, options: Options) -> Options:
    # Whole blocks only, or cached_token_len would let a client guess another's prompt one token at a time.
    options = merged({"kv_cache_config": {"enable_partial_reuse": False}}, options)
    arguments: Options = {
        "model": str(directory.path / MODEL_FOLDER),
        "skip_tokenizer_init": True,
        "trust_remote_code": settings.trust_remote_code,
        "max_batch_size": settings.max_batch_size or details.max_batch_size,
        "max_beam_width": 1,
        "max_num_tokens": details.max_num_tokens or DEFAULT_MAX_NUM_TOKENS,
        "enable_chunked_prefill": details.chunked_prefill,
    }
    if details.backend == "pytorch":
        arguments |= {
            "max_seq_len": directory.manifest.context_length,
            "tensor_parallel_size": details.tensor_parallel_size,
            "pipeline_parallel_size": details.pipeline_parallel_size,
            "disable_overlap_scheduler": True,  # see _sampler_obstacle
        }
        return arguments | options
    if settings.max_batch_size > details.max_batch_size:
        raise TallyError(
            f"--max-batch-size must be at most the {details.max_batch_size} that the engine was "
            f"compiled for, got {settings.max_batch_size}."
        )
    arguments |= options | {"gather_generation_logits": True}
    return arguments | {"max_num_tokens": min(arguments["max_num_tokens"], details.max_num_tokens or 1 << 31)}


def _sampler_obstacle(details: Details, arguments: Options) -> str | None:
    if arguments.get("speculative_config"):
        return "it decodes speculatively"
    if details.backend == "tensorrt":
        # A request's logits processor exists only in the first rank, and the logits only in the last stage.
        return "it is a TensorRT engine with pipeline stages" if details.pipeline_parallel_size > 1 else None
    # The overlap scheduler calls a logits processor before it records the previous token.
    return None if arguments["disable_overlap_scheduler"] else "the overlap scheduler is on"
