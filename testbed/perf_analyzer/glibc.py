"""Puts a recent glibc and perf_analyzer's other libraries, from conda-forge, into the folder given.

This runs in an environment of its own, which has rattler, the conda package manager as a library.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import rattler


async def fetch(folder: Path, packages: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, "prefix")
        await rattler.install(records, prefix, cache_dir=Path(scratch, "cache"), show_progress=False)
        # The rest is half a gigabyte of headers and locales.
        for library in [*prefix.glob("lib/*.so.?"), *prefix.glob("*/sysroot/lib*/*.so.?")]:
            shutil.copy(library, folder)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2:]))
