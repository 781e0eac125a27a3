"""Compiling the extension for this CPU, once. The result is kept in TALLY_HOME."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import openvino as ov
from filelock import FileLock

from triton_tally.runtime.paths import ascii_name
from triton_tally.store.directory import home

_SOURCE = Path(__file__).with_name("extension.cpp")
_OPENVINO = Path(ov.__file__).parent
# Without -ffp-contract=off, a compiler may round a loop's last few elements differently from the others.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fopenmp-simd"]
_LIBRARY_FLAGS = ["-shared", "-fPIC", "-fvisibility=hidden", "-DIMPLEMENT_OPENVINO_EXTENSION_API"]
# Named one by one, and not as -march=native, so that different CPUs can share one TALLY_HOME.
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f")


class NoKernels(Exception):
    """Says why the extension cannot be had on this machine."""


def compiled_library() -> Path:
    flags = [*_FLAGS, *_LIBRARY_FLAGS, *(f"-m{feature}" for feature in _cpu_features())]
    sources = [_SOURCE, *sorted(_SOURCE.parent.glob("*.hpp"))]
    recipe = [ov.__version__.encode(), " ".join(flags).encode(), *(source.read_bytes() for source in sources)]
    name = hashlib.sha256(b"\0".join(recipe)).hexdigest()[:16]
    try:
        folder = home() / "kernels"
        folder.mkdir(parents=True, exist_ok=True)
        library = Path(ascii_name(folder), f"{name}.so")
        if not library.exists():
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():
                    _compile(flags, library)
    except OSError as error:
        raise NoKernels(f"{error.filename}: {error.strerror}") from error
    return library


def _cpu_features() -> tuple[str, ...]:
    listed = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    present = set(listed[1].split() if listed else ())
    for features in (_AVX512, _AVX2):
        if present.issuperset(features):
            return features
    raise NoKernels("this CPU has no AVX2")


def _compile(flags: list[str], library: Path) -> None:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise NoKernels(f"CXX is no command ({error})") from error
    if not shutil.which(compiler[0]):
        raise NoKernels(f"the compiler {compiler[0]} was not found. Install one, as in `apt install g++`")
    unfinished = library.with_suffix(".part")
    # The process has loaded both of these by the time it loads the extension, so no search path is needed.
    linked = [next((_OPENVINO / "libs").glob(f"{name}.so.*")) for name in ("libopenvino", "libtbb")]
    files = ["-isystem", _OPENVINO / "include", _SOURCE, *linked, "-o", unfinished]
    command = [*compiler, *flags, *map(str, files)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise NoKernels(f"{compiler[0]} failed: {result.stderr.strip()[:1000]}")
    unfinished.replace(library)
