"""What `--engine auto` means on this machine."""

import os
import subprocess
from importlib.util import find_spec
from itertools import takewhile


def choose_engine() -> tuple[str, str]:
    """An engine's name and the reason for it. Nothing heavy is imported."""
    gpus, library = visible_gpus(), has_tensorrt_llm()
    if gpus and library:
        return ("trtllm", f"TensorRT-LLM is installed and {gpus} NVIDIA GPU{' is' if gpus == 1 else 's are'} visible")
    if gpus:
        return "openvino", "an NVIDIA GPU is visible, but TensorRT-LLM is not installed"
    if library:
        return "openvino", "TensorRT-LLM is installed, but no NVIDIA GPU is visible"
    return "openvino", "no NVIDIA GPU is visible"


def has_tensorrt_llm() -> bool:
    return find_spec("tensorrt_llm") is not None


def visible_gpus() -> int:
    """The GPUs that CUDA would give this process. nvidia-smi tells without the seconds that torch takes."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA reads the list up to its first invalid entry, so "" and "-1" hide every GPU.
    valid = takewhile(lambda name: name.strip()[:1].isalnum(), chosen.split(","))
    return min(present, len(list(valid)))
