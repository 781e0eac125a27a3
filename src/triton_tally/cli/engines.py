"""`tally engines list` and `tally engines remove`."""

import argparse
import sys
from datetime import datetime
from itertools import product, starmap
from pathlib import Path

from triton_tally.engines.registry import ENGINES
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import suggestion
from triton_tally.store import inventory
from triton_tally.store.directory import MANIFEST, EngineDir, default_path, home, last_built_link
from triton_tally.usage.formats import as_table

_COLUMNS = ("model", "engine", "precision", "context", "commit", "size", "built", "directory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="show the engine directories in TALLY_HOME")
    remove = actions.add_parser("remove", help="delete engine directories; the models themselves stay")
    remove.add_argument("names", nargs="+", metavar="MODEL_OR_DIR", help="as `tally engines list` shows it")
    remove.add_argument("--engine", choices=list(ENGINES), help="needed if a model is built for several")


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "list":
        _list()
        return 0
    paths = [_find(name, arguments.engine) for name in arguments.names]  # all are found before any is removed
    for path in dict.fromkeys(paths):
        size = _size(path)
        inventory.remove(path)
        print(f"Removed {path} ({size})")
    return 0


def _list() -> None:
    if not (paths := inventory.directories()):
        print(f"There are no engine directories in {home()}.")
        return
    sys.stdout.writelines(as_table(map(_row, paths), _COLUMNS))


def _row(path: Path) -> dict[str, str]:
    row = {
        "size": _size(path),
        "directory": f"{path} (built last)" if path == last_built_link().resolve() else str(path),
    }
    try:
        manifest = EngineDir.open(path).manifest
    except TallyError:
        return row | {"model": "(damaged, or from a newer Tally)"}
    return row | {
        "model": manifest.model,
        "engine": manifest.engine,
        "precision": manifest.precision,
        "context": str(manifest.context_length),
        "commit": manifest.commit[:12],
        "built": f"{datetime.fromtimestamp((path / MANIFEST).stat().st_mtime):%Y-%m-%d %H:%M}",
    }


def _size(path: Path) -> str:
    return f"{inventory.size(path) / 1e6:,.1f} MB"


def _find(name: str, engine: str | None) -> Path:
    if inventory.is_engine_directory(path := Path(name).resolve()):
        return path
    engines = [engine] if engine else list(ENGINES)
    # The second spelling finds the build of a folder that is gone.
    plain = starmap(default_path, product((name, str(path)), engines))
    builds = (build for each in plain for build in sorted(each.parent.glob(f"{each.name}*")))  # INT8 and revisions too
    found = list(dict.fromkeys(build.resolve() for build in builds if build.is_dir()))
    if len({path.parent for path in found}) < len(found):  # --engine would not tell them apart
        raise TallyError(f"{name} has several builds: give the directory to remove, {' or '.join(map(str, found))}.")
    if len(found) > 1:
        several = " and ".join(path.parent.name for path in found)
        raise TallyError(f"{name} is built for {several}: say which to remove with --engine.")
    if not found:
        hint = suggestion(name, {_row(path)["model"] for path in inventory.directories()} - {name})
        raise TallyError(f"There is no {engine or 'engine'} directory for {name}: see `tally engines list`.{hint}")
    return found[0]
