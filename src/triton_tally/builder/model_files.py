"""A Hugging Face model's files, from the hub or a folder. Nothing here imports transformers."""

import json
import math
from pathlib import Path
from typing import Any

from triton_tally.protocol.errors import TallyError, first_line

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p")


def fetch(name: str, patterns: list[str]) -> Path:
    """The model's folder, holding at least the files that match."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        raise TallyError(
            f"Cannot find the model {name}: it is not a folder, and the Hugging Face Hub did not give it "
            f"({first_line(error)}). A gated model needs HF_TOKEN."
        ) from None


def folder_at_hand(name: str) -> Path | None:
    """The model's folder if it is on this machine, in the hub's cache or elsewhere."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # a folder that is gone has no valid hub id
        return None
    return Path(config).parent if isinstance(config, str) else None


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file, and an empty one if there is no such file."""
    try:
        value = json.loads(file.read_bytes()) if file.is_file() else {}  # some configs hold Infinity
    except (OSError, ValueError) as error:
        raise TallyError(f"Cannot read {file}: {error}") from None
    if not isinstance(value, dict):
        raise TallyError(f"{file} must hold a JSON object.")
    return value


def sampling_defaults(folder: Path) -> dict[str, float]:
    """What generation_config.json says about picking tokens, by the names of the ensemble's inputs."""
    config = read_json(folder / "generation_config.json")
    names = ["repetition_penalty", *(() if config.get("do_sample") is False else _SAMPLING_DEFAULTS)]
    defaults = {name: config[name] for name in names if type(config.get(name)) in (int, float)}
    defaults = {name: value for name, value in defaults.items() if math.isfinite(value)}
    if defaults.get("repetition_penalty") == 1:
        del defaults["repetition_penalty"]
    if "top_k" in defaults:
        defaults["top_k"] = max(0, int(defaults["top_k"]))  # some write -1 for no limit
    return {"temperature": 1.0} | defaults if config.get("do_sample") else defaults
