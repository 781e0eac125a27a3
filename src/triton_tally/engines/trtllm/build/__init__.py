"""Three ways to an engine directory: stage the checkpoint, compile a TensorRT engine, or adopt one."""

from pathlib import Path

import msgspec

from triton_tally.engines.prequantized import Quantization, check_quantization, quantized_tensor, unreadable
from triton_tally.engines.recipe import BuildJob, BuildOptions, Built
from triton_tally.engines.trtllm.build import checkpoint, tensorrt
from triton_tally.engines.trtllm.build.compiled import ruled_out
from triton_tally.engines.trtllm.library import Backend, Library
from triton_tally.engines.trtllm.options import BUILD_ONLY, Options, check_options, read_options, take_backend
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings

# The methods that TensorRT-LLM's `_update_from_hf_quant_config` knows. It reads GPTQ and AWQ only from ModelOpt.
_PREQUANTIZED = {"modelopt", "fp8", "mxfp4", "mxfp8", "nvfp4", "compressed-tensors"}


def check(options: BuildOptions) -> None:
    library = Library()
    backend, extra = _llm_options(options, library)
    if options.from_engine:
        tensorrt.check_adoption(options, library, extra)
    elif backend == "tensorrt":
        tensorrt.check_compilation(options, library, extra)


def build(job: BuildJob) -> Built:
    library = Library()
    backend, extra = _llm_options(job.options, library)
    quantization = None if job.options.from_engine else _quantization(job)
    if backend == "pytorch":
        precision, details = checkpoint.stage(job, library, quantization)
        context_length = job.context_length
    else:
        compiled = tensorrt.adopt(job) if job.options.from_engine else tensorrt.compile_engine(job, library, extra)
        precision, details = compiled.precision, compiled.details()
        context_length = min(job.context_length, compiled.build_config.max_seq_len)
        for feature in ruled_out(details):
            job.progress(f"This engine rules out {feature}")
    if (cache_dtype := (extra.get("kv_cache_config") or {}).get("dtype", "auto")) in ("fp8", "nvfp4"):
        precision = cache_dtype.upper() if "float" in precision else precision
    serving = {name: value for name, value in extra.items() if name not in BUILD_ONLY}
    details = msgspec.structs.replace(details, options=serving, max_beam_width=job.options.max_beam_width)
    return Built(precision, context_length, msgspec.to_builtins(details))


def _quantization(job: BuildJob) -> Quantization | None:
    """TensorRT-LLM goes by what the JSON files state. Where they are silent, it would not apply the scales."""
    if stated := check_quantization(Path(job.config.name_or_path), "trtllm", _PREQUANTIZED):
        return stated
    if name := quantized_tensor(job.weights()):
        raise unreadable("trtllm", f"has {name} of a quantized format that no config names")
    return None


def _llm_options(options: BuildOptions, library: Library) -> tuple[Backend, Options]:
    extra = read_options(options.llm_options or Settings.from_environment().llm_options)
    if options.backend and extra.setdefault("backend", options.backend) != options.backend:
        raise TallyError(f"--backend is {options.backend}, but the LLM options ask for {extra['backend']}.")
    backend = take_backend(extra, library, "tensorrt" if options.from_engine else "pytorch")
    if options.from_engine and backend == "pytorch":
        raise TallyError("--from-engine needs the tensorrt backend, got pytorch.")
    if backend == "pytorch" and library.compiles and (names := extra.keys() & BUILD_ONLY):
        raise TallyError(f"The LLM option {min(names)} is for a compiled engine, so it needs --backend tensorrt.")
    check_options(extra, library, backend)
    return backend, extra
