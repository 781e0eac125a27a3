"""Which engine directory `tally serve` serves. It is built if it is missing."""

import argparse
import os
import sys

from triton_tally.cli.build_engine import pick_engine, timed_progress
from triton_tally.cli.options import DEFAULT_MODEL
from triton_tally.protocol.errors import TallyError
from triton_tally.server.child import Child
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir, default_path


def served_directory(arguments: argparse.Namespace, settings: Settings) -> EngineDir:
    if arguments.engine_dir and arguments.model:
        raise TallyError("Give --model or --engine-dir, not both.")
    if settings.engine_dir and not arguments.model:
        directory = EngineDir.open(settings.engine_dir)
        if arguments.engine not in ("auto", directory.manifest.engine):
            raise TallyError(f"{directory.path} is for {directory.manifest.engine}, got --engine {arguments.engine}.")
        return directory
    model, engine = arguments.model or DEFAULT_MODEL, pick_engine(arguments.engine, timed_progress())
    if not default_path(model, engine).exists():
        _build(model, engine, settings)
    return EngineDir.open(default_path(model, engine))


def _build(model: str, engine: str, settings: Settings) -> None:
    """In a process of its own, which gives back the gigabytes that a build takes."""
    command = [sys.executable, "-m", "triton_tally", "build-engine", f"--model={model}", f"--engine={engine}"]
    builder = Child([*command, "--if-missing"], os.environ | settings.to_environment())
    try:
        status = builder.process.wait()
    finally:
        builder.stop(5)
    if status < 0:
        raise TallyError(f"The build {builder.ending()}: it may have run out of memory.")
    if status:
        sys.exit(status)  # it has said why
