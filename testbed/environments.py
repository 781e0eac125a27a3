"""Side environments, `.venv-NAME`, for programs whose pins conflict with the server's."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from triton_tally.runtime.errors import TallyError

ROOT = Path(__file__).resolve().parent.parent
UV = "uv>=0.13,<0.14"
_LOCK, _STAMP = ".busy", ".recipe"  # uv takes `.lock` for itself


def ensure(name: str, *requirements: str, borrow: Sequence[str] = (), flags: Sequence[str] = ()) -> Path:
    """The folder of an environment that has these requirements. Its Python is `bin/python`.

    Packages named in `borrow` are not installed. They are imported from the running Python instead, whose
    packages go last on the path: that is how to get torch without gigabytes of CUDA.
    `flags` go to `uv pip install`.
    """

    def make(folder: Path) -> None:
        options = ["--quiet", f"--python={folder / 'bin' / 'python'}", *flags]
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        if borrow:
            (folder / "borrowed.txt").write_text("\n".join(borrow))
            options.append(f"--excludes={folder / 'borrowed.txt'}")
            (site_packages(folder) / "borrowed.pth").write_text("\n".join(own_packages()))
        run(_uv(), "pip", "install", *options, *requirements)

    return once(name, [*requirements, *borrow, *flags], make)


def once(name: str, recipe: Sequence[str], make: Callable[[Path], None]) -> Path:
    """The folder `.venv-NAME`, which `make` fills unless it did so before, to the end and from this recipe.

    A second caller waits for the first.
    """
    folder = ROOT / f".venv-{name}"
    folder.mkdir(exist_ok=True)
    # A virtual environment works neither under another Python nor in another place.
    stamp = json.dumps([sys.version, sys.prefix, str(folder), *recipe])
    with FileLock(folder / _LOCK):
        if not (folder / _STAMP).exists() or (folder / _STAMP).read_text() != stamp:
            sys.stderr.write(f"Installing {folder.name}\n")
            _empty(folder)
            make(folder)
            (folder / _STAMP).write_text(stamp)
    return folder


def site_packages(folder: Path) -> Path:
    return folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"


def own_packages() -> list[str]:
    """The folders of the running Python's packages. An environment that builds on another has several."""
    return [path for path in sys.path if path.endswith("-packages")]


def run(*command: str | Path) -> None:
    """Standard output stays clean, for callers that go on to become another program."""
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__).returncode:
        raise TallyError(f"The installation failed, and says why above: {' '.join(map(str, command))}")


def _uv() -> Path:
    """uv installs these environments in a tenth of pip's time."""

    def make(folder: Path) -> None:
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, UV)

    return once("uv", [UV], make) / "bin" / "uv"


def _empty(folder: Path) -> None:
    """The stamp goes first, so that an interrupted run never leaves a folder that looks complete."""
    (folder / _STAMP).unlink(missing_ok=True)
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            os.unlink(entry)
