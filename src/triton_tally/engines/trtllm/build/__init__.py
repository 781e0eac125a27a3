"""Three ways to an engine directory: stage the checkpoint, compile a TensorRT engine, or adopt one."""

import shutil
from pathlib import Path
from typing import Any, get_args

import msgspec

from triton_tally.engines.recipe import BuildJob, BuildOptions, Built
from triton_tally.engines.trtllm.build import checkpoint
from triton_tally.engines.trtllm.build.compiled import Compiled, ruled_out
from triton_tally.engines.trtllm.details import DEFAULT_MAX_NUM_TOKENS, MODEL_FOLDER, Details
from triton_tally.engines.trtllm.library import Backend, Library, check_gpus, field_names
from triton_tally.engines.trtllm.options import BUILD_ONLY, Options, check_options, read_options, take_backend
from triton_tally.engines.trtllm.processes import LlmProcesses
from triton_tally.protocol.errors import TallyError, first_line
from triton_tally.settings import Settings

_BATCH_SIZE = 256


def check(options: BuildOptions) -> None:
    library = Library()
    backend, extra = _llm_options(options, library)
    if options.from_engine:
        _check_adoption(options, library, extra)
    elif backend == "tensorrt":
        check_gpus((options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1))
        _quant_config(options, library, extra)


def build(job: BuildJob) -> Built:
    library = Library()
    backend, extra = _llm_options(job.options, library)
    if backend == "pytorch":
        precision, details = _stage(job, library)
        context_length = job.context_length
    else:
        compiled = _adopt(job) if job.options.from_engine else _compile(job, library, extra)
        precision, details = compiled.precision, compiled.details()
        context_length = min(job.context_length, compiled.build_config.max_seq_len)
        for feature in ruled_out(details):
            job.progress(f"This engine rules out {feature}")
    if (cache_dtype := (extra.get("kv_cache_config") or {}).get("dtype", "auto")) in ("fp8", "nvfp4"):
        precision = cache_dtype.upper() if "float" in precision else precision
    serving = {name: value for name, value in extra.items() if name not in BUILD_ONLY}
    details = msgspec.structs.replace(details, options=serving, max_beam_width=job.options.max_beam_width)
    return Built(precision, context_length, msgspec.to_builtins(details))


def _llm_options(options: BuildOptions, library: Library) -> tuple[Backend, Options]:
    extra = read_options(options.llm_options or Settings.from_environment().llm_options)
    if options.backend and extra.setdefault("backend", options.backend) != options.backend:
        raise TallyError(f"--backend is {options.backend}, but the LLM options ask for {extra['backend']}.")
    backend = take_backend(extra, library, "tensorrt" if _needs_an_engine(options, extra, library) else "pytorch")
    if options.from_engine and backend == "pytorch":
        raise TallyError("--from-engine needs the tensorrt backend, got pytorch.")
    check_options(extra, library, backend)
    return backend, extra


def _needs_an_engine(options: BuildOptions, extra: Options, library: Library) -> bool:
    """Whether an option is one that only the TensorRT backend has."""
    if options.from_engine or not library.compiles:
        return bool(options.from_engine)
    tensorrt, pytorch = (field_names(library.arguments_class(backend)) for backend in get_args(Backend))
    return bool(options.quantization or extra.keys() & {*BUILD_ONLY, *(tensorrt - pytorch)})


def _dtype(job: BuildJob) -> str:
    if job.options.dtype and job.options.dtype != "auto":
        return job.options.dtype
    stated = job.config.dtype or job.config.get_text_config().dtype or "float16"
    return str(stated).removeprefix("torch.")


def _stage(job: BuildJob, library: Library) -> tuple[str, Details]:
    options, source = job.options, job.weights()
    quantization = checkpoint.quantization(source)
    if options.quantization and options.quantization.upper() != quantization:
        raise TallyError(
            f"--quantization {options.quantization} needs a checkpoint that is quantized so already, "
            f"because the pytorch backend does not quantize; this one has {quantization or 'none'}."
        )
    job.progress(f"Staging the checkpoint for TensorRT-LLM {library.version}'s pytorch backend")
    checkpoint.stage(source, job.target / MODEL_FOLDER, _dtype(job))
    return quantization or _dtype(job), Details(
        backend="pytorch",
        library=library.version,
        max_batch_size=options.max_batch_size or _BATCH_SIZE,
        tensor_parallel_size=options.tensor_parallel_size or 1,
        pipeline_parallel_size=options.pipeline_parallel_size or 1,
    )


def _compile(job: BuildJob, library: Library, extra: Options) -> Compiled:
    options = job.options
    arguments = extra | {
        "model": str(job.weights()),
        "dtype": _dtype(job),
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


def _build_config(job: BuildJob, library: Library, extra: Options) -> Any:
    max_num_tokens = extra.get("max_num_tokens") or DEFAULT_MAX_NUM_TOKENS
    limits = {
        "max_batch_size": job.options.max_batch_size or _BATCH_SIZE,
        "max_seq_len": job.context_length,
        "max_input_len": min(job.context_length, max_num_tokens),
        "max_num_tokens": max_num_tokens,
        "max_beam_width": job.options.max_beam_width or 1,
        # Prompt logprobs cost an engine its prefix cache and its worker process. A command from before there was
        # --backend has always built an engine with them, and still does.
        "gather_context_logits": job.options.backend is None,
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


def _check_adoption(options: BuildOptions, library: Library, extra: Options) -> None:
    options.allow_only("adopted trtllm", "backend", "from_engine", "llm_options", "max_seq_len", "max_beam_width")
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


def _adopt(job: BuildJob) -> Compiled:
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
