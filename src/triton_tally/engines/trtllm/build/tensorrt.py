"""Compiling a TensorRT engine, or adopting one that `trtllm-build` compiled."""

import shutil
from pathlib import Path
from typing import Any

from triton_tally.engines.recipe import BuildJob, BuildOptions
from triton_tally.engines.trtllm.build.compiled import Compiled
from triton_tally.engines.trtllm.build.defaults import MAX_BATCH_SIZE, dtype_of
from triton_tally.engines.trtllm.details import DEFAULT_MAX_NUM_TOKENS, MODEL_FOLDER
from triton_tally.engines.trtllm.gpus import check_gpus
from triton_tally.engines.trtllm.library import Library
from triton_tally.engines.trtllm.options import BUILD_ONLY, Options
from triton_tally.engines.trtllm.processes import LlmProcesses
from triton_tally.runtime.errors import TallyError, first_line


def check_compilation(options: BuildOptions, library: Library, extra: Options) -> None:
    check_gpus((options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1))
    _quant_config(options, library, extra)


def compile_engine(job: BuildJob, library: Library, extra: Options) -> Compiled:
    options = job.options
    arguments = extra | {
        "model": str(job.weights()),
        "dtype": dtype_of(job),
        "skip_tokenizer_init": True,
        "trust_remote_code": options.trust_remote_code,
        "tensor_parallel_size": options.tensor_parallel_size or 1,
        "pipeline_parallel_size": options.pipeline_parallel_size or 1,
        "build_config": _build_config(job, library, extra),
    }
    if quant_config := _quant_config(options, library, extra):
        arguments["quant_config"] = quant_config
    job.progress(f"Compiling a TensorRT engine with TensorRT-LLM {library.version}, which takes minutes")
    try:
        processes = LlmProcesses(lambda: library.llm_class("tensorrt")(**arguments))
    except Exception as error:
        raise TallyError(
            f"TensorRT-LLM could not compile the model: {first_line(error)} "
            "(--backend pytorch serves more architectures, and compiles nothing)."
        ) from error
    try:
        processes.llm.save(str(job.target / MODEL_FOLDER))
    finally:
        processes.stop()
    return Compiled.read(job.target / MODEL_FOLDER)


def check_adoption(options: BuildOptions, library: Library, extra: Options) -> None:
    options.allow_only("adopted trtllm", "backend", "from_engine", "llm_options", "max_beam_width")
    for name in BUILD_ONLY:
        if name in extra:
            raise TallyError(f"The LLM option {name} cannot change an engine that is compiled already.")
    compiled = Compiled.read(Path(options.from_engine or ""))
    if compiled.version != library.version:
        raise TallyError(
            f"{options.from_engine} was compiled by TensorRT-LLM {compiled.version} and runs only there, "
            f"but {library.version} is installed."
        )
    if (options.max_seq_len or 0) > (longest := compiled.build_config.max_seq_len):
        raise TallyError(f"--max-seq-len must be at most the engine's {longest}, got {options.max_seq_len}.")


def adopt(job: BuildJob) -> Compiled:
    source = Path(job.options.from_engine or "")
    compiled = Compiled.read(source)
    theirs, ours = compiled.pretrained_config.vocab_size, job.config.get_text_config().vocab_size
    if theirs != ours:
        raise TallyError(
            f"The engine in {source} has {theirs} token ids and the model has {ours}: "
            "--model must name the model that the engine was built from."
        )
    job.progress(f"Copying the TensorRT engine from {source}")
    (job.target / MODEL_FOLDER).mkdir()
    for path in [source / "config.json", *source.glob("rank*")]:
        shutil.copyfile(path, job.target / MODEL_FOLDER / path.name)
    return compiled


def _build_config(job: BuildJob, library: Library, extra: Options) -> Any:
    max_num_tokens = extra.get("max_num_tokens") or DEFAULT_MAX_NUM_TOKENS
    limits = {
        "max_batch_size": job.options.max_batch_size or MAX_BATCH_SIZE,
        "max_seq_len": job.context_length,
        "max_input_len": min(job.context_length, max_num_tokens),
        "max_num_tokens": max_num_tokens,
        "max_beam_width": job.options.max_beam_width or 1,
    }
    return library.api.BuildConfig(**limits | extra.get("build_config", {}))


def _quant_config(options: BuildOptions, library: Library, extra: Options) -> Any:
    given = dict(extra.get("quant_config", {}))
    if options.quantization:
        given["quant_algo"] = options.quantization
    algorithms = library.api.QuantAlgo.__members__
    for name in ("quant_algo", "kv_cache_quant_algo"):
        if given.get(name):
            if str(given[name]).upper() not in algorithms:
                raise TallyError(f"A quantization must be one of {', '.join(algorithms)}, got {given[name]}.")
            given[name] = algorithms[given[name].upper()]
    return library.api.QuantConfig(**given) if given else None
