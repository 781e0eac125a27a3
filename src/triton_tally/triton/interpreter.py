"""Starting Python from inside Triton's stub, where `sys.executable` may be the stub's own program."""

import sys
from pathlib import Path


def python_executable() -> str:
    is_python = Path(sys.executable or "").name.startswith("python")
    return sys.executable if is_python else str(Path(sys.prefix, "bin", "python3"))
