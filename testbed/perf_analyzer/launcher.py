"""Finds perf_analyzer, or installs one that runs on this machine. As a program, it becomes that one."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from testbed.environments import ensure, once, run, site_packages
from triton_tally.runtime.errors import TallyError

RELEASE = "perf-analyzer==2.60.0"


def command() -> list[str]:
    """What to put in front of perf_analyzer's flags."""
    found = on_path()
    return [found] if found else installed()


def on_path() -> str | None:
    """The launcher of any clone is passed over: it is on PATH for genai-perf, and would call itself."""
    for folder in os.get_exec_path():
        found = shutil.which("perf_analyzer", path=folder)
        if found and not Path(found).resolve().parent.parent.joinpath("testbed", "perf_analyzer").is_dir():
            return found
    return None


def installed() -> list[str]:
    """NVIDIA builds for glibc 2.38. An older system runs the same binary under a private glibc."""
    flags = ["--no-deps", f"--python-platform={platform.machine()}-manylinux_2_38"]
    packages = site_packages(ensure("perf-analyzer", RELEASE, flags=flags))
    binary = str(packages / "perf_analyzer" / "bin" / "perf_analyzer")
    if subprocess.run([binary, "--version"], capture_output=True).returncode == 0:
        return [binary]
    libraries = _private_libraries()
    return [str(next(libraries.glob("ld-linux*"))), "--library-path", str(libraries), binary]


def _private_libraries() -> Path:
    system = "linux-64" if platform.machine() == "x86_64" else "linux-aarch64"
    packages = [f"sysroot_{system}=2.39", "libstdcxx>=14", "libgcc", "libzlib", "openssl=3"]

    def make(folder: Path) -> None:
        python = ensure("rattler", "py-rattler==0.30.0") / "bin" / "python"
        run(python, "-I", Path(__file__).with_name("glibc.py"), folder, *packages)

    return once("glibc", packages, make)


if __name__ == "__main__":
    try:
        program = command()
    except TallyError as error:
        sys.exit(f"perf_analyzer: {error}")
    os.execv(program[0], program + sys.argv[1:])
