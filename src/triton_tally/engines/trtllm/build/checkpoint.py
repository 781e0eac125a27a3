"""Staging a Hugging Face checkpoint for the PyTorch backend, which has nothing to compile."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

_SUFFIXES = {".json", ".safetensors", ".py", ".model", ".txt", ".tiktoken"}


def stage(source: Path, target: Path, dtype: str) -> None:
    target.mkdir()
    files = [path for path in source.iterdir() if path.is_file() and path.name != "config.json"]
    suffixes = _SUFFIXES if any(path.suffix == ".safetensors" for path in files) else _SUFFIXES | {".bin"}
    for path in files:
        if path.suffix in suffixes:
            _link_or_copy(path, target / path.name)
    # The backend may take the dtype from here and not from its argument.
    config = _read(source / "config.json")
    for section in filter(None, (config, config.get("text_config"))):
        section.update(dtype=dtype, torch_dtype=dtype)
    (target / "config.json").write_text(json.dumps(config, indent=2))


def quantization(folder: Path) -> str | None:
    """How a checkpoint is quantized already, in Model Optimizer's words or else in transformers'."""
    stated = _read(folder / "config.json").get("quantization_config") or {}
    if (folder / "hf_quant_config.json").is_file():
        stated = _read(folder / "hf_quant_config.json").get("quantization") or {}
    name = stated.get("quant_algo") or stated.get("quant_method") or stated.get("kv_cache_quant_algo")
    return name.upper() if name else None


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _link_or_copy(source: Path, target: Path) -> None:
    """The hub's cache links to files that never change, so those are shared. A user's own might change."""
    try:
        if source.resolve().parent.name == "blobs":
            return os.link(source.resolve(), target)
    except OSError:  # another file system
        pass
    shutil.copyfile(source, target)
    return None
