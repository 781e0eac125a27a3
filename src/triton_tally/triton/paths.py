"""Paths that are not ASCII, inside a stub.

Where a stub's file names are ASCII, any other byte becomes a lone surrogate. Python's own calls take that back, but
libraries written in Rust or C++ refuse it.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from triton_tally.files import ascii_name
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir, current_link
from triton_tally.store.locks import mark_served


def engine_directory(settings: Settings) -> EngineDir:
    path = Path(settings.engine_dir or current_link()).resolve()
    mark_served(path)
    directory = EngineDir.open(path)
    if directory.manifest.needs_migration:
        from triton_tally.builder.migration import migrated  # only now, since its imports take a stub's memory

        directory = migrated(directory)
    return replace(directory, path=Path(loadable(str(directory.path))))


def loadable(name: str) -> str:
    """A name for the same folder that any library on this machine can open. A hub id stays as it is."""
    return ascii_name(name) if sys.getfilesystemencoding() != "utf-8" and os.path.isdir(name) else name


def as_file_name(text: str) -> str:
    """Text from a config, in the form that the same bytes have when they come from a variable."""
    return os.fsdecode(text.encode())


def readable(text: str) -> str:
    """Text that quotes a path or a variable, as its user typed it."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
