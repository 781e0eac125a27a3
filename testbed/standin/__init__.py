"""A stand-in for TensorRT-LLM and a GPU, which runs a transformers model on the CPU.

It follows NVIDIA's source, traps included, and takes the less convenient answer where that was unclear.
Further variables: STANDIN_GPUS (2), STANDIN_FREE (no model, for benchmarks), and STANDIN_FAULT, one of
`start`, `generate` and `processors` (they are ignored).
"""

import os
from pathlib import Path

VARIANTS = ("trt-1.2.1", "torch-1.2.1", "torch-1.3.0")
FOLDER = Path(__file__).parent


def environment(variant: str) -> dict[str, str]:
    """The variables, to add to the usual ones, under which Tally builds for and serves on a variant."""
    backend, version = variant.split("-")
    return {
        "STANDIN_VERSION": version,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(FOLDER / "bin"), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        # 1.2.1 has both backends, and a user picks the PyTorch one like this.
        "TALLY_LLM_OPTIONS": str(FOLDER / "pytorch.yaml") if (backend, version) == ("torch", "1.2.1") else "",
    }
