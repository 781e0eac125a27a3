"""Giving the model's own tokenizer to an engine directory that holds a copy by transformers, as early builds do."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from triton_tally.builder.model_files import folder_at_hand, sampling_defaults
from triton_tally.builder.tokenizer.own import own_tokenizer, piece_ids
from triton_tally.protocol.errors import TallyError, first_line
from triton_tally.store import atomic
from triton_tally.store.directory import MANIFEST, EngineDir, Manifest, write_lock

_DECIDES_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor")


def repair_tokenizer(directory: EngineDir) -> bool:
    """Whether the tokenizer had to be replaced. Raises `TallyError` with the reason if it may still be wrong."""
    manifest = directory.manifest
    if (folder := folder_at_hand(manifest.model)) is None:
        raise TallyError(f"{manifest.model} is not on this machine")
    try:
        text = own_tokenizer(folder)
        if text is None:  # only transformers reads this model's files
            return False
        own, copy = _canonical(text), _canonical(directory.tokenizer_file.read_bytes())
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise TallyError(f"the two cannot be compared: {first_line(error)}") from None
    if not piece_ids(own).items() <= _all_ids(copy).items():
        raise TallyError(f"{manifest.model} has another vocabulary now")
    differs = any(own[part] != copy[part] for part in _DECIDES_IDS)
    try:
        with write_lock(directory.path):
            if EngineDir.open(directory.path).manifest == manifest:  # else another process was first
                _replace_tokenizer(directory, text, folder)
    except OSError as error:
        if differs:
            raise TallyError(f"it differs, and cannot be replaced: {error.strerror}") from None
    return differs


def _canonical(text: bytes) -> dict[str, Any]:
    """A tokenizer.json as this version of the library writes it."""
    return msgspec.json.decode(Tokenizer.from_buffer(text).to_str())


def _all_ids(spec: dict[str, Any]) -> dict[str, int]:
    return piece_ids(spec) | {token["content"]: token["id"] for token in spec["added_tokens"]}


def _replace_tokenizer(directory: EngineDir, text: bytes, folder: Path) -> None:
    """The directory opens after each step, because the manifest states no size for the file while that changes."""
    manifest, name = directory.manifest, str(directory.tokenizer_file.relative_to(directory.path))
    others = {file: size for file, size in manifest.files.items() if file != name}
    _write_manifest(directory.path, replace(manifest, files=others))
    atomic.write(directory.tokenizer_file, text)
    files, defaults = others | {name: len(text)}, sampling_defaults(folder)
    _write_manifest(directory.path, replace(manifest, files=files, own_tokenizer=True, sampling_defaults=defaults))


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    """It keeps its time, which is how `model_has_changed` knows when such a directory was built."""
    before = (folder / MANIFEST).stat()
    atomic.write(folder / MANIFEST, manifest.encoded())
    os.utime(folder / MANIFEST, ns=(before.st_atime_ns, before.st_mtime_ns))
