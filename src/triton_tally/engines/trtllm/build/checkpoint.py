"""Staging a Hugging Face checkpoint for the PyTorch backend, which has nothing to compile."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from triton_tally.engines.prequantized import Quantization
from triton_tally.engines.recipe import BuildJob
from triton_tally.engines.trtllm.build.defaults import MAX_BATCH_SIZE, dtype_of
from triton_tally.engines.trtllm.details import MODEL_FOLDER, Details
from triton_tally.engines.trtllm.library import Library
from triton_tally.runtime.errors import TallyError

_SUFFIXES = {".json", ".safetensors", ".py", ".model", ".txt", ".tiktoken"}


def stage(job: BuildJob, library: Library, stated: Quantization | None) -> tuple[str, Details]:
    """Put the checkpoint into the engine directory, and return its precision and the manifest's details."""
    options, source = job.options, job.weights()
    quantization = (stated.algorithm or stated.method.upper()) if stated else None
    if options.quantization and options.quantization.upper() != quantization:
        raise TallyError(
            f"--quantization {options.quantization} needs a checkpoint that is quantized so already, "
            f"because the pytorch backend does not quantize; this one has {quantization or 'none'}."
            + (" To quantize it, add --backend tensorrt." if library.compiles else "")
        )
    job.progress(f"Staging the checkpoint for TensorRT-LLM {library.version}'s pytorch backend")
    _copy_checkpoint(source, job.target / MODEL_FOLDER, dtype_of(job), job.context_length)
    return quantization or dtype_of(job), Details(
        backend="pytorch",
        library=library.version,
        max_batch_size=options.max_batch_size or MAX_BATCH_SIZE,
        tensor_parallel_size=options.tensor_parallel_size or 1,
        pipeline_parallel_size=options.pipeline_parallel_size or 1,
    )


def _copy_checkpoint(source: Path, target: Path, dtype: str, context_length: int) -> None:
    target.mkdir()
    files = [path for path in source.iterdir() if path.is_file() and path.name != "config.json"]
    suffixes = _SUFFIXES if any(path.suffix == ".safetensors" for path in files) else _SUFFIXES | {".bin"}
    for path in files:
        if path.suffix in suffixes:
            _link_or_copy(path, target / path.name)
    # The backend may take the dtype from here and not from its argument.
    config = json.loads((source / "config.json").read_bytes())
    for section in filter(None, (config, config.get("text_config"))):
        section.update(dtype=dtype, torch_dtype=dtype)
        # It also ends the context at max_position_embeddings, even where YaRN extends that.
        if (declared := section.get("max_position_embeddings") or context_length) < context_length:
            section["max_position_embeddings"] = context_length
            if rope := section.get("rope_scaling") or section.get("rope_parameters"):
                rope.get("full_attention", rope).setdefault("original_max_position_embeddings", declared)
    (target / "config.json").write_text(json.dumps(config, indent=2))


def _link_or_copy(source: Path, target: Path) -> None:
    """The hub's cache links to files that never change, so those are shared. A user's own might change."""
    if source.resolve().parent.name == "blobs":
        with suppress(OSError):  # as on another file system
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)
