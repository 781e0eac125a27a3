"""The memory that an `openvino` build takes for each parameter, and the logprob error of INT8.

Two sizes of one model are built. The slope between their peaks leaves out what Python and torch take anyway.
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from scripts.bench.results import Figure, Results
from triton_tally.builder.build import build_engine
from triton_tally.engines.recipe import BuildOptions
from triton_tally.runtime.model_files import fetch
from triton_tally.store.directory import EngineDir

_MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}


async def run(results: Results) -> None:
    """Each build runs once, because neither its memory nor its error depends on timing."""
    fewer, more = map(_parameters, _MODELS.values())
    for quantization in ("", "INT8"):
        kind = quantization or "unquantized"
        smaller, larger = (_measure(results, size, quantization) for size in _MODELS)
        slope = (larger - smaller) / (more - fewer)
        results.add(Figure(f"{kind} build: peak memory for each further parameter", [slope], "bytes", at_most=3))


def _parameters(model: str) -> int:
    with safe_open(fetch(model, ["model.safetensors"]) / "model.safetensors", "np") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118 - not a dict


def _measure(results: Results, size: str, quantization: str) -> int:
    """Build in a fresh process, add its figures, and return its peak of resident bytes."""
    title = f"{quantization or 'unquantized'} build of SmolLM2-{size}"
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "engine")
        peak = int(subprocess.check_output([sys.executable, "-m", __name__, _MODELS[size], quantization, target]))
        error = EngineDir.open(target).manifest.quantization_error
    results.add(Figure(f"{title}: peak memory", [peak / 1e6], "MB"))
    if error:
        results.add(Figure(f"{title}: mean logprob error", [error.mean]))
        results.add(Figure(f"{title}: largest logprob error", [error.largest]))
    return peak


def _build_and_print_peak(model: str, quantization: str, target: str) -> None:
    build_engine(model, "openvino", BuildOptions(quantization=quantization or None), lambda _: None, Path(target))
    # `ru_maxrss` would count the parent's memory too, which Linux carries over into a new process.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(int(kibibytes) * 1024)


if __name__ == "__main__":
    _build_and_print_peak(*sys.argv[1:])
